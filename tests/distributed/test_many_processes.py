import shutil

import numpy as np
import pytest
import torch
import yaml

import sslkit
from fault_injection import RECIPE
from processes import (
    collect_results,
    compute_case_results,
    embed_and_probe,
    run_pretraining,
    run_to_completion,
    train_with_a_skewed_clock,
)
from support import (
    VARIANTS,
    VIT_ONLY,
    assert_identical,
    build_tiny_settings,
    compute_gradients_and_state,
    read_metrics,
    read_saved_tensors,
)

CASES = [
    (name, backbone, variant | splits)
    for name, variant in VARIANTS
    for backbone, splits in [("vit", {}), ("vit", {"runtime__micro_batch": 3}), ("resnet", {})]
    if name not in VIT_ONLY or backbone == "vit"
]
CASES.append(("simclr", "efficientnet", {}))  # its BatchNorm has the activation fused in
CASES.append(("dino", "resnet", {"resident": False, "runtime__activation_checkpointing": True}))


@pytest.fixture(scope="module")
def on_two_ranks(images):
    return collect_results(2, compute_case_results, images, CASES)


@pytest.mark.parametrize("case", range(len(CASES)), ids=map(str, CASES))
@pytest.mark.slow
def test_two_processes_give_the_gradients_and_weights_of_one(case, on_two_ranks, images):
    name, backbone, settings = CASES[case]
    whole = {key: value for key, value in settings.items() if not key.startswith("runtime")}
    first, second = (rank[case] for rank in on_two_ranks)
    assert_identical(first, second)
    torch.testing.assert_close(
        first, compute_gradients_and_state(name, images, backbone, **whole), rtol=1e-6, atol=1e-7
    )


def test_ranks_with_skewed_clocks_keep_equal_weights(images, tmp_path):
    settings = build_tiny_settings("dino", duration=1.5, runtime__checkpoint_every=1)
    (steps, first), (other_steps, second) = collect_results(2, train_with_a_skewed_clock, images, tmp_path, settings)
    assert steps == other_steps == read_metrics(tmp_path)[-1]["step"]
    assert_identical(first, second)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 4)])
@pytest.mark.slow
def test_a_run_resumed_on_another_process_count_ends_the_same(before, after, images, tmp_path):
    settings = build_tiny_settings(
        "simclr", steps=8, precision="fp64", optimizer__name="sgd", optimizer__lr=0.1, resident=False
    )
    line = run_pretraining(RECIPE, images, tmp_path / "resumed", settings)
    assert run_to_completion(before, line, INJECTED_FAULT="SIGUSR1 4 0")[0] == [75] * before
    assert run_to_completion(after, line)[0] == [0] * after
    uninterrupted = sslkit.pretrain(RECIPE, images, tmp_path / "straight", set=settings)
    torch.testing.assert_close(
        read_saved_tensors(tmp_path / "resumed"), read_saved_tensors(uninterrupted), rtol=1e-6, atol=1e-7
    )


def test_a_batch_that_does_not_divide_is_refused(images, tmp_path):
    statuses, output = run_to_completion(
        3, run_pretraining("simclr", images, tmp_path / "run", build_tiny_settings("simclr"))
    )
    assert statuses == [2] * 3 and "--batch-size 6" in output
    assert not (tmp_path / "run").exists()


def test_what_batchnorm_sees_is_printed_and_saved(images, tmp_path):
    line = run_pretraining(RECIPE, images, tmp_path, build_tiny_settings("simclr", "resnet"))
    assert "BatchNorm" not in run_to_completion(2, line, INJECTED_FAULT="SIGTERM 2 1")[1]
    assert (
        "BatchNorm sees 4 samples at a time, not all 8"
        in run_to_completion(2, [*line, "--set", "runtime.micro_batch=3"])[1]
    )
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())["run"]["batchnorm"]
    assert saved == [{"from_step": 0, "samples": 8}, {"from_step": 2, "samples": 4}]


def test_a_run_on_two_processes_exports_and_validates_like_one(images, test_images, tmp_path):
    settings = build_tiny_settings("simclr", "efficientnet", precision="fp64", optimizer__name="sgd")
    assert run_to_completion(2, [*run_pretraining("simclr", images, tmp_path / "two", settings), "--val", test_images])[
        0
    ] == [0, 0]
    one = sslkit.pretrain("simclr", images, tmp_path / "one", val=test_images, set=settings)
    for name in ("val_knn", "feature_rank", "gradient_norm"):
        assert read_metrics(tmp_path / "two")[-1][name] == pytest.approx(read_metrics(one)[-1][name], rel=1e-4)
    exported = sslkit.export(tmp_path / "two", tmp_path / "export")
    np.testing.assert_allclose(sslkit.embed(exported, images).features, sslkit.embed(one, images).features, atol=1e-5)


def test_embed_and_probe_count_each_sample_once(run, images, test_images, tmp_path):
    train = shutil.copytree(images, tmp_path / "train")
    (train / "down/011.png").write_bytes(b"")
    (tmp_path / "few").mkdir()
    for name in ("000.png", "001.png"):
        shutil.copy(images / "down" / name, tmp_path / "few")
    *expected, scores = embed_and_probe(run, tmp_path / "few", train, test_images)
    assert [len(embeddings.paths) for embeddings in expected] == [2, 23]
    arguments = embed_and_probe, run, tmp_path / "few", train, test_images
    for *embeddings, shared_scores in collect_results(3, *arguments, SSLKIT_CACHE=tmp_path / "cache"):
        for probe in ("linear", "knn"):
            assert shared_scores[probe]["confusion"] == scores[probe]["confusion"]
            assert shared_scores[probe]["calibration_error"] == pytest.approx(
                scores[probe]["calibration_error"], abs=1e-3
            )
        for shared, alone in zip(embeddings, expected, strict=True):
            assert shared.paths == alone.paths
            np.testing.assert_allclose(shared.features, alone.features, atol=1e-5)

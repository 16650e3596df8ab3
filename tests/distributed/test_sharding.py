import shutil

import pytest
import torch

import sslkit
from fault_injection import RECIPE
from processes import (
    collect_results,
    compute_case_results,
    measure_state_bytes,
    run_pretraining,
    run_to_completion,
    trace_reductions,
)
from sslkit.training.run_directory import RunDirectory
from support import (
    VARIANTS,
    VIT_ONLY,
    assert_identical,
    build_tiny_settings,
    compute_gradients_and_state,
    read_metrics,
    read_saved_tensors,
)

pytestmark = pytest.mark.slow
FSDP = {"runtime__parallelism": "fsdp"}
OPTIMIZERS = [{"optimizer__name": name, "optimizer__clip": 0.5} for name in ("sgd", "lars", "muon", "adamw")]
CASES = [
    (name, "resnet" if variant and name not in VIT_ONLY else "vit", variant | OPTIMIZERS[index % 2] | FSDP)
    for index, (name, variant) in enumerate(VARIANTS)
]
CASES += [("mae", "vit", optimizer | FSDP) for optimizer in OPTIMIZERS[2:]]
CASES += [(name, "vit", FSDP | {"runtime__micro_batch": 3}) for name in ("dino", "dinov2")]
CASES.append(("dino", "vit", FSDP | {"runtime__activation_checkpointing": True}))
CASES.append(("dinov2", "vit", FSDP | {"runtime__join_crops": True}))


def compute_on_one_process(case, images):
    name, backbone, settings = case
    settings = {key: value for key, value in settings.items() if not key.startswith("runtime")}
    return compute_gradients_and_state(name, images, backbone, **settings)


@pytest.fixture(scope="module")
def on_two_ranks(images):
    return collect_results(2, compute_case_results, images, CASES)


@pytest.mark.parametrize("index", range(len(CASES)), ids=map(str, CASES))
def test_fsdp_gives_the_gradients_and_weights_of_one_process(index, on_two_ranks, images):
    first, second = (rank[index] for rank in on_two_ranks)
    assert_identical(first, second)
    torch.testing.assert_close(first, compute_on_one_process(CASES[index], images), rtol=1e-6, atol=1e-7)


def test_four_processes_each_hold_a_quarter_of_the_state(images):
    settings = build_tiny_settings("dinov2", backbone__args__embed_dim=64, **FSDP)
    whole = measure_state_bytes(images, settings)
    assert max(collect_results(4, measure_state_bytes, images, settings)) < 0.35 * whole


def test_a_sharded_run_resumes_at_any_process_count_and_under_either_mode(images, test_images, tmp_path):
    settings = build_tiny_settings(
        "simclr",
        steps=8,
        precision="fp64",
        optimizer__name="lars",
        optimizer__lr=0.1,
        keep="best",
        runtime__stop_on_collapse=False,
    )
    line = [*run_pretraining(RECIPE, images, tmp_path / "resumed", settings), "--val", test_images]
    # Four processes on two nodes shard within each node, so they write two shards.
    for size, mode, stop, shard_count in [(4, "fsdp", 2, 2), (2, "ddp", 4, 0), (2, "fsdp", 6, 2)]:
        environment = {"INJECTED_FAULT": f"SIGTERM {stop} 1", "LOCAL_WORLD_SIZE": 2}
        statuses, output = run_to_completion(size, [*line, "--set", f"runtime.parallelism={mode}"], **environment)
        assert statuses == [75] * size and f"{size} x cpu, {mode}" in output, output
        assert len(list((tmp_path / "resumed/checkpoints").glob(f"step-*{stop}.shard-*"))) == shard_count
    assert not list((tmp_path / "resumed/checkpoints").glob("step-000000002.*"))
    damaged = RunDirectory(shutil.copytree(tmp_path / "resumed", tmp_path / "damaged"))
    next(damaged.checkpoints.directory.glob("*.shard-1-*")).unlink()
    assert damaged.checkpoints.read_newest().state["step"] == 4

    assert run_to_completion(1, line)[0] == [0]
    uninterrupted = sslkit.pretrain(RECIPE, images, tmp_path / "straight", val=test_images, set=settings)
    torch.testing.assert_close(
        read_saved_tensors(tmp_path / "resumed"), read_saved_tensors(uninterrupted), rtol=1e-6, atol=1e-7
    )
    for name in ("val_knn", "feature_rank"):
        assert read_metrics(tmp_path / "resumed")[0][name] == pytest.approx(read_metrics(uninterrupted)[0][name])


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_reductions_start_before_the_backward_pass_ends(mode, micro_batch, images):
    settings = build_tiny_settings(
        "simclr", backbone__args__embed_dim=256, runtime__parallelism=mode, runtime__micro_batch=micro_batch
    )
    for first_reduction, last_backward in collect_results(2, trace_reductions, images, settings):
        assert first_reduction < last_backward

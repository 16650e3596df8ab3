"""Run with `pytest -m gpu`."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch

import sslkit
from fault_injection import RECIPE
from processes import collect_results, compute_case_results, run_pretraining, run_to_completion
from sslkit.evaluation.probes import kernel_ridge
from sslkit.evaluation.probes.fitting import PROBES, fit_probe, get_probe
from sslkit.training.run_directory import RunDirectory
from support import (
    GRAPH_BACKBONES,
    GRAPH_METHODS,
    METHODS,
    PAIRS,
    VARIANTS,
    VIT_ONLY,
    assemble_training,
    build_blobs,
    build_tiny_settings,
    compute_gradients_and_state,
    get_newest_step,
    load_first_samples,
    read_metrics,
    write_shapes,
)

pytestmark = pytest.mark.gpu
CASES = [(name, backbone, {}) for name, backbone in PAIRS if backbone != "convnext"]


def assert_close_across_devices(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6, check_device=False)


def get_nccl_environment():
    """NCCL lets two ranks share one GPU only if it believes that they are on different hosts."""
    if torch.cuda.device_count() > 1:
        return {}
    return {"NCCL_HOSTID": "host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": 0}


@pytest.fixture(scope="module")
def cpu_results(images):
    return collect_results(1, compute_case_results, images, CASES, CUDA_VISIBLE_DEVICES="")[0]


def test_a_gpu_gives_the_cpus_gradients_and_weights(images, cpu_results):
    assert_close_across_devices(compute_case_results(images, CASES), cpu_results)


def test_a_gpu_gives_the_cpus_gradients_and_weights_on_molecules(molecules):
    pytest.importorskip("rdkit")
    cases = [(name, backbone, {}) for name, backbone in zip(GRAPH_METHODS, cycle(GRAPH_BACKBONES))]
    expected = collect_results(1, compute_case_results, molecules, cases, CUDA_VISIBLE_DEVICES="")[0]
    assert_close_across_devices(compute_case_results(molecules, cases), expected)


def test_two_processes_over_nccl_give_the_same(images, cpu_results):
    for rank in collect_results(2, compute_case_results, images, CASES, **get_nccl_environment()):
        assert_close_across_devices(rank, cpu_results)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("resident", [True, False])
def test_bf16_follows_fp32(name, resident, images, tmp_path):
    losses = {}
    for precision in ("bf16", "fp32"):
        settings = build_tiny_settings(
            name, precision=precision, resident=resident, runtime__micro_batch=4, runtime__workers=2
        )
        run = sslkit.pretrain(name, images, tmp_path / precision, val=images, set=settings)
        losses[precision] = [row["loss"] for row in read_metrics(run)]
    assert losses["bf16"] != losses["fp32"]
    np.testing.assert_allclose(losses["bf16"], losses["fp32"], rtol=0.1)


@pytest.mark.parametrize("name", METHODS)
def test_a_step_does_not_wait_for_the_gpu(name, images):
    trainer, loader = assemble_training(name, images, build_tiny_settings(name, precision="bf16"))
    trainer.train_step(load_first_samples(trainer, loader))
    torch.cuda.set_sync_debug_mode("error")
    try:
        reports = trainer.train_step(load_first_samples(trainer, loader, 1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert reports["loss"].is_cuda


@pytest.mark.parametrize(("name", "backbone"), [("dino", "vit"), ("simclr", "resnet")])
def test_a_compiled_step_gives_the_same_gradients_and_weights(name, backbone, images):
    expected = compute_gradients_and_state(name, images, backbone)
    assert_close_across_devices(compute_gradients_and_state(name, images, backbone, runtime__compile=True), expected)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_uploads_on_their_own_stream_give_the_resident_views(pin_memory, images):
    views = []
    for options in ({"resident": True}, {"resident": False, "runtime__pin_memory": pin_memory}):
        settings = build_tiny_settings("mae", runtime__workers=2, **options)
        samples = load_first_samples(*assemble_training("mae", images, settings))
        views.append(samples.build_views(slice(None))["global"].inputs)
    torch.testing.assert_close(*views, atol=0.1, rtol=0)


def test_a_run_stopped_on_a_gpu_resumes_on_a_cpu(images, tmp_path):
    line = run_pretraining(RECIPE, images, tmp_path, build_tiny_settings("simclr", "resnet"))
    statuses, output = run_to_completion(1, line, INJECTED_FAULT="SIGUSR1 2 0")
    assert statuses == [75] and "1 x cuda" in output
    assert run_to_completion(1, line, CUDA_VISIBLE_DEVICES="")[0] == [0]
    assert get_newest_step(RunDirectory(tmp_path)) == 4


@pytest.mark.parametrize("task", ["classification", "multi-label", "regression"])
def test_each_probe_predicts_as_on_a_cpu(task, monkeypatch):
    dataset = build_blobs(300, task)
    monkeypatch.setattr(kernel_ridge, "CHOLESKY_ROWS", 250)
    for name in PROBES:
        cpu, gpu = (
            fit_probe(get_probe(name, task), replace(dataset, matrix=matrix), tuned=False).predict(matrix)
            for matrix in (dataset.matrix, dataset.matrix.cuda())
        )
        assert gpu.is_cuda
        torch.testing.assert_close(gpu.cpu(), cpu, atol=0.03, rtol=0)


def test_trained_and_dense_probes_and_the_report(images, test_images, tmp_path):
    run = sslkit.pretrain("mae", images, tmp_path / "run", val=images, steps=20)
    assert all(part in (run / "report.html").read_text() for part in ("Attention", "reconstruction", "Confusion"))
    assert sslkit.probe(run, images, test_images, probes="sgd", set={"sgd.batch_size": 8})["sgd"]["top1"] > 0.6
    train = write_shapes(tmp_path / "train")
    test = write_shapes(tmp_path / "test", seed=1)
    result = sslkit.probe(run, train, test, probes="linear,unet", baseline=False, set={"unet.steps": 60})
    assert min(result["linear"]["miou"], result["unet"]["miou"]) > 0.7


@pytest.mark.parametrize("case", range(len(VARIANTS)), ids=map(str, VARIANTS))
def test_cuda_graphs_give_the_eager_weights(case, images):
    name, variant = VARIANTS[case]
    backbone = "resnet" if variant and name not in VIT_ONLY else "vit"
    settings = build_tiny_settings(
        name, backbone, steps=20, precision="fp64", optimizer__final_weight_decay=0.4, **variant
    )
    settings["optimizer.name"] = ["adamw", "lars", "muon", "sgd"][case % 4]
    if backbone == "vit":
        settings["backbone.args.proj_drop_rate"] = 0.2  # from torch's own generator
    states = []
    for cuda_graphs in (True, False):
        trainer, loader = assemble_training(name, images, settings | {"runtime.cuda_graphs": cuda_graphs})
        for step in range(20):
            trainer.train_step(load_first_samples(trainer, loader, step))
        assert not cuda_graphs or trainer.replayed_step.is_recorded
        states.append(trainer.method.state_dict())
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)


def test_finetuning_learns_and_predicts(run, images, test_images, tmp_path):
    result = sslkit.finetune(run, images, test_images, out=tmp_path, steps=200, set={"optimizer.lr": 0.03})
    assert result["finetuned"]["top1"] > 0.8
    assert set(sslkit.predict(tmp_path, test_images)["predicted"]) == {"across", "down"}


def test_predictors_masks_and_curation_run_on_a_gpu(teacher, images, test_images, tmp_path):
    for probe in ("linear", "knn", "auto"):
        scores = sslkit.probe(teacher, images, test_images, probes=probe, save=tmp_path / probe, baseline=False)
        columns = sslkit.predict(tmp_path / probe, test_images)
        hits = [f"/{name}/" in path for name, path in zip(columns["predicted"], columns["paths"], strict=True)]
        assert sum(hits) / len(hits) == pytest.approx(scores[probe]["top1"])
    shapes = write_shapes(tmp_path / "shapes")
    assert sslkit.finetune(teacher, shapes, out=tmp_path / "masks", steps=40)["finetuned"]["miou"] > 0.5
    assert len(sslkit.predict(tmp_path / "masks", shapes / "images", tmp_path / "maps")["mask"]) == 10
    assert len(sslkit.curate(teacher, shapes / "images", size=4).kept["path"]) == 4
    assert len(sslkit.select(teacher, images, count=3)["path"]) == 3

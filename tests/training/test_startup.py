"""What a GPU run does by itself, made to happen on a CPU."""

import threading

import pytest
import torch

import sslkit
from sslkit.methods.simclr import SimCLR
from sslkit.pipeline.images import device_measurements
from sslkit.training import checkpoint_writer
from sslkit.training.checkpoints import CheckpointStore
from sslkit.training.run_directory import RunDirectory
from sslkit.training.trainer import Trainer
from sslkit.training.utilization import count_flops_per_sample
from support import (
    assemble_training,
    assert_identical,
    build_tiny_settings,
    get_newest_step,
    load_first_samples,
    read_metrics,
    read_saved_tensors,
)


class LimitedMemory(SimCLR):
    def encode(self, views):
        outputs = super().encode(views)
        if len(outputs["features"]) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return outputs


def test_running_out_of_memory_lowers_the_micro_batch_and_leaves_no_trace(images, tmp_path, monkeypatch, capsys):
    expected = sslkit.pretrain(
        "simclr", images, tmp_path / "a", set=build_tiny_settings("simclr", "resnet", runtime__micro_batch=2)
    )
    monkeypatch.setattr(device_measurements, "MEASURED_DEVICES", {"cpu"})
    run = sslkit.pretrain(
        f"{__name__}:LimitedMemory", images, tmp_path / "b", set=build_tiny_settings("simclr", "resnet")
    )
    assert "runtime.micro_batch is 2" in capsys.readouterr().out
    assert_identical(read_saved_tensors(run), read_saved_tensors(expected))
    assert RunDirectory(run).read_config()["run"]["batchnorm"] == [{"from_step": 0, "samples": 2}]
    assert read_metrics(run)[-1]["flop_utilization"] > 0


def test_the_flop_count_follows_the_transformer_formula(images):
    width = 128
    depth = 2
    tokens = 17
    trainer, loader = assemble_training(
        "simclr", images, build_tiny_settings("simclr", backbone__args__embed_dim=width, precision="bf16")
    )
    per_view = 3 * depth * (24 * tokens * width**2 + 4 * tokens**2 * width)
    assert count_flops_per_sample(trainer.gradients, load_first_samples(trainer, loader), 1) == pytest.approx(
        2 * per_view, rel=0.02
    )


def test_training_goes_on_while_a_large_checkpoint_is_written(images, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "MIN_BACKGROUND_BYTES", 0)
    has_stepped = threading.Event()
    write_pending = CheckpointStore.write_pending
    train_step = Trainer.train_step
    committed = []

    def write_after_the_next_step(self, step, *arguments):
        assert step > 1 or has_stepped.wait(60)
        write_pending(self, step, *arguments)

    def step_and_release(self, samples):
        reports = train_step(self, samples)
        if self.step == 2:
            committed.append(get_newest_step(RunDirectory(tmp_path / "a")))
            has_stepped.set()
        return reports

    settings = build_tiny_settings("mae", steps=2, runtime__checkpoint_every=1e-6)
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "write_pending", write_after_the_next_step)
        patch.setattr(Trainer, "train_step", step_and_release)
        run = sslkit.pretrain("mae", images, tmp_path / "a", set=settings)
    expected = sslkit.pretrain("mae", images, tmp_path / "b", set=settings)
    assert committed == [0]
    for step in (1, 2):
        assert_identical(*(RunDirectory(path).checkpoints.read(step).tensors for path in (run, expected)))


def test_fp16_skips_overflows_follows_fp32_and_resumes(images, tmp_path, stop_after):
    settings = build_tiny_settings(
        "simclr", steps=12, optimizer__name="sgd", optimizer__lr=0.05, runtime__micro_batch=4
    )
    trainer, loader = assemble_training("simclr", images, settings | {"precision": "fp16"})
    reference, _ = assemble_training("simclr", images, settings)
    before = {name: value.clone() for name, value in trainer.method.named_parameters()}
    trainer.loss_scaler.scale = 2.0**40
    assert trainer.train_step(load_first_samples(trainer, loader))["gradient_norm"] == 0
    assert_identical(dict(trainer.method.named_parameters()), before)
    assert trainer.loss_scaler.scale == 2.0**39
    trainer.loss_scaler.scale = 256
    norms = [
        candidate.train_step(load_first_samples(trainer, loader))["gradient_norm"] for candidate in (trainer, reference)
    ]
    assert norms[0].item() == pytest.approx(norms[1].item(), rel=0.05)

    settings["precision"] = "fp16"
    uninterrupted = sslkit.pretrain("simclr", images, tmp_path / "straight", set=settings)
    stop_after.add(6)
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("simclr", images, tmp_path / "resumed", set=settings)
    assert_identical(
        read_saved_tensors(sslkit.pretrain("simclr", images, tmp_path / "resumed")), read_saved_tensors(uninterrupted)
    )

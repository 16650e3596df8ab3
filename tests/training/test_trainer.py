import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import sslkit
from sslkit.methods.simclr import SimCLR
from sslkit.training import trainer as trainer_module
from sslkit.training.run_directory import RunDirectory
from sslkit.training.step_schedule import StepSchedule
from support import METHODS, assemble_training, build_tiny_settings, load_first_samples, read_metrics


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(-5, 500)), max_size=8))
def test_replanning_never_moves_the_schedule_back(replans):
    step_schedule = StepSchedule(100)
    step = 0
    fractions = []
    for steps, seconds_left in [*replans, (1000, 0)]:
        for _ in range(min(steps, step_schedule.total_steps - step)):
            fractions += [step_schedule.get_fraction(step), step_schedule.get_fraction(step + 0.5)]
            step += 1
        if step < step_schedule.total_steps:
            step_schedule = step_schedule.fit_to_duration(step, seconds_left, 1)
    assert fractions == sorted(set(fractions)) and fractions[-1] < step_schedule.get_fraction(step) == 1


@pytest.mark.parametrize("compiling", [5, 70])
def test_a_duration_holds_the_whole_schedule_when_the_speed_changes(compiling, images, tmp_path, monkeypatch):
    clock = [0.0]
    train_step = trainer_module.Trainer.train_step

    def slowing_step(self, samples):
        clock[0] += compiling if self.step == 0 else 0.5 if self.step < 50 else 1
        return train_step(self, samples)

    monkeypatch.setattr("sslkit.training.step_timer.perf_counter", lambda: clock[0])
    monkeypatch.setattr(trainer_module.Trainer, "train_step", slowing_step)
    rows = read_metrics(
        sslkit.pretrain("mae", images, tmp_path, set=build_tiny_settings("mae", duration="2m", runtime__log_every=1))
    )
    rates = [row["lr"] for row in rows]
    assert 119 <= clock[0] <= 120
    assert rows[rates.index(max(rates))]["seconds"] - compiling == pytest.approx((120 - compiling) / 10, rel=0.5)
    assert rates[-1] < max(rates) / 1000


@pytest.mark.parametrize("name", METHODS)
def test_a_step_reads_nothing_back_from_the_device(name, images):
    """The meta device holds no values, so any read of one raises."""
    trainer, loader = assemble_training(name, images, build_tiny_settings(name, runtime__micro_batch=4))
    meta = torch.device("meta")
    samples = load_first_samples(trainer, loader)
    samples._crops = {group: crops.to(meta) for group, crops in samples._crops.items()}
    loader.mean = loader.mean.to(meta)
    loader.std = loader.std.to(meta)
    trainer._first_bad_step = trainer._first_bad_step.to(meta)
    for tensor in [*trainer.method.parameters(), *trainer.method.buffers()]:
        moved = tensor.detach().to(meta)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved)
    build_batch = trainer.gradients.build_batch

    def build_meta_batch(*arguments):
        batch = build_batch(*arguments)
        return replace(batch, **tree_map_only(torch.Tensor, lambda tensor: tensor.to(meta), vars(batch)))

    trainer.gradients.build_batch = build_meta_batch
    # Fused optimizers have no meta kernels. test_replay.py checks that they read nothing back.
    trainer.optimizer.update = lambda: torch.zeros((), device=meta)
    for _ in range(3):
        assert trainer.train_step(samples)["loss"].is_meta


class NonFiniteLoss(SimCLR):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) * (math.nan if batch.progress.step == 6 else 1)


def test_a_nan_is_named_and_never_saved(images, tmp_path):
    settings = build_tiny_settings("simclr", steps=30, runtime__checkpoint_every=1e-6)
    with pytest.raises(sslkit.TrainingError, match="not finite at step 7"):
        sslkit.pretrain(f"{__name__}:NonFiniteLoss", images, tmp_path, set=settings)
    assert RunDirectory(tmp_path).checkpoints.read_newest().state["step"] == 6


class EpochCounter(SimCLR):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("epochs", torch.zeros(3))

    def before_epoch(self, epoch):
        self.epochs[epoch] += 1


def test_before_epoch_runs_once_an_epoch(images, tmp_path):
    sslkit.pretrain(f"{__name__}:EpochCounter", images, tmp_path, set=build_tiny_settings("simclr", epochs=3))
    assert RunDirectory(tmp_path).checkpoints.read_newest().tensors["method.epochs"].tolist() == [1, 1, 1]
    assert read_metrics(tmp_path)[-1]["step"] == 9

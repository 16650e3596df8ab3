import os
import signal

import pytest
import torch
from hypothesis import settings

import sslkit
from sslkit.training.trainer import Trainer
from support import (
    build_tiny_graph_settings,
    build_tiny_settings,
    write_bands,
    write_encoder,
    write_molecules,
    write_stripes,
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the other tests expect a CPU's exact arithmetic


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `-m gpu`")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["SSLKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def teacher(tmp_path_factory):
    directory = write_encoder(tmp_path_factory.mktemp("teacher"))
    os.environ["SSLKIT_TEST_TEACHER"] = str(directory)
    return directory


@pytest.fixture(scope="session")
def bands(tmp_path_factory):
    return write_bands(tmp_path_factory.mktemp("bands"))


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("stripes"))


@pytest.fixture(scope="session")
def test_images(tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("other stripes"), per_class=10, seed=1)


@pytest.fixture(scope="session")
def run(images, tmp_path_factory):
    """A finished run. Tests that change it work on a copy."""
    return sslkit.pretrain(
        "simclr", images, tmp_path_factory.mktemp("run"), set=build_tiny_settings("simclr", "resnet")
    )


@pytest.fixture(scope="session")
def molecules(tmp_path_factory):
    return write_molecules(tmp_path_factory.mktemp("molecules") / "molecules.csv")


@pytest.fixture(scope="session")
def molecule_run(molecules, tmp_path_factory):
    return sslkit.pretrain(
        "motif", molecules, tmp_path_factory.mktemp("molecule run"), set=build_tiny_graph_settings("motif")
    )


@pytest.fixture
def step_clock(monkeypatch):
    """Replaces the training clock with one that advances by 0.1 s per step."""
    ticks = []
    train_step = Trainer.train_step
    monkeypatch.setattr("sslkit.training.step_timer.perf_counter", lambda: 0.1 * len(ticks))
    monkeypatch.setattr(Trainer, "train_step", lambda self, samples: ticks.append(1) or train_step(self, samples))


@pytest.fixture
def stop_after(monkeypatch):
    """The steps after which a run gets a stop signal."""
    steps = set()
    train_step = Trainer.train_step

    def signalling_step(self, samples):
        if self.step + 1 in steps:
            steps.remove(self.step + 1)
            os.kill(os.getpid(), signal.SIGUSR1)
        return train_step(self, samples)

    monkeypatch.setattr(Trainer, "train_step", signalling_step)
    return steps

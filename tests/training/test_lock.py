import signal
import socket

import pytest

import sslkit
from fault_injection import RECIPE
from processes import Launch, run_command, run_pretraining, wait_until
from sslkit.training import lock as lock_module
from sslkit.training.lock import RunLock
from sslkit.training.run_directory import RunDirectory
from support import build_tiny_settings, get_newest_step


def test_a_live_job_keeps_its_directory_and_a_killed_one_does_not(images, tmp_path):
    settings = build_tiny_settings("simclr", runtime__checkpoint_every=1e-6)
    with Launch(
        1, run_command, run_pretraining(RECIPE, images, tmp_path, settings), INJECTED_FAULT="hang 3 0"
    ) as launch:
        wait_until(lambda: get_newest_step(RunDirectory(tmp_path)) == 2)
        with pytest.raises(sslkit.InputError, match=f"being written by process {launch.ranks[0].pid}"):
            sslkit.pretrain(RECIPE, images, tmp_path)
        launch.signal(signal.SIGKILL)
    assert get_newest_step(RunDirectory(sslkit.pretrain(RECIPE, images, tmp_path))) == 4


@pytest.fixture
def claim_from_another_host(tmp_path, monkeypatch):
    """A lock as another host would take it."""
    monkeypatch.setattr(lock_module, "HEARTBEAT_SECONDS", 0.02)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-node")
        return RunLock(tmp_path)


def test_a_heartbeat_from_another_host_keeps_the_directory(claim_from_another_host, tmp_path):
    with claim_from_another_host, pytest.raises(sslkit.InputError, match="on another-node"), RunLock(tmp_path):
        pass


def test_a_stale_owner_loses_the_directory_and_cannot_write_when_it_resumes(
    claim_from_another_host, tmp_path, monkeypatch
):
    monkeypatch.setattr(lock_module, "STALE_AFTER_SECONDS", 0.2)
    claim_from_another_host._heartbeat_thread.run = lambda: None
    with claim_from_another_host:
        claim_from_another_host.check()
        with RunLock(tmp_path), pytest.raises(sslkit.TrainingError, match="taken over"):
            claim_from_another_host.check()


def test_of_two_jobs_that_find_the_directory_free_one_gets_it(tmp_path):
    slow = RunLock(tmp_path)
    slow._list_claims = lambda: []  # it listed the claims before the other wrote its own
    with RunLock(tmp_path) as quick:
        with pytest.raises(sslkit.InputError, match="just started"), slow:
            pass
        quick.check()

import pytest

from sslkit.cluster import requeue, slurm


@pytest.mark.parametrize(
    ("status", "outcomes", "again"),
    [
        (0, {"done"}, False),
        (134, {"done"}, False),  # a crash on the way out
        (75, {"stopped"}, True),
        (137, {"stopped"}, True),  # saved, then killed while leaving
        (2, {"failed"}, False),
        (1, {"failed", "peer lost"}, False),  # out of memory on one rank
        (1, {"failed", "fault"}, False),
        (137, {"peer lost"}, False),  # the kernel's out-of-memory killer
        (137, {"fault"}, True),  # srun has killed the frozen rank
        (1, {"fault", "peer lost"}, True),
        (134, set(), True),  # NCCL aborted
        (138, set(), True),  # the time-limit signal came before Python had started
        (124, set(), True),
        (1, set(), False),  # Python did not start, or the disk is full
        (127, set(), False),
    ],
)
def test_only_stops_and_faults_requeue(status, outcomes, again):
    assert requeue.decide_requeue(status, outcomes, resumable=True)[0] == again


def test_a_job_that_cannot_resume_is_not_repeated_for_lack_of_time():
    assert not requeue.decide_requeue(requeue.OUT_OF_TIME, set(), resumable=False)[0]


def test_three_retries_without_progress_are_the_limit(tmp_path, monkeypatch):
    for directory in ("outcomes", "checkpoints"):
        (tmp_path / directory).mkdir()
    (tmp_path / "outcomes/0").write_text("fault")
    monkeypatch.setenv("SSLKIT_OUTCOMES", str(tmp_path / "outcomes"))
    monkeypatch.setattr(slurm, "get_job_field", lambda job, field: "RUNNING")

    def requeues(job, attempts):
        orders = []
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setattr(slurm, "requeue_job", orders.append)
        assert [requeue.main(1, tmp_path / "checkpoints") for _ in range(attempts)] == [1] * attempts
        return len(orders)

    assert requeues("7", attempts=5) == 3
    (tmp_path / "checkpoints/step-000000020.safetensors").touch()
    assert requeues("7", attempts=5) == 3
    assert requeues("8", attempts=5) == 3


def test_a_refused_requeue_is_the_logs_last_line(tmp_path, monkeypatch, capsys):
    (tmp_path / "outcomes").mkdir()
    (tmp_path / "outcomes/0").write_text("stopped")
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho 'Requested operation is presently disabled' >&2\nexit 1\n")
    (tmp_path / "scontrol").chmod(0o755)
    for name, value in {"SSLKIT_OUTCOMES": tmp_path / "outcomes", "SLURM_JOB_ID": 7, "PATH": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(slurm, "get_job_field", lambda job, field: "RUNNING")
    assert requeue.main(75, tmp_path) == 75
    assert "NOT requeued. Slurm refused: Requested operation" in capsys.readouterr().out.splitlines()[-1]

"""The batch script's last step: `python -m sslkit.cluster.requeue SRUN_STATUS [CHECKPOINT_DIRECTORY]`.

A job without checkpoints (embed, most probes) starts over, so it is requeued only after an infrastructure fault.
"""

import os
import signal
import sys
from pathlib import Path

from sslkit.cluster import slurm
from sslkit.errors import InfrastructureError, PeerLostError, SslkitError, Stopped
from sslkit.outcomes import DIRECTORY_VARIABLE, DONE, read_outcomes

MAX_RETRIES = 3
OUT_OF_TIME = 124  # timeout(1)'s status
_ABORTED = 128 + signal.SIGABRT  # how NCCL's own watchdog ends a process
_KILLED = (128 + signal.SIGKILL, 253)  # by the kernel's or Slurm's out-of-memory killer
_STOPPED_WHILE_STARTING = (128 + signal.SIGUSR1, 128 + signal.SIGTERM, OUT_OF_TIME)


def decide_requeue(status: int, outcomes: set[str], resumable: bool) -> tuple[bool, str]:
    """Whether to requeue the job, and the reason. The root cause takes precedence over the errors that it led to."""
    if status == 0 or DONE in outcomes:
        return False, "it has finished"
    if SslkitError.outcome in outcomes:
        return False, "a retry would fail with the same error"
    if InfrastructureError.outcome in outcomes:
        return True, "a stall or a hardware fault"
    if Stopped.outcome in outcomes:
        return True, "it was stopped, and has saved"
    if status in _KILLED:
        return False, "a process was killed, most likely out of memory; request more with --mem"
    if status in _STOPPED_WHILE_STARTING:
        return resumable, "it was stopped before it could save"
    if status == _ABORTED or PeerLostError.outcome in outcomes:
        return True, "a process was lost"
    return False, f"it ended with status {status}"


def count_retry(record: Path, progress: str) -> int:
    """Record this attempt, and return the number of consecutive attempts that ended at the same `progress`."""
    earlier, _, count = record.read_text().rpartition(" ") if record.exists() else ("", "", "0")
    retries = int(count) + 1 if earlier == progress else 1
    record.write_text(f"{progress} {retries}")
    return retries


def _was_cancelled(job: str) -> bool:
    """Cancelling and preempting send the same signal, and requeueing would revive either."""
    return slurm.get_job_field(job, "State") != "RUNNING" and not slurm.get_job_field(job, "PreemptTime")[:1].isdigit()


def main(status: int, checkpoints: Path | None) -> int:
    job = os.environ.get("SSLKIT_JOB") or os.environ["SLURM_JOB_ID"]  # users edit and keep their scripts
    directory = Path(os.environ[DIRECTORY_VARIABLE])
    outcomes = read_outcomes(directory)
    should_requeue, reason = decide_requeue(status, outcomes, resumable=checkpoints is not None)
    if should_requeue and _was_cancelled(job):
        should_requeue = False
        reason = "it was cancelled, or Slurm is requeueing it"
    if should_requeue:
        saved = sorted(checkpoints.rglob("*.safetensors")) if checkpoints else []
        if count_retry(directory.with_name("retries"), ascii([job, *map(str, saved)])) > MAX_RETRIES:
            should_requeue = False
            reason = f"{reason}, and {MAX_RETRIES} retries have made no progress"
    print(f"sslkit: {'requeueing' if should_requeue else 'not requeueing'} job {job}: {reason}.", flush=True)
    # The line above comes first, because a successful requeue ends this process.
    if should_requeue and (refusal := slurm.requeue_job(job)):
        script = os.environ.get("SSLKIT_SCRIPT") or directory.with_name("job.sh")
        advice = f"Unless Slurm is requeueing it already, continue with: sbatch {script}"
        print(f"sslkit: job {job} was NOT requeued. Slurm refused: {refusal}. {advice}", flush=True)
    return 0 if DONE in outcomes else status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None))

"""Wrappers for sinfo, squeue, sbatch and scontrol."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from sslkit.errors import InputError

# Slurm has already waited before it reports one of these, so a retry needs no delay.
_TRANSIENT_ERRORS = re.compile(r"timed out|Unable to contact|temporarily unavailable")
_ATTEMPT_COUNT = 5
# Inherited from an interactive allocation. The new job's srun would read them as options, and can abort.
_ALLOCATION_VARIABLES = ("SLURM_CPU_BIND", "SLURM_MEM_", "SLURM_TRES_", "SLURM_GPUS", "SLURM_STEP_", "SLURM_PTY_")


@dataclass(frozen=True)
class NodeType:
    cpus: int
    gpus: int


def _run_command(*command: str) -> subprocess.CompletedProcess[str]:
    """Run `command`, and retry it while the controller reports a transient error."""
    result = subprocess.CompletedProcess(command, 127, "", f"there is no {command[0]}")
    for _ in range(_ATTEMPT_COUNT if shutil.which(command[0]) else 0):
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if not result.returncode or not _TRANSIENT_ERRORS.search(result.stderr):
            break
    return result


def _query_slurm(*command: str) -> str:
    """The command's stdout, or an empty string if it is missing or fails."""
    result = _run_command(*command)
    return "" if result.returncode else result.stdout


def list_node_types(partition: str | None) -> list[NodeType]:
    """The node types of `partition` (comma-separated), or of the default partition."""
    node_types = []
    for line in _query_slurm("sinfo", "--noheader", "--exact", "--format=%P %c %G").splitlines():
        name, cpus, resources = line.split(maxsplit=2)
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            gpus = re.findall(r"gpu(?::[^:,(]+)?:(\d+)(?=[,(]|$)", resources.strip())  # gpu:4, gpu:a100:4(S:0-1)
            node_types.append(NodeType(int(cpus.rstrip("+")), sum(map(int, gpus))))
    return node_types


def get_job_field(job: str, field: str) -> str:
    """A squeue field of a queued or running job. Empty for a finished job. Of an array, its first job's."""
    return _query_slurm("squeue", "--noheader", f"--jobs={job}", f"--Format={field}:").partition("\n")[0].strip()


def submit_script(script: Path) -> str:
    """Returns the job's id."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_ALLOCATION_VARIABLES)}
    try:
        result = subprocess.run(["sbatch", "--parsable", script], capture_output=True, text=True, env=environment)
    except FileNotFoundError:
        raise InputError("There is no sbatch on this machine. Submit from a login node, or use --dry-run.") from None
    if result.returncode:
        reasons = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in result.stderr.splitlines()]
        raise InputError(f"Slurm refused {script}: {'; '.join(reasons)}")
    return result.stdout.split()[-1].partition(";")[0]


def requeue_job(job: str) -> str | None:
    """Returns Slurm's reason if it refuses."""
    result = _run_command("scontrol", "requeue", job)
    return result.stderr.strip() or f"status {result.returncode}" if result.returncode else None

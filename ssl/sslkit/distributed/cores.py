"""The CPU cores that this process may use."""

import os

import psutil


def count_usable_cores() -> int:
    """This process's share of the cores that the job may use, which may be far fewer than the machine has."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
    if "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        return min(allowed, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, allowed // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

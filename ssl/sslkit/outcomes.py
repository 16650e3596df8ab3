"""How each process tells its batch job why it ended. `srun` alone reports one status for all of them."""

import os
from contextlib import suppress
from pathlib import Path

DIRECTORY_VARIABLE = "SSLKIT_OUTCOMES"
DONE = "done"


def record_outcome(outcome: str) -> None:
    """`outcome` is `DONE`, or an error's."""
    directory = os.environ.get(DIRECTORY_VARIABLE)
    if directory:
        with suppress(OSError):  # without an outcome, the job is not requeued
            Path(directory, os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "0")).write_text(outcome)


def read_outcomes(directory: Path) -> set[str]:
    return {path.read_text() for path in directory.iterdir()}

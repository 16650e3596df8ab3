"""Fills in the batch script's template."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template

from sslkit.cluster.resources import Resources
from sslkit.errors import InputError
from sslkit.shipped import get_resource_directory

LOG_FILE_NAME = "job.log"
ARRAY_LOG_FILE_NAME = "job-%a.log"
ARRAY_INDEX_VARIABLE = "SSLKIT_SWEEP_INDEX"
# The plain job id of an array's last task names the whole array.
_ARRAY_LINES = f"""
export {ARRAY_INDEX_VARIABLE}=$SLURM_ARRAY_TASK_ID
export SSLKIT_JOB=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
directory=$directory/$SLURM_ARRAY_TASK_ID
checkpoints=("${{checkpoints[$SLURM_ARRAY_TASK_ID]}}")
"""


class _ShellTemplate(Template):
    delimiter = "@@"


def _format_directive(name: str, value: object) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or re.search(r"[\0\n\r]", str(value)):
        raise InputError(f"Cannot pass {f'--{name}={value}'!r} to sbatch. Give one --name or --name=value on one line.")
    text = str(value)
    if not re.fullmatch(r"[\w%@:,./+-]*", text):  # sbatch has its own quoting, not the shell's
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}" if text else f"#SBATCH --{name}"


def _escape_file_name(path: Path) -> str:
    """Slurm expands % in a file name, unless it holds a backslash, which then escapes the next character."""
    return str(path).replace("\\", "\\\\") if "\\" in str(path) else str(path).replace("%", "%%")


def render_batch_script(
    arguments: Sequence[str],
    job_directory: Path,
    checkpoints: Sequence[Path],
    resources: Resources,
    site_options: Mapping[str, object],
    setup: Sequence[str],
) -> str:
    """A script that runs `sslkit ARGUMENTS` on every task. `setup` lines are shell code; all else is quoted.

    With several `checkpoints` directories, it is a job array with a job for each.
    """
    is_array = len(checkpoints) > 1
    options = {
        **resources.to_sbatch_options(),
        "signal": f"USR1@{resources.seconds_to_save}" if checkpoints else None,
        "requeue": "",
        "output": f"{_escape_file_name(job_directory)}/{ARRAY_LOG_FILE_NAME if is_array else LOG_FILE_NAME}",
        "array": f"0-{len(checkpoints) - 1}" if is_array else None,
        "open-mode": "append",
        **site_options,
    }
    return _ShellTemplate((get_resource_directory("slurm") / "job.sh.in").read_text()).substitute(
        directives="\n".join(_format_directive(name, value) for name, value in options.items() if value is not None),
        working_directory=shlex.quote(str(Path.cwd())),
        setup="".join(f"{line}\n" for line in setup),
        python=shlex.quote(sys.executable),
        job_directory=shlex.quote(str(job_directory)),
        seconds_to_save=resources.seconds_to_save,
        arguments=shlex.join(arguments),
        checkpoints=shlex.join(map(str, checkpoints)),
        array=_ARRAY_LINES if is_array else "",
    )

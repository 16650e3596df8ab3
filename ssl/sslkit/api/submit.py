"""Checks a command, then queues it on SLURM."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from json import dumps, loads
from pathlib import Path
from typing import Any, NamedTuple

import sslkit
from sslkit.api.finetune import finetune
from sslkit.api.pretrain import pretrain
from sslkit.argument_types import check_argument_types, check_arguments
from sslkit.cluster import slurm
from sslkit.cluster.batch_script import ARRAY_LOG_FILE_NAME, LOG_FILE_NAME, render_batch_script
from sslkit.cluster.resources import Resources, parse_minutes
from sslkit.config.loader import RecipeLike
from sslkit.console import logger
from sslkit.errors import InputError
from sslkit.files import atomic_write
from sslkit.pipeline.jobs import JOB_BUILDERS, build_finetune_job, build_pretrain_job


class Submission(NamedTuple):
    script: Path
    job: str | None  # None after a dry run


@check_argument_types
def submit(
    recipe: RecipeLike,
    *arguments: Any,
    time: str | int,
    nodes: int = 1,
    gpus_per_node: int | None = None,
    cpus_per_task: int | None = None,
    mem: str | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    constraint: str | None = None,
    sbatch: Sequence[str] = (),
    setup: Sequence[str] = (),
    dry_run: bool = False,
    **options: Any,
) -> Submission:
    """Check a command, and queue it on SLURM. Training requeues itself until it ends.

    Args:
        recipe: `pretrain`'s recipe, or the name of another command that reads data, such as `finetune` or `embed`.
        *arguments: That command's positional arguments.
        time: Each job's time limit, such as `"04:00:00"`.
        nodes: The number of nodes.
        gpus_per_node: One process runs per GPU. The default is 1 if the partition has GPUs.
        cpus_per_task: The default is 12, or one GPU's share of the node if that is less.
        mem: Memory per node, such as `"64G"`.
        partition: Passed to sbatch.
        account: Passed to sbatch.
        qos: Passed to sbatch.
        constraint: Passed to sbatch.
        sbatch: Further sbatch options, such as `"--exclusive"`.
        setup: Shell lines that run first, such as `"module load cuda"`.
        dry_run: Checks and writes the script, but does not queue it.
        **options: That command's keyword arguments. `finetune`'s `recipe` is named `finetune_recipe` here.

    Returns:
        `(script, job)`: the batch script's path, and the job's id or None.

    Raises:
        InputError: If the command would fail at its start, or Slurm refuses the job.
    """
    node_types = slurm.list_node_types(partition)
    if recipe == "pack":
        if nodes > 1 or gpus_per_node:
            raise InputError("pack runs on one node, without a GPU. Give it cores with --cpus-per-task.")
        gpus_per_node = 0
    resources = Resources.fit_to_nodes(parse_minutes(str(time)), nodes, gpus_per_node, cpus_per_task, node_types)
    if recipe == "finetune":
        job = build_finetune_job(
            resources, options.pop("finetune_recipe", recipe), **_bind_arguments(finetune, arguments, options)
        )
    elif isinstance(recipe, str) and recipe in JOB_BUILDERS:
        job = JOB_BUILDERS[recipe](**_bind_arguments(getattr(sslkit, recipe), arguments, options))
    else:
        job = build_pretrain_job(resources, **_bind_arguments(pretrain, (recipe, *arguments), options))

    name = re.sub(r"[^\w.-]", "_", f"sslkit-{job.name}", flags=re.ASCII)
    site_options = {"job-name": name, "mem": mem, "partition": partition, "account": account, "qos": qos}
    site_options |= {"constraint": constraint} | dict(
        line.removeprefix("--").partition("=")[::2] for line in _to_lines(sbatch)
    )
    text = render_batch_script(job.arguments, job.directory, job.checkpoints, resources, site_options, _to_lines(setup))
    script = job.directory / "job.sh"
    record = job.directory / "job.json"
    if record.exists() and slurm.get_job_field((last := loads(record.read_text()))["id"], "Name") == last["name"]:
        raise InputError(f"Job {last['id']} from {script} is still queued or running. Wait for it, or scancel it.")
    for file, content in (job.files | {script.name: text}).items():
        with atomic_write(job.directory / file) as partial:
            partial.write_bytes(os.fsencode(content))

    allocation = (
        f"nodes={resources.nodes}, gpus-per-node={resources.gpus_per_node}, cpus-per-task={resources.cpus_per_task}"
    )
    if dry_run:
        logger.info(f"{text}\n# Checked, and written to {script}, but not submitted: {allocation}.")
        return Submission(script, None)
    job_id = slurm.submit_script(script)
    with atomic_write(record) as partial:
        partial.write_text(dumps({"id": job_id, "name": site_options["job-name"]}))
    log_name = ARRAY_LOG_FILE_NAME.replace("%a", "*") if len(job.checkpoints) > 1 else LOG_FILE_NAME
    logger.info(f"Submitted job {job_id}: {allocation}. Log: {job.directory / log_name}")
    return Submission(script, job_id)


def _to_lines(provided: Sequence[str]) -> Sequence[str]:
    return [provided] if isinstance(provided, str) else provided


def _bind_arguments(command: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    try:
        bound = inspect.signature(command).bind(*arguments, **options).arguments
    except TypeError as error:
        raise InputError(f"Cannot submit {command.__name__}: {error}.") from error
    check_arguments(command, {name: value for name, value in bound.items() if value is not None})
    return bound

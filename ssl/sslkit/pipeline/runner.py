"""Starts or resumes a run, and trains it to the end."""

import shutil
from contextlib import ExitStack
from datetime import timedelta

import yaml

from sslkit.config.schema import ConfigTree
from sslkit.console import logger
from sslkit.distributed.context import DistributedContext
from sslkit.errors import InputError, Stopped, StorageUnavailableError, TrainingError
from sslkit.methods.contract import Method
from sslkit.pipeline.builders import build_gradients, build_method_for_training, build_trainer
from sslkit.pipeline.callbacks import MetadataUpdate, OnlineEvaluation
from sslkit.pipeline.extension import copy_parent_state
from sslkit.pipeline.finetuning_data import Labels
from sslkit.pipeline.modality import RunSetup
from sslkit.pipeline.reporting import write_curves, write_final_report
from sslkit.training.callbacks import Checkpointing, MetricsLogging, StallDetection
from sslkit.training.checkpoint_writer import CheckpointWriter
from sslkit.training.hardware import configure_allocator
from sslkit.training.lock import RunLock
from sslkit.training.run_directory import RunDirectory, find_best_record
from sslkit.training.snapshots import write_encoder_weights
from sslkit.training.stopping import StopRequest
from sslkit.training.trainer import Trainer


def check_needs_no_labels(user_config: ConfigTree) -> None:
    if user_config["method"]["name"] == "finetune":
        raise InputError("Fine-tuning needs labels. Run it as: sslkit finetune ENCODER --train PATH --out DIR")


def run_training(setup: RunSetup, run: RunDirectory, context: DistributedContext, labels: Labels | None = None) -> None:
    """With `labels`, the final report is left to the caller. Raises `Stopped` if the run is saved but unfinished."""
    lock = RunLock(run.path)
    method = build_method_for_training(setup, context)
    trainer = _build_run_trainer(setup, method, run, lock, context, labels)
    writes_report = setup.recipe.runtime.report
    cause = ""
    with ExitStack() as stack:
        context.run_and_broadcast(lambda: _claim_directory(run, setup, lock, stack))
        context.run_and_broadcast(lambda: copy_parent_state(setup, run, context))
        trainer.resume(run.checkpoints)
        if trainer.is_finished:
            logger.info(f"{run.path} has already finished its {trainer.step:,} steps.")
            if writes_report and not labels and not context.run_and_broadcast(run.report_path.exists):
                context.run_and_broadcast(lambda: write_final_report(run, setup, context.as_single_process()))
            return
        _log_summary(setup, method, trainer, run)
        configure_allocator()
        loader = setup.build_batch_loader(method, context)
        try:
            trainer.run(loader)
        except StorageUnavailableError as error:
            cause = f"{error} "
        except TrainingError as error:
            if writes_report and context.is_main and type(error) is TrainingError:  # not an infrastructure fault
                write_curves(run, str(error))
            raise
        del loader  # it may hold the whole dataset
        if writes_report:
            is_final = trainer.is_finished and not labels
            context.run_and_broadcast(
                lambda: write_final_report(run, setup, context.as_single_process()) if is_final else write_curves(run)
            )
    if not trainer.is_finished:
        raise Stopped(f"{cause}Stopped and saved at step {trainer.step:,}. Run the same command again to resume.")
    if setup.recipe.lesson and context.is_main:
        shutil.rmtree(run.targets_directory, ignore_errors=True)
    logger.info(
        f"Trained {trainer.step:,} steps in {timedelta(seconds=round(trainer.timer.seconds))}. Encoder: {run.path}"
    )
    best_record = context.run_and_broadcast(lambda: find_best_record(run.read_metrics()))
    if best_record:
        selection = (
            f"that of step {best_record['step']:,}"
            if best_record["step"]
            else "the starting one, because nothing beat it"
        )
        logger.info(
            f"It is {selection}: kNN accuracy on --val is {best_record['val_knn']:.1%}. The last one is {run.path}@last"
        )


def _build_run_trainer(
    setup: RunSetup,
    method: Method,
    run: RunDirectory,
    lock: RunLock,
    context: DistributedContext,
    labels: Labels | None,
) -> Trainer:
    runtime = setup.recipe.runtime
    targets = setup.build_targets(run, labels.values if labels else None)
    gradients = build_gradients(setup, method, targets, context)
    callbacks = [
        OnlineEvaluation(setup, method, gradients.parallelism, run, labels.hashes if labels else ()),
        StopRequest(),
        MetricsLogging(run, lock, runtime.wandb, runtime.tensorboard, context),
        StallDetection(runtime.stall_timeout, run.checkpoints.directory),
        Checkpointing(CheckpointWriter(run.checkpoints, context, lock.check)),
        targets,
        *setup.build_callbacks(),
        MetadataUpdate(setup, method, run),  # last, since the others may lower the micro-batch
    ]
    return build_trainer(setup, gradients, callbacks)


def _claim_directory(run: RunDirectory, setup: RunSetup, lock: RunLock, stack: ExitStack) -> None:
    stack.enter_context(lock)
    config = run.read_config()
    if not config:
        run.write_config(setup.recipe.to_dict(), setup.metadata)
    elif config["run"]["id"] != setup.metadata["id"]:
        raise InputError(f"Another run has just started in {run.path}. Choose another --out.")
    if setup.initial_encoder and not run.initial_encoder_path.exists():
        write_encoder_weights(run.initial_encoder_path, setup.initial_encoder.model, setup.initial_encoder.selected_on)


def _log_summary(setup: RunSetup, method: Method, trainer: Trainer, run: RunDirectory) -> None:
    recipe = setup.recipe
    context = trainer.context
    logger.debug(yaml.safe_dump(recipe.to_dict(), sort_keys=False, default_flow_style=None, width=120).rstrip())
    sample_count = min(len(setup.source), len(setup.samples))
    millions = sum(parameter.numel() for parameter in method.backbone.parameters()) / 1e6
    opening = f"Resuming at step {trainer.step:,}:" if trainer.step else "Starting"
    parallelism = f", {trainer.gradients.parallelism.name}" if context.size > 1 else ""
    logger.info(
        f"{opening} {recipe.method.name} with {method.backbone.name} ({millions:.1f}M parameters) on "
        f"{sample_count:,} {setup.source.noun}; {context.size} x {context.device.type}{parallelism}"
    )
    length = (
        f"{timedelta(seconds=round(recipe.duration))}"
        if recipe.duration
        else f"{trainer.step_schedule.total_steps:,} steps"
    )
    logger.info(
        f"Batch {recipe.batch_size:,} for {length}; {recipe.optimizer.name} at a peak learning rate of "
        f"{trainer.optimizer.peak_lr:.3g}; {recipe.precision}. All settings: {run.config_path}"
    )
    logger.info("\n".join(filter(None, [setup.method_reason, *setup.choices])))

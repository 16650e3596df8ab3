"""The callbacks of a run that need its data or its directory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

from sslkit.console import logger
from sslkit.distributed.parallelism import Parallelism
from sslkit.errors import StorageUnavailableError
from sslkit.methods.contract import Method
from sslkit.methods.losses import prototypes_used
from sslkit.pipeline.modality import RunSetup
from sslkit.training.best_checkpoint import BestCheckpointTracker
from sslkit.training.checkpoints import Checkpoint
from sslkit.training.collapse import CollapseDetector
from sslkit.training.replay import Reports
from sslkit.training.run_directory import BatchNormSpan, MetricsRecord, RunDirectory, RunMetadata
from sslkit.training.snapshots import get_snapshot_path, list_snapshot_steps, write_encoder_weights
from sslkit.training.trainer import BatchLoader, Callback, Trainer

_MIN_EXAMINED_SAMPLES = 32
_MAX_EXAMINED_SAMPLES = 256  # in between, a batch's worth, so that a check costs less than a step


class OnlineEvaluation(Callback):
    """Checks the features for collapse, scores them on `--val`, tracks the best encoder and keeps snapshots."""

    def __init__(
        self,
        setup: RunSetup,
        method: Method,
        parallelism: Parallelism,
        run: RunDirectory,
        seen_hashes: Iterable[int],
    ) -> None:
        """`seen_hashes` are those of the samples whose labels train the encoder."""
        self._setup = setup
        self._parallelism = parallelism
        self._run = run
        self._backbone = parallelism.get_unsharded(method.evaluated)
        self._keeps_best = setup.recipe.keep == "best"
        self._storage_error: StorageUnavailableError | None = None
        encoders = [encoder for encoder in (setup.initial_encoder, setup.teacher) if encoder]
        inherited = [value for encoder in encoders for value in encoder.selected_on]
        self._best_checkpoint = BestCheckpointTracker(self._backbone.model, [*inherited, *seen_hashes])
        name = next(name for name, module in method.named_modules() if module is method.evaluated.model)
        self._encoder_prefix = f"method.{name}."

    @contextmanager
    def activate(self, trainer: Trainer, loader: BatchLoader) -> Iterator[None]:
        recipe = self._setup.recipe
        context = trainer.context
        sample_count = min(max(recipe.batch_size, _MIN_EXAMINED_SAMPLES), _MAX_EXAMINED_SAMPLES)
        self._monitor = self._setup.build_monitor(self._backbone, sample_count, context)
        history = context.run_and_broadcast(lambda: self._run.read_metrics_until(trainer.step))
        self._detector = CollapseDetector(history, self._backbone, recipe.optimizer.warmup)
        if trainer.step and (recipe.init or recipe.teacher or self._keeps_best):
            context.run_and_broadcast(lambda: self._best_checkpoint.restore(self._run.checkpoints.read(trainer.step)))
        context.run_and_broadcast(lambda: self._remove_snapshots_after(trainer.step))
        yield
        if self._storage_error and not trainer.is_finished:
            raise self._storage_error

    def _remove_snapshots_after(self, step: int) -> None:
        """Those steps run again, and under a time limit the run may end before them."""
        for later_step in list_snapshot_steps(self._run):
            if later_step > step:
                get_snapshot_path(self._run, later_step).unlink()

    def _write_snapshot(self, step: int) -> None:
        path = get_snapshot_path(self._run, step)
        write_encoder_weights(path, self._backbone.model, self._best_checkpoint.inherited)

    def should_stop(self) -> bool:
        return self._storage_error is not None

    def add_metrics(
        self, trainer: Trainer, record: MetricsRecord, reports: Reports, *, evaluate: bool, save: bool
    ) -> None:
        if "prototype_shares" in reports:
            record["prototypes_used"] = prototypes_used(reports).item()
        if trainer.is_snapshot_due:
            with self._parallelism.gather_unsharded():
                trainer.context.run_and_broadcast(lambda: self._write_snapshot(trainer.step))
        if not (evaluate or save):
            return
        with self._parallelism.gather_unsharded():
            health = self._monitor.measure_health()
            if self._setup.recipe.runtime.stop_on_collapse:
                fraction = trainer.step_schedule.get_fraction(trainer.step)
                trainer.context.run_and_broadcast(lambda: self._detector.check(record | health, trainer.step, fraction))
            if evaluate:  # saves follow the clock, so logging their checks would make equal runs' logs differ
                record |= health | self._score(trainer)

    def _score(self, trainer: Trainer) -> MetricsRecord:
        is_required = self._keeps_best and not trainer.step  # the starting encoder can be scored only now
        try:
            score = self._monitor.score(bool if is_required else trainer.should_stop, hashed=self._keeps_best)
        except StorageUnavailableError as error:
            if is_required:
                raise
            self._storage_error = error
            return {}
        if not score:
            return {}
        record = {"val_knn": score[0]}
        if self._keeps_best and trainer.context.is_main:
            record |= self._best_checkpoint.update(trainer.step, *score)
        return record

    def on_save(self, step: int, checkpoint: Checkpoint) -> None:
        self._best_checkpoint.add_to_checkpoint(checkpoint, self._encoder_prefix)


class MetadataUpdate(Callback):
    """Saves what may change on a resume: where the data is, and how many samples BatchNorm sees at once."""

    def __init__(self, setup: RunSetup, method: Method, run: RunDirectory) -> None:
        self._setup = setup
        self._uses_batch_statistics = method.backbone.uses_batch_statistics
        self._run = run

    @contextmanager
    def activate(self, trainer: Trainer, loader: BatchLoader) -> Iterator[None]:
        trainer.context.run_and_broadcast(lambda: self._update(trainer))
        yield

    def _update(self, trainer: Trainer) -> None:
        config = self._run.read_config() or {}
        saved: RunMetadata = config.pop("run")
        metadata = deepcopy(saved)
        source = self._setup.source
        validation = self._setup.validation
        if source.is_stored:
            metadata["data"]["path"] = str(Path(source.location).absolute())
        if validation and validation.source.is_stored:
            metadata["val"] = str(Path(validation.source.location).absolute())
        if self._uses_batch_statistics:
            metadata["batchnorm"] = _update_batchnorm_spans(metadata.get("batchnorm", []), trainer)
        if metadata != saved:
            self._run.write_config(config, metadata)


def _update_batchnorm_spans(spans: list[BatchNormSpan], trainer: Trainer) -> list[BatchNormSpan]:
    batch_size = trainer.length.batch_size
    parts = trainer.gradients.split_micro_batches(batch_size // trainer.context.size)
    sample_count = trainer.context.size * max(part.stop - part.start for part in parts)
    if sample_count < batch_size:
        samples = f"{sample_count} samples at a time, not all {batch_size}"
        logger.info(f"The backbone's BatchNorm sees {samples}: a micro-batch per process.")
    spans = [span for span in spans if span["from_step"] < trainer.step]
    if not spans or spans[-1]["samples"] != sample_count:
        spans.append({"from_step": trainer.step, "samples": sample_count})
    return spans

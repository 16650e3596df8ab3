"""The training loop. It is independent of the method and of the modality."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass
from time import perf_counter
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from sslkit.distributed.shards import is_sharded, select_local_rows, wrap_local_rows
from sslkit.errors import SslkitError, TrainingError
from sslkit.methods.contract import Batch, Views
from sslkit.settings import Seconds, Settings
from sslkit.training.checkpoints import Checkpoint, CheckpointStore
from sslkit.training.gradients import GradientComputer
from sslkit.training.loss_scaling import LossScaler
from sslkit.training.optimizers import OptimizerSettings, ScheduledOptimizer
from sslkit.training.replay import Recorder, ReplayedStep, Reports
from sslkit.training.run_directory import MetricsRecord
from sslkit.training.step_schedule import StepSchedule, is_replanning_step
from sslkit.training.step_timer import StepTimer
from sslkit.views.view import Samples

# (first step, positions in the global batch) to an endless stream of batches.
BatchLoader = Callable[[int, range], Generator[Samples]]


class TrainerSettings(Settings):
    log_every: PositiveInt = 20  # steps; the host waits for the device only then
    checkpoint_every: Seconds = 300
    evaluations: PositiveInt = 10  # spread evenly over the run, after the one at step 0
    keep_every: PositiveInt | None = None  # steps between snapshots of the encoder


@dataclass(frozen=True)
class RunLength:
    batch_size: int
    steps_per_epoch: int
    steps: int  # under `duration`, a first estimate
    duration: float | None


class Callback:
    """Extends the trainer. Every process calls each hook at the same steps, in the order of the callbacks."""

    def activate(self, trainer: "Trainer", loader: BatchLoader) -> AbstractContextManager[None]:
        """Entered before the first step, and left after the last."""
        return nullcontext()

    def should_stop(self) -> bool:
        """Asked after every step. One process's answer stops and saves all."""
        return False

    def add_metrics(
        self, trainer: "Trainer", record: MetricsRecord, reports: Reports, *, evaluate: bool, save: bool
    ) -> None:
        """Add to `record`. Raising an error prevents the step from being logged or saved."""

    def on_log(self, record: MetricsRecord) -> None:
        pass

    def on_save(self, step: int, checkpoint: Checkpoint) -> None:
        """A callback may add its own state to `checkpoint`, before a later one writes it."""


class Trainer:
    """Serves pretraining, fine-tuning and trained probes."""

    def __init__(
        self,
        gradients: GradientComputer,
        optimizer: OptimizerSettings,
        length: RunLength,
        settings: TrainerSettings,
        callbacks: Sequence[Callback] = (),
        recorder: Recorder | None = None,
    ) -> None:
        """With a `recorder`, steps are recorded and replayed."""
        self.method = gradients.method
        self.context = gradients.context
        self.gradients = gradients
        self.optimizer = ScheduledOptimizer(self.method, optimizer, length.batch_size, gradients.precision)
        self.length = length
        self.settings = settings
        self.callbacks = callbacks
        self.step = 0
        self.step_schedule = StepSchedule(length.steps)
        self.timer = StepTimer(self.context.device, 0, 0.0)
        self.loss_scaler = LossScaler() if gradients.precision == "fp16" else None
        self.replayed_step = recorder and ReplayedStep(self._update_from_views, recorder)
        self._data_error: SslkitError | None = None
        self._evaluated_at = 0.0  # as a fraction of the schedule
        self._first_bad_step = torch.zeros((), dtype=torch.int64, device=self.context.device)

    @property
    def is_finished(self) -> bool:
        return self.step >= self.step_schedule.total_steps

    @property
    def is_snapshot_due(self) -> bool:
        interval = self.settings.keep_every
        return interval is not None and (self.step % interval == 0 or self.is_finished)

    def should_stop(self) -> bool:
        return any(callback.should_stop() for callback in self.callbacks)

    def run(self, loader: BatchLoader) -> None:
        """Train until the schedule ends, a stop is requested or the data fails. In each case the last step is saved."""
        device = self.context.device
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
            stack.enter_context(torch.enable_grad())
            for callback in self.callbacks:
                stack.enter_context(callback.activate(self, loader))
            initial_record: MetricsRecord = {}
            if not self.step:
                self._add_metrics(initial_record, {}, evaluate=True, save=False)
            with closing(loader(self.step, self.context.get_shard_range(self.length.batch_size))) as batches:
                self._run_steps(batches, initial_record)
            self.context.run_and_all_gather(self._raise_data_error)

    def _run_steps(self, batches: Iterator[Samples], initial_record: MetricsRecord) -> None:
        saved_at = perf_counter()
        self.timer.start()
        samples = self._fetch(batches)
        (is_stopping,) = self.context.any(samples is None)
        while samples and not (self.is_finished or is_stopping):
            reports = self.train_step(samples)
            is_stop_requested = self.should_stop()
            # Before the collective, so that a process without data never leaves the others alone in a step.
            if not (is_stop_requested or self.is_finished):
                samples = self._fetch(batches)
            is_stopping, is_save_due = self.context.any(
                is_stop_requested or samples is None, perf_counter() - saved_at >= self.settings.checkpoint_every
            )
            is_replan_due = self.length.duration is not None and is_replanning_step(self.step)
            is_log_due = self.step == 1 or self.step % self.settings.log_every == 0
            is_log_due = is_log_due or self._is_evaluation_due() or self.is_snapshot_due
            if not (is_stopping or is_save_due or is_replan_due or is_log_due or self.is_finished):
                continue
            self.timer.record_interval(self.step)
            self.context.run_and_broadcast(self._check_finite)
            record = self._build_record(reports)
            if is_replan_due and not self.is_finished:
                self.step_schedule = self.context.run_and_broadcast(self._fit_schedule_to_duration)
            if self.step == 1:  # its loss is that of the untrained weights
                self._log({"step": 0, "loss": record["loss"], "lr": 0.0, "epoch": 0.0, "seconds": 0.0} | initial_record)
            is_save_due = is_save_due or is_stopping or self.is_finished
            self._report(record, reports, log=is_log_due or self.is_finished, save=is_save_due)
            if is_save_due:
                saved_at = perf_counter()
            self.timer.start()

    def _fetch(self, batches: Iterator[Samples]) -> Samples | None:
        try:
            with self.timer.measure_data_wait():
                return next(batches)
        except SslkitError as error:
            self._data_error = error
            return None

    def _raise_data_error(self) -> None:
        if self._data_error and not self.is_finished:
            raise self._data_error

    def _is_evaluation_due(self) -> bool:
        count = self.settings.evaluations
        # The epsilon keeps a fraction such as 0.3, times 10, from rounding down.
        return int(count * self.step_schedule.get_fraction(self.step) + 1e-9) > int(count * self._evaluated_at + 1e-9)

    def _add_metrics(self, record: MetricsRecord, reports: Reports, *, evaluate: bool, save: bool) -> None:
        for callback in self.callbacks:
            callback.add_metrics(self, record, reports, evaluate=evaluate, save=save)

    def _log(self, record: MetricsRecord) -> None:
        for callback in self.callbacks:
            callback.on_log(record)

    def _report(self, record: MetricsRecord, reports: Reports, *, log: bool, save: bool) -> None:
        evaluate = log and self._is_evaluation_due()
        self._add_metrics(record, reports, evaluate=evaluate, save=save)
        if evaluate:
            self._evaluated_at = self.step_schedule.get_fraction(self.step)
        if log:
            seconds_left = (self.step_schedule.total_steps - self.step) * self.timer.seconds_per_step
            self._log(record | {"total_steps": self.step_schedule.total_steps, "seconds_left": seconds_left})
        if save:
            self.context.record_heartbeat()
            checkpoint = self.build_checkpoint()
            for callback in self.callbacks:
                callback.on_save(self.step, checkpoint)
        self.context.record_heartbeat()

    def train_step(self, samples: Samples) -> dict[str, Tensor]:
        epoch, steps_into_epoch = divmod(self.step, self.length.steps_per_epoch)
        if not steps_into_epoch:
            with torch.no_grad():
                self.method.before_epoch(epoch)
        progress = self.step_schedule.get_progress(self.step)
        # The middle of the step, so that neither the first nor the last has a learning rate of zero.
        self.optimizer.set_progress(self.step_schedule.get_fraction(self.step + 0.5))
        if self.replayed_step:
            self.context.record_heartbeat()
            self.gradients.seed_encoder_dropout(self.step, 0)
            views = samples.build_views(slice(None), progress.fraction)
            reports = self.replayed_step(views, self.gradients.build_batch(samples, progress))
        else:
            self.gradients.loss_scale = self.loss_scaler.scale if self.loss_scaler else 1
            reports = self.gradients(samples, progress)
            reports["gradient_norm"] = (
                self.loss_scaler.update(self.optimizer) if self.loss_scaler else self.optimizer.update()
            )
        with torch.no_grad():
            self.method.after_step(progress, reports)
        self.step += 1
        is_first_bad = ~(reports["loss"] + reports["gradient_norm"]).isfinite() & (self._first_bad_step == 0)
        self._first_bad_step += is_first_bad * self.step
        return reports

    def _update_from_views(self, views: Views, batch: Batch) -> dict[str, Tensor]:
        reports = self.gradients.compute(lambda rows: views, batch)
        return reports | {"gradient_norm": self.optimizer.update()}

    def _check_finite(self) -> None:
        """The flag comes from averaged values, so all processes stop together, and before anything is saved."""
        step = int(self._first_bad_step)
        if step:
            raise TrainingError(
                f"The loss or its gradient is not finite at step {step}. Nothing from then on was saved. "
                f"Start a new run with a lower optimizer.lr, with optimizer.clip, or with precision=fp32; "
                f"--init takes over this run's last saved encoder."
            )

    def _fit_schedule_to_duration(self) -> StepSchedule:
        assert self.length.duration is not None
        seconds_left = self.length.duration - self.timer.seconds
        # One slow interval may include start-up or compilation. Fitting to it would shorten the warm-up too much.
        latest = self.timer.seconds_per_step
        earlier = self.timer.previous_seconds_per_step
        step_schedule = self.step_schedule.fit_to_duration(self.step, seconds_left, min(latest, earlier or latest))
        is_extension = step_schedule.total_steps > self.step_schedule.total_steps
        return step_schedule if earlier or seconds_left <= 0 or is_extension else self.step_schedule

    def _build_record(self, reports: Reports) -> MetricsRecord:
        record = {"step": self.step} | {name: value.item() for name, value in reports.items() if not value.ndim}
        return record | {
            "lr": self.optimizer.get_learning_rate(self.step_schedule.get_fraction(self.step - 0.5)),
            "epoch": self.step / self.length.steps_per_epoch,
            "seconds": self.timer.seconds,
            "samples_per_second": self.length.batch_size / self.timer.seconds_per_step,
            "data_wait_share": max(self.context.run_and_all_gather(lambda: self.timer.data_wait_fraction)),
        }

    def build_checkpoint(self) -> Checkpoint:
        parts: dict[str, Any] = {"method": self.method, "optimizer": self.optimizer}
        tensors = {f"{part}.{name}": value for part in parts for name, value in parts[part].state_dict().items()}
        state = {
            "step": self.step,
            "plan": asdict(self.step_schedule),
            "seconds": self.timer.seconds,
            "evaluated_at": self._evaluated_at,
        }
        return Checkpoint(tensors, state | ({"loss_scaler": asdict(self.loss_scaler)} if self.loss_scaler else {}))

    def resume(self, checkpoints: CheckpointStore) -> None:
        """The first process chooses the checkpoint, so that none can fall back alone."""

        def restore_newest() -> int:
            checkpoint = checkpoints.read_newest()
            if checkpoint:
                self.restore(checkpoint)
                checkpoints.set_aside_after(self.step)
            return self.step

        step = self.context.run_and_broadcast(restore_newest)
        if step:
            self.context.run_and_all_gather(
                lambda: None if self.context.is_main else self.restore(checkpoints.read(step))
            )

    def restore(self, checkpoint: Checkpoint) -> None:
        current = self.method.state_dict()
        state = checkpoint.get_by_prefix("method.")
        for name, like in current.items():
            if name in state and is_sharded(like):
                state[name] = wrap_local_rows(select_local_rows(state[name], like).to(like.device), like)
        self.method.load_state_dict(state)
        if self.loss_scaler:
            self.loss_scaler = LossScaler(**checkpoint.state["loss_scaler"])
        self.optimizer.load_state_dict(checkpoint.get_by_prefix("optimizer."))
        self.step = checkpoint.state["step"]
        self.step_schedule = StepSchedule(**checkpoint.state["plan"])
        self._evaluated_at = checkpoint.state["evaluated_at"]
        self.timer = StepTimer(self.context.device, self.step, checkpoint.state["seconds"])

"""Fits a GPU run's micro-batch to the device's memory, and logs how much of the device it uses."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from sslkit.console import logger
from sslkit.errors import InputError
from sslkit.training.hardware import get_compute_dtype
from sslkit.training.memory_fitting import find_micro_batch
from sslkit.training.replay import Reports
from sslkit.training.run_directory import MetricsRecord
from sslkit.training.trainer import Callback, Trainer
from sslkit.training.utilization import count_flops_per_sample, measure_peak_flops
from sslkit.views.view import Samples

MEASURED_DEVICES = {"cuda"}  # a CPU that runs out of memory is killed, and cannot try again


class DeviceMeasurements(Callback):
    def __init__(self, requires_whole_batch: bool) -> None:
        self._requires_whole_batch = requires_whole_batch
        self._flops_per_sample: list[float] = []  # in each stage of the resolution ramp
        self._peak_flops = 0.0

    @contextmanager
    def activate(self, trainer: Trainer, loader: Any) -> Iterator[None]:
        context = trainer.context
        gradients = trainer.gradients
        if context.device.type in MEASURED_DEVICES:
            fetched = []
            with closing(loader(trainer.step, context.get_shard_range(trainer.length.batch_size))) as batches:
                context.run_and_all_gather(lambda: fetched.append(next(batches)))
            if gradients.micro_batch is None and gradients.parallelism.name != "fsdp":  # FSDP cannot run a pass alone
                self._fit_micro_batch(trainer, fetched[0])
            stage_count = len(loader.ramp) if len(set(loader.ramp)) > 1 else 1
            fractions = [(stage + 0.5) / stage_count for stage in range(stage_count)]
            self._flops_per_sample = [count_flops_per_sample(gradients, fetched[0], fraction) for fraction in fractions]
            self._peak_flops = context.size * measure_peak_flops(context.device, get_compute_dtype(gradients.precision))
            fetched.clear()
        yield

    def _fit_micro_batch(self, trainer: Trainer, samples: Samples) -> None:
        moment_bytes = 2 * sum(value.nbytes for value in trainer.optimizer.parameters.values())
        micro_batch = find_micro_batch(trainer.gradients, samples, 0 if trainer.step else moment_bytes)
        if micro_batch < len(samples.indices):
            if self._requires_whole_batch:
                raise InputError("runtime.cuda_graphs=true needs the whole batch to fit in device memory.")
            logger.info(
                f"{len(samples.indices)} samples do not fit in device memory, so runtime.micro_batch is {micro_batch}."
            )
            trainer.gradients.micro_batch = micro_batch

    def add_metrics(
        self, trainer: Trainer, record: MetricsRecord, reports: Reports, *, evaluate: bool, save: bool
    ) -> None:
        if self._flops_per_sample and trainer.step:
            stage = int(trainer.step_schedule.get_fraction(trainer.step - 1) * len(self._flops_per_sample))
            record["flop_utilization"] = self._flops_per_sample[stage] * record["samples_per_second"] / self._peak_flops
        if trainer.context.device.type == "cuda":
            record["peak_memory_gb"] = max(trainer.context.run_and_all_gather(torch.cuda.max_memory_allocated)) / 1e9

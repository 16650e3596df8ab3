"""Suggests `sslkit pack` when a run spends much of its time waiting for data."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sslkit.config.schema import Recipe
from sslkit.console import logger
from sslkit.data.images.rasters import is_large_image
from sslkit.data.images.statistics import DatasetStatistics
from sslkit.data.sources import Source
from sslkit.training.run_directory import MetricsRecord
from sslkit.training.trainer import Callback, Trainer
from sslkit.views.crop_loaders import compute_min_decode_size

DATA_WAIT_THRESHOLD = 0.25
_CONSECUTIVE_RECORDS = 3  # the first steps always wait


class PackingAdvice(Callback):
    def __init__(self, recipe: Recipe, source: Source, statistics: DatasetStatistics) -> None:
        self.recipe = recipe
        self.source = source
        self.statistics = statistics
        self.slow_record_count = 0
        self.is_due = not (recipe.resident or source.is_decoded or source.tiles is not None)

    @contextmanager
    def activate(self, trainer: Trainer, loader: Any) -> Iterator[None]:
        # The shorter side at which no crop is enlarged.
        self.required_size = max(compute_min_decode_size(loader.crop_loader.groups), self.recipe.image_size)
        height, width = self.statistics.sizes.max(0).tolist()
        is_large = is_large_image(height, width, self.statistics.input_spec.channels)
        if self.is_due and self.recipe.data.tile and is_large:
            self.is_due = False
            cost = "Each tile decodes whole blocks of its large image, which takes many times as long as a packed tile."
            logger.info(f"{cost} Decode them once, and give `packed` as the data{self._format_command()}")
        yield

    def on_log(self, record: MetricsRecord) -> None:
        self.slow_record_count = (
            self.slow_record_count + 1 if record.get("data_wait_share", 0) > DATA_WAIT_THRESHOLD else 0
        )
        if self.is_due and self.slow_record_count >= _CONSECUTIVE_RECORDS:
            self.is_due = False
            wait = f"This run waits for its images {record['data_wait_share']:.0%} of the time."
            logger.info(f"{wait} Decode them once, and give `packed` as the data{self._format_command()}")

    def _format_command(self) -> str:
        source = self.source
        if not source.is_stored:
            return " of a new run: sslkit.pack(dataset, 'packed')"
        words = ["sslkit", "pack", source.location, "--out", "packed"]
        for name, value in source.decode_options.model_dump(exclude_defaults=True).items():
            if not value:
                continue
            words += ["--set", f"data.{name}={json.dumps(value)}"]
        if self.recipe.data.tile or self.statistics.median_size <= self.required_size:
            return f". This run can resume on it:\n  {shlex.join(words)}"
        return f" of a new run:\n  {shlex.join([*words, '--side', str(self.required_size)])}"

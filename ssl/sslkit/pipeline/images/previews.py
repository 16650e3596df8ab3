"""Summarises a set of images, and draws some beside their views."""

from collections import Counter
from contextlib import closing
from typing import Any

import numpy as np
import torch
from PIL import Image

from sslkit.config.schema import Recipe
from sslkit.data.images.statistics import DatasetStatistics, compute_dataset_statistics
from sslkit.data.images.training_images import TrainingImages
from sslkit.data.labels.columns import UNLABELLED
from sslkit.data.sources import Source
from sslkit.encoders.backbone import Backbone
from sslkit.encoders.encoder import Preprocessing
from sslkit.errors import InputError
from sslkit.methods.contract import Views
from sslkit.pipeline.images.builders import build_batch_loader
from sslkit.report.contact_sheet import denormalise_view

_MAX_LISTED = 20


def summarise_images(source: Source, target: str | None, examine: int) -> dict[str, Any]:
    statistics = compute_dataset_statistics(source, full_size=True, maximum=examine)
    try:
        classes = Counter(source.read_labels(target))
    except InputError:
        classes = Counter()
    by_area = statistics.sizes[statistics.sizes.prod(1).argsort()].tolist()
    return {
        "images": len(source),
        "examined": len(statistics.sizes) + len(statistics.unreadable),
        "sizes": {"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]},
        "pixels": statistics.pixels,
        "channels": statistics.input_spec.channels,
        "channel_names": list(source.channels),
        "range": list(statistics.extremes),
        "unreadable": {source.get_name(index): reason for index, reason in sorted(statistics.unreadable.items())},
        "classes": {name: count for name, count in classes.most_common() if name != UNLABELLED},
    }


def format_summary(summary: dict[str, Any]) -> list[str]:
    def join_entries(entries: list[str], separator: str) -> str:
        return separator.join(
            entries[:_MAX_LISTED] + [f"and {len(entries) - _MAX_LISTED:,} more"] * (len(entries) > _MAX_LISTED)
        )

    classes = summary["classes"]
    names = summary["channel_names"]
    balance = join_entries([f"{name} {count:,}" for name, count in classes.items()], ", ")
    rows = {
        "images": f"{summary['images']:,}, of which {summary['examined']:,} were examined",
        "sizes": ", ".join(f"{width} x {height} ({name})" for name, (height, width) in summary["sizes"].items()),
        "channels": summary["pixels"] + (f" ({', '.join(names)})" if names else ""),
        "range": "{:g} to {:g}".format(*summary["range"]),
        "classes": f"{len(classes):,}, on {sum(classes.values()):,} images: {balance}" if classes else "no labels",
        "unreadable": join_entries(
            [f"{name}: {reason}" for name, reason in summary["unreadable"].items()], f"\n{'':12}"
        )
        or "none",
    }
    return [f"{name:12}{text}" for name, text in rows.items()]


def sample_views(
    recipe: Recipe,
    images: TrainingImages,
    statistics: DatasetStatistics,
    preprocessing: Preprocessing,
    backbone: Backbone,
    count: int,
    bands: tuple[str, ...],
) -> tuple[dict[str, list[Image.Image]], Views]:
    """Titled columns of images, the originals first, and the views themselves."""
    runtime = recipe.runtime.model_copy(update={"workers": 0, "pin_memory": False})
    recipe = recipe.model_copy(update={"resident": False, "precision": "fp32", "runtime": runtime})
    loader = build_batch_loader(recipe, images, statistics, backbone, torch.device("cpu"))
    with closing(loader(0, range(min(count, recipe.batch_size)))) as batches:
        samples = next(batches)
    views = samples.build_views(slice(None))
    originals = [torch.from_numpy(np.moveaxis(images.read(index), 2, 0)[None]) for index in samples.indices.tolist()]
    columns = {
        "image": [
            denormalise_view(preprocessing.normalise(original), preprocessing, bands)[0] for original in originals
        ]
    }
    for name, group in views.items():
        for number, inputs in enumerate(group.by_sample(group.inputs).unbind(1), 1):
            columns[f"{name} {number}, {inputs.shape[2]} px"] = denormalise_view(inputs, preprocessing, bands)
    return columns, views

"""The data and the few-label comparison of the demo."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from sslkit.console import logger
from sslkit.data.labels.targets import read_targets
from sslkit.data.opening import open_source
from sslkit.data.sources import Source
from sslkit.distributed.context import DistributedContext, get_distributed_context
from sslkit.encoders.encoder import Encoder
from sslkit.encoders.readout import Readout
from sslkit.evaluation.baseline import build_random_init_baseline
from sslkit.evaluation.features import extract_features
from sslkit.evaluation.label_curve import compute_label_curve
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.files import atomic_write

LABELS_PER_CLASS = 2


REPEAT_COUNT = 20


def write_digits(directory: Path) -> tuple[Path, Path]:
    """The UCI optical digits (Alpaydin and Kaynak) as class directories. The last quarter is for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = directory / ("train" if index < 0.75 * len(digits.images) else "test") / str(label) / f"{index:04d}.png"
        if not path.exists():
            with atomic_write(path) as partial:
                Image.fromarray(np.round(image * (255 / 16)).astype(np.uint8)).save(partial, "PNG")
    return directory / "train", directory / "test"


def _extract_features(encoders: list[Encoder], source: Source, context: DistributedContext) -> list[torch.Tensor]:
    found = extract_features(encoders, Readout(), source, context.as_single_process())
    assert found is not None
    return found.values


def _flatten_pixels(source: Source) -> torch.Tensor:
    return torch.from_numpy(np.stack([source.read(index)[..., 0].ravel() for index in range(len(source))])).float()


def compare_with_few_labels(encoder: Encoder, train: Path, test: Path) -> dict[str, float]:
    """The linear accuracy of `pixels`, `untrained` and `pretrained` features, from a few labels per class."""
    context = get_distributed_context()
    sources = [open_source(train), open_source(test)]
    encoders = [build_random_init_baseline(encoder.spec, sources[0], context.device), encoder]
    features = [[_flatten_pixels(source), *_extract_features(encoders, source, context)] for source in sources]
    targets = read_targets(sources, (), None)
    accuracies = {}
    for name, on_train, on_test in zip(("pixels", "untrained", "pretrained"), *features, strict=True):
        split = FeatureDataset.from_matrix(on_train, targets[0]), FeatureDataset.from_matrix(on_test, targets[1])
        accuracies[name] = compute_label_curve([split], (LABELS_PER_CLASS,), REPEAT_COUNT)[0]["mean"]
    logger.info(f"Linear accuracy on {len(sources[1])} test digits, averaged over {REPEAT_COUNT} draws of the labels")
    for title, accuracy in zip(("raw pixels", "untrained backbone", "pretrained"), accuracies.values(), strict=True):
        logger.info(f"{title:20}{accuracy:6.1%}")
    return accuracies

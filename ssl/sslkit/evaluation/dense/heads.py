"""The two dense probes. Each fits a decoder on a frozen encoder's feature maps."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from itertools import count

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from sslkit.data.labels.targets import Targets
from sslkit.data.sampler import SampleOrder, sample_indices
from sslkit.distributed.context import DistributedContext
from sslkit.evaluation.dense.decoders import LinearDecoder, UNetDecoder, concatenate_maps
from sslkit.evaluation.dense.feature_maps import FeatureMapLoader, FeatureMaps, ImageRegion, sample_labelled_pixels
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.probes.fitting import PROBES, fit_probe
from sslkit.methods import Batch, Outputs, Task, ViewBatch, Views
from sslkit.methods.unet import UNet, get_map_shapes, segmentation_loss
from sslkit.randomness import Keys
from sslkit.settings import Settings
from sslkit.training.hardware import choose_precision
from sslkit.training.head_training import train_head
from sslkit.training.optimizers import OptimizerSettings
from sslkit.training.trainer import RunLength
from sslkit.views.view import Samples

SAMPLED_PIXEL_COUNT = 50_000
_MAX_SAMPLED_REGIONS = 5_000


def fit_linear_head(loader: FeatureMapLoader, regions: list[ImageRegion], levels: list[int]) -> LinearDecoder:
    """Logistic regression on randomly drawn pixels, at the features interpolated from those maps."""
    rows = []
    labels = []
    images = []
    regions = [regions[index] for index in sorted(sample_indices(len(regions), _MAX_SAMPLED_REGIONS))]
    for seed, region in enumerate(regions):
        maps, mask = loader.read(region)
        features = concatenate_maps([maps[level] for level in levels])[0]
        values, classes = sample_labelled_pixels(features, mask, math.ceil(SAMPLED_PIXEL_COUNT / len(regions)), seed)
        rows.append(values)
        labels.append(classes.cpu())
        images.append(torch.full((len(classes),), region.image))
    targets = Targets("classification", loader.images.classes.names, torch.cat(labels))
    dataset = FeatureDataset.from_matrix(torch.cat(rows), targets, torch.cat(images))
    return LinearDecoder(levels, fit_probe(PROBES["linear"], dataset))


class UNetSettings(Settings):
    steps: PositiveInt = 500
    batch_size: int = Field(8, ge=2)
    width: int = Field(48, ge=8, multiple_of=8)
    lr: PositiveFloat = 5e-3


class _UNetTask(Task):
    couples_samples = True  # Dice is over the batch

    def __init__(self, unet: UNet) -> None:
        super().__init__()
        self.unet = unet

    def encode(self, views: Views) -> Outputs:
        *maps, masks = (view.inputs for view in views.values())
        return {"logits": self.unet(maps), "masks": masks}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return segmentation_loss(outputs["logits"], outputs["masks"])


@dataclass
class _MapSamples:
    indices: Tensor
    parts: list[Tensor]  # the maps, then the masks
    geometry: dict[str, Tensor] = field(default_factory=dict)

    def build_views(self, rows: slice, fraction: float = 1.0) -> dict[str, ViewBatch]:
        return {str(index): ViewBatch(part[rows], 1, Keys(self.indices[rows])) for index, part in enumerate(self.parts)}


def fit_unet_head(
    map_loader: FeatureMapLoader,
    regions: list[ImageRegion],
    levels: list[int],
    settings: UNetSettings,
    context: DistributedContext,
) -> UNetDecoder:
    def select_levels(maps: FeatureMaps) -> list[Tensor]:
        return [maps[level] for level in levels]

    map_shapes = get_map_shapes(select_levels(map_loader.read(regions[0])[0]))
    size = map_loader.preprocessing.size
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        unet = UNet(map_shapes, size, len(map_loader.images.classes.names), settings.width, is_backbone_frozen=True)
    batch_size = settings.batch_size
    order = SampleOrder(len(regions) * math.ceil(batch_size / len(regions)), batch_size, 0)  # a few images are repeated

    def load_example(index: int) -> list[Tensor]:
        maps, mask = map_loader.read(regions[index % len(regions)])
        mask = F.interpolate(mask[None, None].float(), 2 * unet.sizes[0], mode="nearest-exact")
        return [*select_levels(maps), mask[0].long()]

    def iterate_batches(first_step: int, positions: range) -> Generator[Samples]:
        for step in count(first_step):
            indices = order.get_indices(step, positions)
            parts = zip(*map(load_example, indices.tolist()), strict=True)
            yield _MapSamples(torch.from_numpy(indices), [torch.cat(part) for part in parts])

    length = RunLength(batch_size, order.steps_per_epoch, settings.steps, None)
    optimizer = OptimizerSettings(lr=settings.lr, lr_scaling="none")
    train_head(
        _UNetTask(unet),
        iterate_batches,
        length,
        optimizer,
        choose_precision(context.device),
        context.as_single_process(),
        title="U-Net",
    )
    return UNetDecoder(levels, map_shapes, size, True, unet.state_dict())

"""The randomly initialized backbone that every score is compared with."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from sslkit.data.sampler import sample_indices
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source
from sslkit.encoders.batching import iterate_input_batches
from sslkit.encoders.custom_networks import reset_weights
from sslkit.encoders.encoder import Encoder, EncoderSpec, Preprocessing
from sslkit.encoders.vit_initialization import init_as_mae, is_plain_vit
from sslkit.evaluation.image_loading import load_images

_CALIBRATION_IMAGES = 1024
_CALIBRATION_TILED_IMAGES = 64


@torch.no_grad()
def build_random_init_baseline(spec: EncoderSpec, source: Source, device: torch.device) -> Encoder:
    """The same architecture with random weights, initialized well so that training's gain is not overstated.

    Its residual gains are 1, its BatchNorm statistics are those of `source`, and a ViT is initialized as in MAE.
    """
    architecture = spec.architecture.model_copy(update={"live_residuals": True})
    baseline = Encoder.create(EncoderSpec(architecture=architecture, preprocessing=spec.preprocessing))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if architecture.is_custom:
            reset_weights(baseline.model)
        if is_plain_vit(baseline.model):
            init_as_mae(baseline.model)
    baseline.to(device)
    layers = [layer for layer in baseline.modules() if isinstance(layer, _BatchNorm)]
    if layers:
        seen = 0
        for inputs in _load_calibration_batches(source, spec.preprocessing, device):
            if len(inputs) > 1:
                seen += len(inputs)
                for layer in layers:
                    layer.training = True
                    layer.momentum = len(inputs) / seen  # a running mean over all the images
                baseline(inputs)
    return baseline.eval()


def _load_calibration_batches(source: Source, preprocessing: Preprocessing, device: torch.device) -> Iterator[Tensor]:
    indices = sample_indices(len(source), _CALIBRATION_TILED_IMAGES if preprocessing.tile else _CALIBRATION_IMAGES)
    skipped = SkippedSamples(source, len(source), quiet=True)
    loaded = load_images(source, indices, preprocessing, device, skipped, max_tiles=_CALIBRATION_IMAGES // len(indices))
    batches: Iterable[Tensor] = (images for images, _ in loaded)
    if preprocessing.tile:  # a batch of one image's tiles would miss the variance between images
        tiles = [batch[sample_indices(len(batch), _CALIBRATION_IMAGES // len(indices))] for batch in batches]
        batches = [torch.cat(tiles)[sample_indices(sum(map(len, tiles)), _CALIBRATION_IMAGES)]] if tiles else []
    for images in batches:
        yield from iterate_input_batches(images, preprocessing, device)

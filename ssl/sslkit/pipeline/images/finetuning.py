"""Opens images for fine-tuning, and prepares their masks as targets."""

from functools import partial
from hashlib import sha256

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.config.schema import ConfigTree, Recipe, merge_configs, validate_image_recipe
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.labels.masks import MaskClasses, choose_mask_values
from sslkit.data.sampler import sample_indices
from sslkit.data.sources import Data, Source, compute_stamp
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.encoder import Encoder, Preprocessing
from sslkit.errors import InputError
from sslkit.evaluation.dense.feature_maps import ImageRegion, MaskedImages
from sslkit.evaluation.metrics import Predictions
from sslkit.pipeline.finetuning_data import FinetuningData, FinetuningRequest, HeldOutData, Labels
from sslkit.pipeline.images.initialization import apply_initial_encoder_settings
from sslkit.pipeline.images.inputs import open_once
from sslkit.pipeline.images.mask_previews import build_mask_grid
from sslkit.pipeline.images.segmentation import open_masks, split_masked_images
from sslkit.prediction.calibration import Calibration
from sslkit.prediction.head import Head
from sslkit.prediction.mask_scoring import calibrate_masks, score_masks
from sslkit.prediction.segmenter import Segmenter

_MAX_MASK_SIZE = 384  # pixels a side. The loss is taken at half of the input size
_MAX_CACHED_BYTES = 2**28
_HASHED_MASKS = 64
_BATCH_SIZES = {"cpu": 8, "cuda": 16}  # per process


def _get_requested_recipe(request: FinetuningRequest) -> Recipe:
    user_config = request.user_config
    if request.saved_config:
        return validate_image_recipe(merge_configs({"data": request.saved_config["data"]}, user_config))
    start = request.initial_encoder
    return validate_image_recipe(apply_initial_encoder_settings(start, user_config) if start else user_config)


def open_finetuning_images(request: FinetuningRequest, data: list[Data], context: DistributedContext) -> list[Source]:
    saved = request.saved_config and request.saved_config["run"].get("preprocessing")
    decode_options = Preprocessing(**saved).reading if saved else _get_requested_recipe(request).data.decode_options
    train = open_once(data[0], decode_options, context)
    return [train, *(open_once(test, train.decode_options, context) for test in data[1:])]


class _MaskTable:
    """Each training sample's mask, resized to one square size and read on demand."""

    def __init__(self, images: MaskedImages, regions: list[ImageRegion]) -> None:
        self.images = images
        self.regions = regions
        self.size = min(_MAX_MASK_SIZE, max(max(region.window[2:]) for region in regions))
        self._cache: dict[int, Tensor] = {}

    def __getitem__(self, indices: Tensor) -> Tensor:
        return torch.stack([self._read_mask(index) for index in indices.tolist()])

    def _read_mask(self, index: int) -> Tensor:
        mask = self._cache.get(index)
        if mask is None:
            whole = self.images.read_mask(self.regions[index])
            mask = F.interpolate(whole[None, None].float(), self.size, mode="nearest-exact")[0, 0].short()
            if len(self._cache) * mask.nbytes < _MAX_CACHED_BYTES:
                self._cache[index] = mask
        return mask


def prepare_mask_finetuning(
    request: FinetuningRequest, directories: list[Data], context: DistributedContext
) -> FinetuningData:
    recipe = _get_requested_recipe(request)
    if any(view.custom_code for view in recipe.groups.values()):
        raise InputError("A view's transform or operations could move the image against its mask. Leave them out.")
    if "blank" in request.user_config.get("data", {}):
        raise InputError("data.blank does not apply to masks: every tile with a labelled pixel is trained on.")
    sources = open_finetuning_images(request, directories, context)
    datasets = context.run_and_broadcast(lambda: _inspect_masks(sources, request))
    images = datasets[0]
    trained = sorted(images.shapes)
    held_out = None
    if not request.all_labels:
        usable = [sorted(dataset.shapes) for dataset in datasets]
        splits, ((trained, tested),) = context.run_and_broadcast(
            lambda: split_masked_images(datasets, usable, request.selected_on, "one fold")
        )
        held_out = HeldOutData(
            splits,
            partial(_score_held_out, datasets[-1], tested),
            lambda *model: [build_mask_grid(Segmenter(*model), datasets[-1], tested)],
        )
    regions = context.run_and_broadcast(lambda: images.list_labelled_regions(trained, recipe.data.tile))
    tiles = np.array([(region.image, *region.window[:2]) for region in regions])
    used, positions = np.unique(tiles[:, 0], return_inverse=True)
    source = images.source.select_subset(used)
    if recipe.data.tile:
        source.tiles = np.column_stack([positions, tiles[:, 1:]])
    masks = _MaskTable(images, regions)
    content = sha256(masks[torch.tensor(sample_indices(len(regions), _HASHED_MASKS))].numpy().tobytes()).digest()
    source.fingerprint = compute_stamp([], sources[0].fingerprint.encode(), tiles.tobytes(), content)[:16]
    settings = {"method": {"task": "segmentation", "names": images.classes.names}}
    defaults = {} if request.saved_config or not recipe.fit_to_data else _choose_defaults(request, recipe, context)
    user_config = merge_configs(_choose_crop_ratio(regions), defaults, request.user_config, settings)
    labels = Labels(masks, [images.hashes[image] for image in used.tolist()])
    return FinetuningData(user_config, source, labels, request.initial_encoder, held_out)


def _inspect_masks(sources: list[Source], request: FinetuningRequest) -> list[MaskedImages]:
    all_masks = open_masks(sources)
    choose_mask_values(all_masks)
    classes = MaskClasses(all_masks[0], request.evaluation_config.ignore)
    return [MaskedImages(*pair, classes).inspect(None) for pair in zip(sources, all_masks, strict=True)]


def _choose_defaults(request: FinetuningRequest, recipe: Recipe, context: DistributedContext) -> ConfigTree:
    """A mask holds many labels, so batches are small. A new decoder on published weights needs a high rate."""
    defaults: ConfigTree = {"batch_size": _BATCH_SIZES[context.device.type] * context.size}
    if recipe.gentle and "name" not in request.user_config.get("optimizer", {}):
        defaults["optimizer"] = {"name": "adamw", "lr": 5e-3, "lr_scaling": "none"}
    return defaults


def _choose_crop_ratio(regions: list[ImageRegion]) -> ConfigTree:
    """`predict` resizes a whole image to a square, so crops must be distorted as much."""
    ratio = float(np.median([region.window.width / region.window.height for region in regions]))
    return {} if ratio == 1 else {"views": {"global": {"ratio": [round(ratio * 0.8, 3), round(ratio * 1.25, 3)]}}}


def _score_held_out(
    images: MaskedImages, tested: list[int], encoder: Encoder, head: Head, context: DistributedContext
) -> tuple[Predictions, Calibration | None] | None:
    def score() -> tuple[Predictions, Calibration | None]:
        try:
            scored = score_masks(Segmenter(encoder, head, context.device), images, tested)
        except DecodeError as error:
            raise InputError(
                f"The model cannot take one of the test images in {images.source.location}: {error}."
            ) from error
        return scored.predictions, calibrate_masks([scored])

    return context.run_on_main(score)

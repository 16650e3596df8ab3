"""Joins cropping and augmentation into the stream of batches that the trainer reads."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing

import torch
from torch import Tensor

from sslkit.randomness import Keys
from sslkit.transfers import copy_to_device
from sslkit.views.augment import Augmentation
from sslkit.views.crop_loaders import CropBatch, DeviceCropLoader, WorkerCropLoader
from sslkit.views.crops import resize_images
from sslkit.views.custom import BatchedOperation
from sslkit.views.view import Samples, ViewBatch


class ImageBatchLoader:
    """`mean` and `std` also set the views' device and dtype.

    `ramp` holds the largest view size in each of the run's equal stages. It applies here, and not where the crops
    are cut, because workers run ahead of a schedule that may be replanned.
    """

    def __init__(
        self,
        crop_loader: WorkerCropLoader | DeviceCropLoader,
        mean: Tensor,
        std: Tensor,
        ramp: Sequence[int] = (),
        compiled_augment: Callable[..., Tensor] | None = None,
    ) -> None:
        self.crop_loader = crop_loader
        self.mean = mean
        self.std = std
        self.ramp = ramp or [max(group.size for group in crop_loader.groups)]
        self.operations = {
            group.name: list(map(BatchedOperation, group.view.operations)) for group in crop_loader.groups
        }
        self.compiled_augment = compiled_augment  # a compiled `augment_fixed_shape`, to replace the eager path

    def __call__(self, first_step: int, positions: range) -> Generator[Samples]:
        """The samples at `positions` of each global batch, without end."""
        with closing(self.crop_loader.iterate_batches(first_step, positions)) as crop_batches:
            for step, crop_batch in enumerate(crop_batches, first_step):
                yield ImageSamples(self, crop_batch, Keys.at(self.crop_loader.order.seed, step, positions))


class ImageSamples:
    """Holds crops and finishes them on request, so that only one micro-batch of float views exists at a time."""

    def __init__(self, loader: ImageBatchLoader, crop_batch: CropBatch, keys: Keys) -> None:
        self._loader = loader
        self._crops = crop_batch.crops
        self._keys = {group.name: group.derive_keys(keys) for group in loader.crop_loader.groups}
        self.indices = crop_batch.indices
        self.geometry = {}
        for group in loader.crop_loader.groups:
            group_keys = self._keys[group.name]
            columns = [
                crop_batch.boxes[group.name],
                group.view.sample_applied("flip", group_keys),
                group.view.sample_quarter_turns(group_keys),
            ]
            self.geometry[group.name] = torch.column_stack(columns).view(len(keys), -1, 6)

    def build_views(self, rows: slice, fraction: float = 1.0) -> dict[str, ViewBatch]:
        loader = self._loader
        start, stop, _ = rows.indices(len(self.indices))
        size = loader.ramp[min(int(fraction * len(loader.ramp)), len(loader.ramp) - 1)]
        views = {}
        for group in loader.crop_loader.groups:
            part = slice(start * group.view.count, stop * group.view.count)
            keys = self._keys[group.name][part]
            crops = copy_to_device(self._crops[group.name][part], loader.mean.device)
            if size < group.size:
                crops = resize_images(crops if crops.is_floating_point() else crops / 255, (size, size))
            for index, operation in enumerate(loader.operations[group.name]):
                # A copy, since the operation may work in place, and a micro-batch's views can be built twice.
                images = crops.to(loader.mean.dtype, memory_format=torch.contiguous_format, copy=True)
                images = images if crops.is_floating_point() else images.div_(255)
                crops = operation(images, keys.fork(f"operation {index}").to(crops.device))
            is_8_bit = loader.crop_loader.source.input_spec.levels is None
            augmentation = Augmentation(group.view, keys, crops.shape[2] / group.size, is_8_bit)
            if loader.compiled_augment:
                table, layout = augmentation.upload_parameters(crops.shape[1], crops.device)
                inputs = loader.compiled_augment(crops, table, layout, augmentation.options, loader.mean, loader.std)
            else:
                inputs = augmentation(crops, loader.mean, loader.std)
            views[group.name] = ViewBatch(inputs, group.view.count, keys.to(inputs.device))
        return views

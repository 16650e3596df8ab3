"""The second stage: a batch of crops to finished views, on the training device.

Parameters are drawn on the host. Eagerly, each operation then runs on just the rows that need it. For torch.compile, it
runs on all rows and a mask selects the results, which keeps shapes fixed.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sslkit.randomness import Keys
from sslkit.transfers import copy_to_device
from sslkit.views import operations
from sslkit.views.view import View

_CONTRAST = 1
_SATURATION = 2
_HUE = 3  # brightness is 0
_CACHED_VALUES = 2**20  # on a CPU, work on as many values at a time as stay in its cache

Parameters = dict[str, Tensor]  # a row per view, for the operations that the group uses
Apply = Callable[..., Tensor]  # (operation, images, mask, *parameters) to images


class AugmentationOptions(NamedTuple):
    is_8_bit: bool
    blur_radius: int


class Augmentation:
    """Every parameter for some views of one group."""

    def __init__(self, view: View, keys: Keys, zoom: float = 1.0, is_8_bit: bool = True) -> None:
        self.view = view
        self.keys = keys
        self.applies = {
            name: view.sample_applied(name, keys) for name in ("flip", "jitter", "grey", "blur", "solarize")
        }
        draws = keys.fork("strengths").uniform(9)
        spread = draws.new_tensor([view.brightness, view.contrast, view.saturation])
        lowest = (1 - spread).clamp_min(0)
        self.factors = torch.lerp(lowest, 1 + spread, draws[:, :3])  # brightness, contrast, saturation
        self.hue = (2 * draws[:, 3] - 1) * view.hue
        self.order = draws[:, 4:8].argsort(dim=1, stable=True)  # of the four jitter operations
        min_sigma, max_sigma = (zoom * sigma for sigma in view.blur_sigma)
        self.sigma = min_sigma + (max_sigma - min_sigma) * draws[:, 8]
        self.options = AugmentationOptions(is_8_bit, math.ceil(3 * max_sigma))

    def __call__(self, crops: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """(N, C, H, W) crops, uint8 or in [0, 1], to normalised views of `mean`'s dtype."""
        parameters = self._collect_parameters(crops.shape[1])
        views = torch.empty(crops.shape, device=crops.device, dtype=mean.dtype)
        stride = max(1, _CACHED_VALUES // crops[0].numel()) if crops.is_cpu else len(crops)
        for start in range(0, len(crops), stride):
            rows = slice(start, start + stride)
            images = views[rows].copy_(crops[rows])
            if crops.dtype == torch.uint8:
                images.mul_(1 / 255)
            part = {name: values[rows] for name, values in parameters.items()}
            _augment_group(images, part, self.options, mean, std, _apply_to_selected)
        return views

    def upload_parameters(self, channels: int, device: torch.device) -> tuple[Tensor, tuple[tuple[str, int], ...]]:
        """For `augment_fixed_shape`: one (N, columns) table on `device`, and each parameter's name and column count."""
        columns = {name: values.view(len(values), -1) for name, values in self._collect_parameters(channels).items()}
        layout = tuple((name, values.shape[1]) for name, values in columns.items())
        return copy_to_device(torch.cat([values.float() for values in columns.values()], dim=1), device), layout

    def _collect_parameters(self, channels: int) -> Parameters:
        view = self.view
        is_rgb = channels == 3
        parameters = {name: self.applies[name] for name in ("flip", "blur", "solarize") if any(getattr(view, name))}
        parameters["sigma"] = self.sigma
        if any(view.turn):
            parameters["turns"] = view.sample_quarter_turns(self.keys)
        if any(view.grey) and is_rgb:
            parameters["grey"] = self.applies["grey"]
        if any(view.jitter):
            kinds = self.order[self.order != _HUE].view(-1, 3)  # of the three blends, in each image's own order
            is_applied = self.applies["jitter"][:, None] & ((kinds != _SATURATION) | is_rgb)
            parameters["factors"] = self.factors.gather(1, kinds).where(is_applied, 1)
            parameters["is_contrast"] = kinds == _CONTRAST
            parameters["is_saturation"] = kinds == _SATURATION
        if any(view.jitter) and view.hue and is_rgb:
            parameters["hue"] = self.hue
            parameters["is_hue"] = (self.order == _HUE) & self.applies["jitter"][:, None]
        if view.gain:
            parameters["gains"] = 1 + view.gain * (2 * self.keys.fork("gain").uniform(channels) - 1)
        if view.noise:
            draws = self.keys.fork("noise").uniform(2)
            parameters["noise_std"] = view.noise * draws[:, 0].double()
            parameters["noise_offset"] = draws[:, 1]
        return parameters


def augment_fixed_shape(
    crops: Tensor,
    table: Tensor,
    layout: tuple[tuple[str, int], ...],
    options: AugmentationOptions,
    mean: Tensor,
    std: Tensor,
) -> Tensor:
    """The same as calling an `Augmentation`, with fixed shapes and channels last. It is slow unless compiled."""
    columns = table.split([count for _, count in layout], dim=1)
    parameters = {name: values.squeeze(1) for (name, _), values in zip(layout, columns, strict=True)}
    images = crops.to(mean.dtype, memory_format=torch.contiguous_format, copy=True)
    if crops.dtype == torch.uint8:
        images.mul_(1 / 255)
    images = _augment_group(images, parameters, options, mean, std, _apply_masked)
    return images.contiguous(memory_format=torch.channels_last)


def _augment_group(
    images: Tensor, parameters: Parameters, options: AugmentationOptions, mean: Tensor, std: Tensor, apply: Apply
) -> Tensor:
    """Overwrites `images`. Under `_apply_to_selected`, the result is `images` itself."""

    def get_on_device(name: str) -> Tensor:
        return parameters[name].to(images, non_blocking=True)

    if "flip" in parameters:
        images = apply(operations.flip, images, parameters["flip"])
    for quarters in range(1, 4) if "turns" in parameters else ():
        images = apply(
            partial(operations.rotate_quarter_turns, quarters=quarters), images, parameters["turns"] == quarters
        )
    if "factors" in parameters:
        blends = [get_on_device(name) for name in ("factors", "is_contrast", "is_saturation")]
        for position in range(4):  # each image has its hue shift in one of the four gaps around the three blends
            if "hue" in parameters:
                images = apply(operations.shift_hue, images, parameters["is_hue"][:, position], parameters["hue"])
            if position < 3:
                factor, is_contrast, is_saturation = (values[:, position] for values in blends)
                images = operations.blend(images, factor, is_contrast, is_saturation, options.is_8_bit)
    if "grey" in parameters:
        images = apply(operations.to_grey, images, parameters["grey"])
    if "blur" in parameters:
        blur = partial(operations.blur, radius=options.blur_radius)
        images = apply(blur, images, parameters["blur"], parameters["sigma"])
    if "solarize" in parameters:
        images = apply(operations.solarize, images, parameters["solarize"])
    scale = (1 / std)[:, None, None]
    if "gains" in parameters:
        scale = scale * get_on_device("gains").view(len(images), -1, 1, 1)
    torch.addcmul((-mean / std)[:, None, None], images, scale, out=images)
    if "noise_std" in parameters:
        images = operations.add_noise(images, get_on_device("noise_std"), get_on_device("noise_offset"))
    return images


def _apply_to_selected(operation: Callable[..., Tensor], images: Tensor, mask: Tensor, *parameters: Tensor) -> Tensor:
    """Run `operation` in place on the images that the host tensor `mask` selects."""
    rows = mask.nonzero()[:, 0]
    if len(rows):
        arguments = [values[rows].to(images, non_blocking=True) for values in parameters]
        rows = rows.to(images.device, non_blocking=True)
        images.index_copy_(0, rows, operation(images.index_select(0, rows), *arguments))
    return images


def _apply_masked(operation: Callable[..., Tensor], images: Tensor, mask: Tensor, *parameters: Tensor) -> Tensor:
    changed = operation(images.clone(), *(values.to(images.dtype) for values in parameters))
    return torch.where(mask.bool().view(-1, 1, 1, 1), changed, images).contiguous()

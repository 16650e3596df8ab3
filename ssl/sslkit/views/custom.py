"""Runs a user's own augmentations: batched operations with keys, and per-image transforms with seeded generators."""

import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sslkit.errors import InputError
from sslkit.randomness import Keys
from sslkit.user_code import AUGMENTATION_GROUP, resolve_code
from sslkit.views.crops import resize_images
from sslkit.views.view import CodeReference, View

_MAX_OVERSHOOT = 0.5  # beyond [0, 1], which noise may cause, while normalisation goes further


def _build_callable(code: CodeReference) -> Any:
    found = resolve_code(code.name, AUGMENTATION_GROUP, "the views setting")
    try:
        return found(**code.args) if inspect.isclass(found) else partial(found, **code.args) if code.args else found
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot build {code.name} with the args {code.args}: {error}") from error


class BatchedOperation:
    """Calls `function(images, keys)` on (N, C, H, W) floats, scaled to about [0, 1]."""

    def __init__(self, code: CodeReference) -> None:
        self._name = code.name
        self._function = _build_callable(code)

    def __call__(self, images: Tensor, keys: Keys) -> Tensor:
        try:
            result = self._function(images, keys)
        except TypeError as error:
            raise InputError(f"Cannot call the operation {self._name} with (images, keys): {error}") from error
        if not (isinstance(result, Tensor) and result.is_floating_point() and result.shape == images.shape):
            raise InputError(
                f"The operation {self._name} must return floats of its input's shape, {list(images.shape)}."
            )
        return result


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class ImageTransform:
    """A torchvision or albumentations transform. They draw from global generators, which each call seeds."""

    def __init__(self, code: CodeReference) -> None:
        self._name = code.name
        self._function: Any = _build_callable(code)
        self._is_albumentations = hasattr(self._function, "set_random_seed")

    def __call__(self, crop: Tensor, seed: int) -> Tensor:
        """A (1, C, size, size) crop, uint8 or scaled floats, to one of the same shape and dtype."""
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            result = self._apply(crop[0], seed)
        except (TypeError, ValueError, RuntimeError, KeyError) as error:
            raise InputError(f"The transform {self._name} failed: {error}") from error
        if isinstance(result, Image.Image | np.ndarray):
            result = torch.from_numpy(np.atleast_3d(np.array(result))).permute(2, 0, 1)
        if not (isinstance(result, Tensor) and result.ndim == 3 and len(result) == crop.shape[1]):
            raise InputError(f"The transform {self._name} must return one image with {crop.shape[1]} channels.")
        result = result.as_subclass(Tensor)[None]
        if result.shape != crop.shape:
            result = resize_images(result, (crop.shape[2], crop.shape[3]))
        if result.dtype == torch.uint8:
            return result if crop.dtype == torch.uint8 else result / 255
        if crop.dtype != torch.uint8:
            return result
        if (result - 0.5).abs().max() > 0.5 + _MAX_OVERSHOOT:
            raise InputError(
                f"The transform {self._name} gives values far outside [0, 1]. Leave out any normalisation: "
                "the encoder does that."
            )
        return (255 * result.clamp(0, 1)).round().byte()

    def _apply(self, image: Tensor, seed: int) -> Any:
        pixels = image.permute(1, 2, 0).numpy().copy()
        if self._is_albumentations:
            self._function.set_random_seed(seed)
            return self._function(image=pixels)["image"]
        if image.dtype == torch.uint8:
            return self._function(Image.fromarray(pixels if len(image) > 1 else pixels[..., 0]))
        return self._function(image.clone())


def check_custom_code(view: View, channels: int, size: int) -> None:
    """Import a view's own augmentations, and refuse an operation whose result does not follow from its keys."""
    if view.transform:
        ImageTransform(view.transform)
    for code in view.operations:
        operation = BatchedOperation(code)
        keys = Keys.at(0, 0, range(8))
        images = keys.uniform(channels * size**2).view(-1, channels, size, size)
        with preserve_global_generators():
            first = operation(images.clone(), keys)
            second = operation(images.clone(), keys)
        if not torch.allclose(first, second, equal_nan=True):
            raise InputError(
                f"The operation {code.name} gives different results for the same keys, so a run could not resume "
                "exactly. Draw from keys.uniform(count), or give it as the view's transform, which is seeded."
            )

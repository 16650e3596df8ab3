"""A frozen backbone together with its preprocessing."""

import os
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveInt
from timm.data import create_transform
from torch import Tensor, nn

from sslkit.data.images import standalone
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.decoding import decode_image, decode_object
from sslkit.data.images.input_spec import InputSpec
from sslkit.data.images.raster_files import open_raster_file
from sslkit.encoders.architectures import Architecture, create_model
from sslkit.errors import InputError
from sslkit.files import PathLike
from sslkit.settings import Settings

AnyImage = PathLike | Image.Image | np.ndarray | Tensor


class Preprocessing(InputSpec):
    """Scale the intensities, resize the shorter side to size / crop_pct, crop the centre and normalise."""

    size: PositiveInt
    crop_pct: float = Field(1.0, gt=0)
    # `transformers` is `center` as that library does it, whose crop can lie a pixel from timm's.
    crop_mode: Literal["center", "squash", "border", "transformers"] = "center"
    interpolation: str = "bicubic"

    @property
    def matches_timm(self) -> bool:
        """Whether timm's own transform implements this preprocessing."""
        return not (self.levels or self.tile or self.reading.bands or self.crop_mode == "transformers")

    def to_timm_config(self) -> dict[str, Any]:
        shared = self.model_dump(include={"mean", "std", "crop_pct", "crop_mode", "interpolation"})
        shared["crop_mode"] = self.crop_mode.replace("transformers", "center")
        return {"input_size": (self.channels, self.size, self.size), **shared}

    def split_into_inputs(self, pixels: np.ndarray) -> Tensor:
        """Decoded (H, W, C) pixels to (tiles, C, size, size), uint8 or scaled. Without a tile size, there is one."""
        pixels = self.convert(pixels)
        if not self.matches_timm or pixels.dtype != np.uint8:
            return standalone.split_into_inputs(pixels, self.model_dump())
        if pixels.shape[:2] == (self.size, self.size) and self.crop_pct == 1:
            return torch.from_numpy(pixels).permute(2, 0, 1)[None]
        # Use Pillow's rounding, as the exported transform does.
        return _build_timm_transform(self)(Image.fromarray(pixels))[None]

    def normalise(self, images: Tensor) -> Tensor:
        mean, std = torch.tensor([self.mean, self.std]).to(images.device, non_blocking=True)[..., None, None]
        return ((images / 255 if images.dtype == torch.uint8 else images) - mean) / std


@lru_cache(8)
def _build_timm_transform(preprocessing: Preprocessing) -> Any:
    return create_transform(**preprocessing.to_timm_config(), normalize=False)


class EncoderSpec(Settings):
    """All of an encoder but its weights."""

    architecture: Architecture
    preprocessing: Preprocessing


def freeze_module(
    create: Callable[[], nn.Module], name: str, weights: dict[str, Tensor] | None, seed: int = 0
) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = create()
    if weights is not None:
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"The weights do not fit {name}: {error}") from error
    return model.requires_grad_(False)


class Encoder(nn.Module):
    """`encoder(encoder.preprocess(image)[None])` gives an image's features."""

    modality = "images"

    def __init__(self, spec: EncoderSpec, model: nn.Module) -> None:
        super().__init__()
        self.spec = spec
        self.model = model
        self.selected_on = frozenset[int]()  # pixel hashes of the images whose labels selected these weights

    def copy_selection_from(self, other: "Encoder") -> Self:
        self.selected_on = other.selected_on
        return self

    @classmethod
    def create(cls, spec: EncoderSpec, weights: dict[str, Tensor] | None = None, seed: int = 0) -> Self:
        """Frozen and in evaluation mode. `weights` must account for every tensor."""
        create = partial(create_model, spec.architecture, spec.preprocessing.size, spec.preprocessing.channels)
        return cls(spec, freeze_module(create, spec.architecture.name, weights, seed)).eval()

    @classmethod
    def from_run_config(cls, config: dict[str, Any], weights: dict[str, Tensor]) -> Self:
        spec = EncoderSpec(architecture=config["backbone"], preprocessing=config["run"]["preprocessing"])
        return cls.create(spec, weights)

    def preprocess(self, image: AnyImage) -> Tensor:
        """One image to a normalised (C, size, size) tensor."""
        tiles = self.tiles(image)
        if len(tiles) > 1:
            raise InputError(
                f"This image has {len(tiles)} tiles. Its features are encoder(encoder.tiles(image)).mean(0)."
            )
        return tiles[0]

    def tiles(self, image: AnyImage) -> Tensor:
        """One image to the normalised (tiles, C, size, size) that cover it. Without a tile size, there is one."""
        preprocessing = self.spec.preprocessing
        try:
            if isinstance(image, str | os.PathLike):
                path = Path(image).expanduser()
                raster = open_raster_file(path, preprocessing.reading)
                pixels = (
                    raster.read_all() if raster else decode_image(path.read_bytes(), preprocessing.reading, path=path)
                )
            else:
                pixels = decode_object(image, preprocessing.reading)
            return preprocessing.normalise(preprocessing.split_into_inputs(pixels))
        except DecodeError as error:
            raise InputError(f"Cannot use this image: {error}.") from error

    def forward(self, inputs: Tensor) -> Tensor:
        """Preprocessed (N, C, size, size) images to (N, D) features."""
        return self.model(inputs)

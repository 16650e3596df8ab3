"""The `masks/` directory beside an `images/` directory: a class for each pixel."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from sslkit.data.formats.directories import DirectoryListing, FileSource
from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.images.decoding import decode_image
from sslkit.data.images.raster_files import open_raster_file
from sslkit.data.images.rasters import ArrayRaster, Raster, Window
from sslkit.data.names import normalise_path
from sslkit.data.sources import Data, Source
from sslkit.errors import InputError

MAX_CLASSES = 255
VOID = -1
_USUAL_VOID = 255
_BYTES_PER_CODE = 8
_COLOUR = 2**32  # added to packed RGB, to distinguish it from a grey level
_MASK_ENDING = re.compile(r"[_.-](mask|label|seg|gt)s?$", re.I)


def find_images_directory(data: Data) -> Path | None:
    directory = Path(data).expanduser() if isinstance(data, str | Path) else None
    return (
        directory / "images"
        if directory and (directory / "images").is_dir() and (directory / "masks").is_dir()
        else None
    )


def _get_stem(name: str) -> str:
    return re.sub(r"\.\w+$", "", normalise_path(name))


class Masks:
    """An image's mask has its relative name, with any suffix, and perhaps an ending such as `_mask`."""

    def __init__(self, images: Source) -> None:
        directory = Path(images.location).with_name("masks")
        listing = DirectoryListing(directory)
        by_stem = defaultdict[str, list[int]](list)
        self.files = FileSource(directory, listing.names, listing.sizes, DecodeOptions())
        self.location = str(directory)
        self.files.location = self.location
        self.uses_indices = True
        self._latest: tuple[tuple[int, bool], Raster] | None = None
        stems = [_get_stem(name) for name in images.paths or ()]
        expected = set(stems)
        for index, stem in enumerate(map(_get_stem, listing.names)):
            by_stem[stem if stem in expected else _MASK_ENDING.sub("", stem)].append(index)
        repeated = next((duplicates for duplicates in by_stem.values() if len(duplicates) > 1), None)
        if repeated:
            raise InputError(f"{' and '.join(map(self.files.get_name, repeated[:2]))} are masks of the same image.")
        self.images = np.array([index for index, stem in enumerate(stems) if stem in by_stem])
        self._masks = [by_stem[stems[index]][0] for index in self.images]
        if not self._masks:
            raise InputError(f"No mask in {directory} has the name of an image, such as {images.get_name(0)}.")

    def __len__(self) -> int:
        return len(self._masks)

    def get_name(self, index: int) -> str:
        return self.files.get_name(self._masks[index])

    def open(self, index: int) -> Raster:
        """The last mask stays open, since its windows are read one after another."""
        latest = self._latest
        if latest and latest[0] == (index, self.uses_indices):
            return latest[1]
        with self._translate_errors(index):
            raster = open_raster_file(self.files.get_path(self._masks[index]), DecodeOptions(), self.uses_indices)
            if not raster:
                data = self.files.read_encoded(self._masks[index])
                if data.startswith(b"\xff\xd8"):
                    raise DecodeError("JPEG blurs the classes together. Save masks as PNG")
                raster = ArrayRaster(decode_image(data, DecodeOptions(), raw=self.uses_indices))
        self._latest = (index, self.uses_indices), raster
        return raster

    @contextmanager
    def _translate_errors(self, index: int) -> Iterator[None]:
        try:
            yield
        except DecodeError as error:
            raise InputError(f"Cannot use the mask {self.get_name(index)}: {error}.") from error

    def iterate_windows(self, index: int) -> Iterator[Window]:
        raster = self.open(index)
        return raster.iterate_windows(raster.choose_window_shape(_BYTES_PER_CODE))

    def read_codes(self, index: int, window: Window) -> np.ndarray:
        """(H, W) levels, palette indices or packed colours, and `VOID` for nodata and negative values."""
        raster = self.open(index)
        with self._translate_errors(index):
            pixels = raster.read(raster.clip(window))
            values = np.ma.filled(pixels.astype(np.float64), VOID)
            values[np.isnan(values) | (values < 0)] = VOID
            if (values == values[..., :1]).all():
                values = values[..., :1]
            if values.shape[2] not in (1, 3) or not np.isfinite(values).all() or (values % 1).any():
                raise DecodeError("it needs one whole number or one colour per pixel")
        whole = values.astype(np.int64)
        if whole.shape[2] == 1:
            return whole[..., 0]
        is_grey = (whole == whole[..., :1]).all(2)  # these keep their level, as in a mask that is grey all over
        return np.where(is_grey, whole[..., 0], _COLOUR + whole @ [65536, 256, 1])

    def get_used_palette(self, index: int) -> dict[int, tuple[int, ...]] | None:
        """The colour of each index that the mask uses. It is empty for a mask of levels, and None for an RGB one."""
        if self.open(index).is_windowed:
            return {}
        try:
            image = Image.open(
                BytesIO(self.files.read_encoded(self._masks[index])), formats=("PNG", "GIF", "BMP", "TIFF")
            )
            if image.mode != "P":
                return None if image.mode in ("RGB", "RGBA") else {}
            palette = np.reshape(image.getpalette() or [], (-1, 3))
            return {used: tuple(palette[used]) for used in np.unique(np.asarray(image)).tolist() if used < len(palette)}
        except (DecodeError, OSError, ValueError):  # `read_codes` reports it, or reads it without Pillow
            return {}


def choose_mask_values(splits: Sequence[Masks]) -> None:
    """Read palette masks as colours if their indices do not mean the same in every file, and else as indices."""
    colours: dict[int, tuple[int, ...]] = {}
    for masks in splits:
        for index in range(len(masks)):
            palette = masks.get_used_palette(index)
            if palette is None or any(colours.setdefault(key, colour) != colour for key, colour in palette.items()):
                for split in splits:
                    split.uses_indices = False
                return


def format_mask_code(code: int) -> str:
    return f"#{code - _COLOUR:06x}" if code >= _COLOUR else str(code)


class MaskClasses:
    """The classes: the values that the training masks hold, except the ignored ones."""

    def __init__(self, masks: Masks, ignore: tuple[str, ...] | None) -> None:
        found: set[int] = set()
        for index in range(len(masks)):
            for window in masks.iterate_windows(index):
                found |= set(np.unique(masks.read_codes(index, window)).tolist()) - {VOID}
            if len(found) > MAX_CLASSES:
                raise InputError(
                    f"The masks up to {masks.get_name(index)} hold more than the limit of {MAX_CLASSES} values. "
                    f"They need one per class, not one per object, and no smoothed edges."
                )
        # 255 is a class in a binary mask, among colours, and among levels that are spread evenly up to it.
        levels = sorted(found | {0})
        is_spread = len(levels) > 2 and np.ptp(np.diff(levels)) <= 2 and levels[-1] == _USUAL_VOID and len(levels) < 100
        is_void = len(found - {_USUAL_VOID}) > 1 and max(found) < _COLOUR and not is_spread
        self.ignored = {name.lower() for name in ignore or ()}
        if is_void and ignore != ("none",):
            self.ignored.add(str(_USUAL_VOID))
        self.codes = [code for code in sorted(found) if format_mask_code(code) not in self.ignored]
        self.names = list(map(format_mask_code, self.codes))
        self.location = masks.location
        if len(self.codes) < 2:
            raise InputError(f"A probe needs at least 2 classes, and the masks in {masks.location} hold fewer.")

    def read(self, masks: Masks, index: int, window: Window) -> np.ndarray:
        """(H, W) class numbers, and `VOID`."""
        codes = masks.read_codes(index, window)
        numbers = np.searchsorted(self.codes, codes).clip(max=len(self.codes) - 1)
        known = np.array(self.codes)[numbers] == codes
        unknown = set(map(format_mask_code, np.unique(codes[~known & (codes != VOID)]).tolist())) - self.ignored
        if unknown:
            raise InputError(
                f"{masks.get_name(index)} holds the value {min(unknown)}, which no mask in {self.location} has. "
                f"To leave those pixels out, add --ignore {min(unknown)}."
            )
        return np.where(known, numbers, VOID).astype(np.int16)

"""An image whose channels are files of their own, resampled to the finest one's grid."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sslkit.data.images.decode_options import DecodeError, DecodeOptions, select_bands
from sslkit.data.images.georeference import read_georeference
from sslkit.data.images.rasters import Raster, Window
from sslkit.data.images.stacks import join_planes, project_planes, to_multichannel


class NamedRaster(NamedTuple):
    name: str
    raster: Raster


class _ResampledRaster(Raster):
    """Nearest neighbours, which keep the file's values, its type and its nodata."""

    def __init__(self, raster: Raster, rows: np.ndarray, columns: np.ndarray) -> None:
        self.raster = raster
        self.rows = rows
        self.columns = columns

    def read(self, window: Window) -> np.ndarray:
        rows = self.rows[window.slices[0]]
        columns = self.columns[window.slices[1]]
        top = int(rows.min())
        left = int(columns.min())
        pixels = self.raster.read(Window(top, left, int(rows.max()) - top + 1, int(columns.max()) - left + 1))
        return pixels.take(rows - top, 0).take(columns - left, 1)


def _resample_raster(coarse: NamedRaster, fine: NamedRaster) -> Raster:
    """By the files' map coordinates. Without those, one size must be a whole multiple of the other."""
    shape = coarse.raster.shape
    fine_shape = fine.raster.shape
    if shape == fine_shape:
        return coarse.raster
    georeference, fine_georeference = (read_georeference(part.raster.path) for part in (coarse, fine))
    scales = np.divide(shape, fine_shape)
    offsets = np.zeros(2)
    is_aligned = scales[0] == scales[1] and not fine_shape[0] % shape[0]
    if georeference and fine_georeference:
        across, shear, left, other_shear, down, top = (~georeference.transform @ fine_georeference.transform)[:6]
        scales = np.array([down, across])
        offsets = np.array([top, left])
        margins = [
            *offsets,
            *(offsets + scales * fine_shape - shape),
            shear * fine_shape[0],
            other_shear * fine_shape[1],
        ]
        is_aligned = georeference.crs == fine_georeference.crs and np.abs(margins).max() <= 1
    if not is_aligned:
        raise DecodeError(
            f"{coarse.name} has shape {shape}, and does not cover the same area as {fine.name}, of shape {fine_shape}"
        )
    rows, columns = (
        ((np.arange(fine_size) + 0.5) * scale + offset).astype(np.int64).clip(0, size - 1)
        for fine_size, size, scale, offset in zip(fine_shape, shape, scales, offsets, strict=True)
    )
    return _ResampledRaster(coarse.raster, rows, columns)


class JoinedRaster(Raster):
    def __init__(self, channels: list[list[NamedRaster]], names: Sequence[str], decode_options: DecodeOptions) -> None:
        """Each entry of `channels` holds that channel's planes."""
        files = [plane for planes in channels for plane in planes]
        finest = max(files, key=lambda plane: plane.raster.shape)
        self.shape = finest.raster.shape
        self.path = finest.raster.path
        self.planes = sum(plane.raster.planes for plane in files)
        self.is_windowed = any(plane.raster.is_windowed for plane in files)
        self.is_striped = finest.raster.is_striped
        self._channels = [
            [NamedRaster(plane.name, _resample_raster(plane, finest)) for plane in planes] for planes in channels
        ]
        self._names = names
        self._decode_options = decode_options

    def read(self, window: Window) -> np.ndarray:
        layers: list[np.ndarray] = []
        for channel in self._channels:
            planes: list[np.ndarray] = []
            for name, raster in channel:
                planes.append(raster.read(window))
                expected = (layers or planes)[0].shape[2]
                if planes[-1].shape[2] != expected:
                    raise DecodeError(
                        f"{name} has {planes[-1].shape[2]} channels, and the image's first file {expected}"
                    )
            if len(planes) > 1:
                planes = [project_planes(join_planes([plane[None] for plane in planes], 0), self._decode_options)]
            layers += planes
        pixels = select_bands(join_planes(layers, 2), self._decode_options, self._names)
        return pixels if len(layers) == 1 else to_multichannel(pixels)

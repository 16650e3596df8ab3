"""Which values of a TIFF hold data, by GDAL's conventions: a nodata tag, an internal mask, or LERC's own mask."""

from typing import Any

import numpy as np

_GDAL_NODATA = 42113
_LERC = 34887


class NodataRule:
    def __init__(self, series: Any) -> None:
        page = series.keyframe
        self.nodata = _get_nodata(page, series.dtype)
        # In an 8-bit colour image, one zero component is still a colour.
        is_colour = "S" in series.axes and series.dtype == np.uint8 and page.photometric.name in ("RGB", "YCBCR")
        self.colour_axis = series.axes.index("S") if is_colour else None

    def apply(self, values: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
        """`values` as a masked array, if any is nodata or is marked by one of `masks`."""
        if self.nodata is not None:
            is_nodata = values == self.nodata
            masks = [*masks, is_nodata if self.colour_axis is None else is_nodata.all(self.colour_axis, keepdims=True)]
        invalid = np.zeros(values.shape if masks else (), bool)
        for mask in masks:
            invalid |= mask
        return np.ma.MaskedArray(values, invalid) if invalid.any() else values


def mask_invalid_values(file: Any, series: Any, values: np.ndarray) -> np.ndarray:
    """`values`, which has `series.shape`, as a masked array if any of them is invalid."""
    page = series.keyframe
    masks = []
    plane_shape = [size if axis in "YX" else 1 for size, axis in zip(series.shape, series.axes, strict=True)]
    for other in file.series:
        if other.keyframe.is_mask and other.keyframe.shape == (page.imagelength, page.imagewidth):
            masks.append(other.keyframe.asarray().reshape(plane_shape) == 0)
    if page.compression == _LERC:
        masks.append(np.stack([_read_lerc_mask(file, page) for page in series.pages]).reshape(series.shape))
    return NodataRule(series).apply(values, masks)


def _get_nodata(page: Any, dtype: np.dtype[Any]) -> Any:
    """From the tag's text. tifffile's `page.nodata` is 0 both without a tag and where the text does not cast."""
    text = page.tags.valueof(_GDAL_NODATA)
    if text is None:
        return None
    value = float(text.strip().replace(",", "."))
    if dtype.kind != "f":
        return int(value) if value.is_integer() else None
    with np.errstate(over="ignore"):
        return dtype.type(value)


def _read_lerc_mask(file: Any, page: Any) -> np.ndarray:
    """LERC stores NaN as a mask beside the values, and tifffile decodes those as 0."""
    import imagecodecs

    invalid = np.zeros(page.keyframe.shaped, bool)  # (separate samples, depth, rows, columns, contiguous samples)
    for data, index in file.filehandle.read_segments(page.dataoffsets, page.databytecounts):
        _, (sample, _, top, left, _), _ = page.keyframe.decode(None, index)
        valid = None if data is None else imagecodecs.lerc_decode(data, masks=True)[1]
        if valid is not None:
            window = invalid[sample, 0, top : top + valid.shape[-2], left : left + valid.shape[-1]]
            window[...] = ~valid.reshape(valid.shape[-2:])[: window.shape[0], : window.shape[1], None]
    return invalid

"""Writes a predicted mask for each image of a source."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from sslkit.console import logger, show_progress
from sslkit.data.images.converted_rasters import ConvertedRaster
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.georeference import read_georeference
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.encoder import Encoder
from sslkit.errors import InputError
from sslkit.export.feature_files import Columns
from sslkit.files import check_no_other_files
from sslkit.prediction import mask_files
from sslkit.prediction.head import Head
from sslkit.prediction.mask_files import Legend
from sslkit.prediction.segmenter import Segmenter

_MAX_LISTED_CLASSES = 30


def write_masks(
    encoder: Encoder, head: Head, source: Source, output: Path, confidence: bool, context: DistributedContext
) -> Columns:
    """`output` is a directory, or a file for the only image. Each process writes a part."""
    if head.task != "segmentation" and not encoder.spec.preprocessing.tile:
        raise InputError(
            "A classifier's map needs a tile size. Add --set data.tile=PIXELS, the size of its training images."
        )
    stems = context.run_and_broadcast(lambda: _prepare_output(source, output))
    segmenter = Segmenter(encoder, head, context.device)
    legend = Legend.for_classes(head)

    def write_shard() -> list[tuple[str, str]]:
        written = []
        skipped = SkippedSamples(source, len(source))
        shard = context.get_shard_range(len(source))
        with show_progress("segmenting") as show:
            for done, index in enumerate(shard):
                try:
                    image = ConvertedRaster(source.open_raster(index), segmenter.preprocessing)
                    path = (
                        output
                        if output.suffix
                        else output / (stems[index] + mask_files.choose_mask_suffix(image.raster))
                    )
                    for fraction in _write_mask(segmenter, image, path, legend, confidence):
                        show((done + fraction) / len(shard), source.get_name(index))
                    written.append((source.get_name(index), str(path)))
                except DecodeError as error:
                    skipped.add({index: str(error)})
        return written

    written = [pair for part in context.run_and_all_gather(write_shard) for pair in part]
    meanings = [f"{value} is {name}" for value, name in legend.names.items() if str(value) != name]
    values = f" {', '.join(meanings)}." if 0 < len(meanings) <= _MAX_LISTED_CLASSES else ""
    logger.info(
        f"Wrote {len(written):,} mask{'s' * (len(written) != 1)} to {output}.{values} {legend.nodata} is nodata."
    )
    return {source.name_column: [name for name, _ in written], "mask": [path for _, path in written]}


def _prepare_output(source: Source, output: Path) -> list[str]:
    """Check `output`, and return the masks' relative names, without suffixes."""
    if output.suffix:
        if len(source) > 1:
            raise InputError(f"{source.location} holds {len(source):,} images, so --out must be a directory.")
        if output.exists() and not mask_files.is_predicted_mask(output):
            raise InputError(f"{output} exists, and is not a predicted mask. Choose another --out.")
        return [""]
    check_no_other_files(output)  # it could hold labelled masks of the same names
    if source.is_stored and output.resolve().is_relative_to(Path(source.location).resolve()):
        raise InputError(f"The masks in {output} would become images of {source.location}. Write them somewhere else.")
    if source.paths is not None:
        names = list(source.paths)
    else:
        names = [os.path.normpath(f"/{source.get_name(index)}") for index in range(len(source))]
        parent = os.path.commonpath([Path(name).parent for name in names])
        names = [os.path.relpath(name, parent) for name in names]
    # A name from an archive must not leave the directory.
    names = [os.path.normpath(f"/{name}").lstrip("/") for name in names]
    stems = [re.sub(r"\.\w+$", "", name).replace(".zarr/", "/") for name in names]
    counts = Counter(map(str.casefold, stems))
    return [stem if counts[stem.casefold()] == 1 else f"{stem}-{index}" for index, stem in enumerate(stems)]


def _write_mask(
    segmenter: Segmenter, image: ConvertedRaster, path: Path, legend: Legend, confidence: bool
) -> Iterator[float]:
    """Yield the fraction that is done."""
    raster = image.raster
    if path.suffix.lower() == ".png" and (read_georeference(raster.path) or not raster.fits_in_memory):
        raise InputError(f"The image is georeferenced or very large, so its mask {path} must end in .tif.")
    values = np.array(list(legend.names), legend.dtype)
    pixel_count = 0
    with ExitStack() as stack:
        write_classes = stack.enter_context(mask_files.create_mask_file(path, raster, legend))
        read_transparency = stack.enter_context(mask_files.open_transparency(raster, segmenter.preprocessing.channels))
        if confidence:
            confidence_path = path.with_suffix(f".confidence{path.suffix}")
            write_confidence = stack.enter_context(
                mask_files.create_mask_file(confidence_path, raster, mask_files.PERCENT_LEGEND)
            )
        for result in segmenter.iterate_windows(image):
            classes, probabilities = (tensor.cpu().numpy() for tensor in result.classify())
            is_nodata = result.is_nodata | read_transparency(result.window)
            write_classes(result.window, np.where(is_nodata, legend.dtype(legend.nodata), values[classes]))
            if confidence:
                percents = (100 * probabilities).round().astype(np.uint8)
                write_confidence(result.window, np.where(is_nodata, mask_files.PERCENT_LEGEND.nodata, percents))
            pixel_count += classes.size
            yield pixel_count / math.prod(raster.shape)

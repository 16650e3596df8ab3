"""Writes a pack: workers decode, one process appends, and an interrupted pack resumes from its index."""

import json
import math
import shutil
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F

from sslkit.console import logger, show_progress
from sslkit.data.formats.blocks import ENCODED, MASKED, RECORD_DTYPE, UNREADABLE, BlockSource
from sslkit.data.formats.pack_writer import PackWriter
from sslkit.data.formats.packs import FORMAT_VERSION, NAME_COLUMN, PackDirectory
from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.images.rasters import Raster, Window, is_large_image
from sslkit.data.images.standalone import fill_invalid
from sslkit.data.labels.columns import find_label_column
from sslkit.data.names import Names
from sslkit.data.sampler import sample_indices
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source, compute_fingerprint
from sslkit.data.storage import BlockReader
from sslkit.data.workers import map_in_workers
from sslkit.errors import InputError
from sslkit.files import atomic_write, check_no_other_files, write_text
from sslkit.settings import Settings

if TYPE_CHECKING:
    import pyarrow as pa

_JOB_BYTES = 2**22
_SIZE_SAMPLE_COUNT = 32  # images, for an estimate of the pack's size
Block = tuple[bytes, tuple[int, ...], bytes]  # the type, the shape and the content
_WINDOWED = b""  # in place of a type: the writer reads this image itself, in bands of rows


class PackOptions(Settings):
    side: int | None  # the largest shorter side
    keep_encoded: bool
    reading: DecodeOptions


def write_pack(source: Source, directory: PackDirectory, options: PackOptions, workers: int) -> SkippedSamples:
    written = _resume_pack(source, directory, options, workers)
    sampled = [_encode_block(source, options, index) for index in sample_indices(len(source), _SIZE_SAMPLE_COUNT)]
    byte_counts = [math.prod(shape) if kind == _WINDOWED else len(content) for kind, shape, content in sampled]
    mean_bytes = max(1, sum(byte_counts) // len(byte_counts))
    required_bytes = mean_bytes * (len(source) - len(written))
    free_bytes = shutil.disk_usage(directory.path).free
    if required_bytes > free_bytes:
        sizes = f"{required_bytes / 1e9:,.1f} GB more, and {directory.path} has {free_bytes / 1e9:,.1f} GB free"
        raise InputError(f"The pack needs about {sizes}. --side or --keep-encoded makes it smaller.")
    _write_metadata(source, directory, options)
    logger.info(
        f"Packing {len(source) - len(written):,} images, about {required_bytes / 1e6:,.0f} MB, into {directory.path}"
    )
    remaining = range(len(written), len(source))
    job_size = min(256, max(1, _JOB_BYTES // mean_bytes))
    jobs = [remaining[start : start + job_size] for start in range(0, len(remaining), job_size)]
    skipped = SkippedSamples(source, len(source))
    skipped.reasons |= dict.fromkeys(np.flatnonzero(written["type"] == UNREADABLE).tolist(), "it could not be read")
    results = map_in_workers(partial(_encode_blocks, source, options), jobs, min(workers, len(jobs) // 2))
    with closing(results), closing(PackWriter(directory, written)) as writer, show_progress("packing") as show:
        for job, blocks in zip(jobs, results, strict=True):
            skipped.add({i: block[2].decode() for i, block in zip(job, blocks, strict=True) if block[0] == UNREADABLE})
            for index, block in zip(job, blocks, strict=True):
                if block[0] == _WINDOWED:
                    writer.append_raster(source.open_raster(index), source.get_name(index))
                else:
                    writer.append(block)
            show(job.stop / len(source), f"{job.stop:,} images")
    return skipped


def _resume_pack(source: Source, directory: PackDirectory, options: PackOptions, workers: int) -> np.ndarray:
    """The records that are already written. Refuses a pack that differs from `source` in pixels or labels."""
    from pyarrow import parquet

    if not directory.manifest.exists():
        check_no_other_files(directory.path)
        return np.zeros(0, RECORD_DTYPE)
    manifest = directory.read_manifest()
    records = directory.read_records()
    packed_options = PackOptions(**manifest["options"])
    if manifest.get("original") != source.fingerprint or _get_effects(packed_options) != _get_effects(options):
        raise InputError(f"{directory.path} holds a pack of other data, or with other options. Choose another --out.")
    if directory.table.exists():
        with directory.table.open("rb") as file:
            packed_columns = parquet.read_table(file).drop_columns([NAME_COLUMN])
        # As text, because NaN differs from itself.
        if repr(packed_columns.to_pydict()) != repr(_build_table(source).drop_columns([NAME_COLUMN]).to_pydict()):
            raise InputError(
                f"{directory.path} holds other labels or columns than {source.location}. Choose another --out."
            )
    is_untouched = manifest.get("stamp") and manifest["stamp"] == source.compute_stamp() and packed_options == options
    if len(records) and not is_untouched:
        _compare_blocks(source, directory, options, records, workers)
    return records


def _get_effects(options: PackOptions) -> dict[str, object]:
    """The options that affect stored pixels and that the fingerprint does not cover. Version 1 has no `bands`."""
    return options.model_dump(exclude={"reading": {"channels", "bands", "alpha_is_data"}}) | {
        "bands": options.reading.bands or ()
    }


def _compare_blocks(
    source: Source, directory: PackDirectory, options: PackOptions, records: np.ndarray, workers: int
) -> None:
    """Compare content when file timestamps have changed: the files may be copies, or other data of the same sizes."""
    reader = BlockReader([directory.get_part_path(number) for number in range(int(records["part"].max()) + 1)])

    packed = BlockSource(reader.paths, records, Names(), DecodeOptions())

    def find_changed(indices: range) -> int | None:
        for index in indices:
            kind, _, content = _encode_block(source, options, index)
            part, offset, length, _, packed_kind = records[index].item()
            if kind == _WINDOWED:
                if not _has_same_pixels(source.open_raster(index), packed.open_raster(index)):
                    return index
            elif kind != packed_kind or (kind != UNREADABLE and content != reader.read(part, offset, length).tobytes()):
                return index
        return None

    logger.info(f"Comparing {source.location} with the {len(records):,} images in {directory.path}")
    jobs = [range(len(records))[start : start + 256] for start in range(0, len(records), 256)]
    with closing(map_in_workers(find_changed, jobs, min(workers, len(jobs) // 2))) as results:
        index = next((index for index in results if index is not None), None)
        if index is not None:
            raise InputError(
                f"{directory.path} holds other pixels than {source.get_name(index)}. Choose another --out."
            )


def _has_same_pixels(first: Raster, second: Raster) -> bool:
    return first.shape == second.shape and all(
        np.array_equal(fill_invalid(first.read(window)), fill_invalid(second.read(window)), equal_nan=True)
        for window in first.iterate_windows()
    )


def _build_table(source: Source) -> "pa.Table":
    import pyarrow as pa

    columns = {name: source.table[name] for name in source.columns if source.table is not None}
    if not find_label_column(source.columns):
        with suppress(InputError):  # most data for pretraining has no labels
            columns["label"] = source.read_labels()
    return pa.table(columns | {NAME_COLUMN: [source.get_name(index) for index in range(len(source))]})


def _write_metadata(source: Source, directory: PackDirectory, options: PackOptions) -> None:
    """The manifest comes first, since it marks the directory as this pack's."""
    from pyarrow import parquet

    if not directory.manifest.exists():
        manifest = {
            "format_version": FORMAT_VERSION,
            "samples": len(source),
            "channels": source.channels,
            "options": options.model_dump(mode="json"),
            "original": source.fingerprint,
            # At full size it is the same data, so a run may resume from the pack.
            "fingerprint": compute_fingerprint([source.fingerprint], [options.side])
            if options.side
            else source.fingerprint,
            "content": source.compute_content_digest(),
            "stamp": source.compute_stamp(),
        }
        write_text(directory.manifest, json.dumps(manifest, indent=2) + "\n")
    if not directory.table.exists():
        with atomic_write(directory.table) as partial_table, partial_table.open("wb") as file:
            parquet.write_table(_build_table(source), file)


def _encode_blocks(source: Source, options: PackOptions, indices: range) -> list[Block]:
    return [_encode_block(source, options, index) for index in indices]


def _encode_block(source: Source, options: PackOptions, index: int) -> Block:
    try:
        if options.keep_encoded:
            return ENCODED, (0, 0, 0), source.read_encoded(index)
        raster = None if options.side else source.open_windowed(index)
        if raster and is_large_image(*raster.shape, raster.planes):
            return _WINDOWED, (*raster.shape, raster.read(Window(0, 0, 1, 1)).nbytes), b""
        pixels = raster.read_all() if raster else source.read(index, options.side)
    except DecodeError as error:
        return UNREADABLE, (0, 0, 0), str(error).encode(errors="replace")
    if options.side and min(pixels.shape[:2]) > options.side:
        pixels = _downscale_image(pixels, options.side)
    kind = pixels.dtype.str[1:].encode()
    content = np.asarray(pixels, pixels.dtype.newbyteorder("<")).tobytes()
    if np.ma.is_masked(pixels):
        return kind + MASKED, pixels.shape, content + np.ma.getmaskarray(pixels).tobytes()
    return kind, pixels.shape, content


def _downscale_image(pixels: np.ndarray, side_length: int) -> np.ndarray:
    if isinstance(pixels, np.ma.MaskedArray):  # a pixel that an invalid one contributes to is invalid too
        values = _downscale_image(pixels.astype(np.float32).filled(np.nan), side_length)
        return np.ma.MaskedArray(np.nan_to_num(values).round().astype(pixels.dtype), np.isnan(values))
    size = [round(length * side_length / min(pixels.shape[:2])) for length in pixels.shape[:2]]
    image = torch.from_numpy(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)).permute(2, 0, 1)
    shrunk = F.interpolate(image[None], size, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()
    return shrunk if shrunk.dtype == pixels.dtype else shrunk.round().astype(pixels.dtype)

"""Opens whatever `--data`, `--train`, `--test` or `--val` names."""

import os
import re
from array import array
from contextlib import suppress
from glob import glob
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from sslkit.console import logger
from sslkit.data.formats.channel_files import ChannelSource
from sslkit.data.formats.directories import DirectoryListing, FileSource, get_file_size
from sslkit.data.formats.ome_sets import drop_ome_companions
from sslkit.data.formats.packs import MANIFEST, PackDirectory
from sslkit.data.graphs import Standardisation
from sslkit.data.images.chunked_rasters import HDF5_SUFFIXES, list_zarr_images
from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.images.decoding import IMAGE_SUFFIXES, WINDOWED_SUFFIXES, has_image_suffix
from sslkit.data.images.raster_files import is_zarr_name
from sslkit.data.images.rasters import Window
from sslkit.data.names import Names
from sslkit.data.sampler import sample_indices
from sslkit.data.sources import Data, DatasetSource, Source, compute_fingerprint
from sslkit.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

    from sslkit.data.molecules.source import MoleculeSource

_TARS = (".tar", ".tar.gz", ".tgz")
_PARQUET = (".parquet",)
_DELIMITED = (".csv", ".tsv", ".txt")
_ARRAYS = (".npy", ".npz")
_MOLECULES = (".smi", ".smiles", ".sdf")
_INSPECTED_ITEMS = 10
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:idation|id|ing)?(?![a-z])")
_PLATE_FIELD = re.compile(r"(.+?)(?:\.ome)?\.zarr/([^/]+)/([^/]+)/([^/]+)")
_INSPECTED_TIFFS = 4
_MAX_SHARDS = 100_000
_MAX_ILLUSTRATIONS = 10  # this many images beside shards may be documentation
_CONTAINER_TYPES = (
    "Data is an image or a directory of them, a table of paths (.csv, .tsv, .parquet), a .npy, .npz or .h5 array, "
    "or tar shards; "
    "or molecules (.smi, .sdf, .csv)."
)


def contains_molecules(data: Data) -> bool:
    if isinstance(data, Source):
        return data.noun == "molecules"
    if not isinstance(data, str | os.PathLike):
        is_list = isinstance(data, list | tuple) or hasattr(data, "tolist")
        return is_list and any(isinstance(item, str) for item in islice(data, _INSPECTED_ITEMS))  # type: ignore[arg-type]
    path = Path(data).expanduser()
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(_DELIMITED) and not path.exists():
        raise InputError(f"{path} does not exist.")
    if name.endswith(_DELIMITED) and path.is_file():
        from sslkit.data.formats.delimited import has_smiles_column

        return has_smiles_column(path)
    return name.endswith(_MOLECULES) and not path.is_dir()


def open_molecules(data: Data, standardisation: Standardisation = "none") -> "MoleculeSource":
    from sslkit.data.molecules.source import MoleculeSource, open_molecule_file, open_molecule_list

    if isinstance(data, MoleculeSource):
        return data
    if not isinstance(data, str | os.PathLike):
        if not contains_molecules(data):
            raise InputError(f"Molecules are needed here, and this {type(data).__name__} holds no SMILES strings.")
        return open_molecule_list(data, standardisation)  # type: ignore[arg-type]
    path = Path(data).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir() or not path.name.lower().removesuffix(".gz").endswith(_MOLECULES + _DELIMITED):
        raise InputError(f"Molecules are needed here, and {path} is not a .smi, .sdf, .csv or .tsv file.")
    return open_molecule_file(path, standardisation)


def open_source(data: Data, decode_options: DecodeOptions | None = None) -> Source:
    """Open a collection of images."""
    if contains_molecules(data):
        name = data if isinstance(data, str | os.PathLike) else "The data"
        raise InputError(f"{name} holds molecules, and images are needed here.")
    if isinstance(data, Source):
        return data
    decode_options = decode_options or DecodeOptions()
    if isinstance(data, str | os.PathLike):
        source = _open_path(Path(data).expanduser(), decode_options)
    else:
        source = DatasetSource(data, decode_options)
    if not len(source):
        raise InputError(f"No images in {source.location}: it is empty.")
    source = _join_by_pattern(source, decode_options)
    # `channels` that named neither files nor columns select bands.
    selects_bands = not (decode_options.is_resolved or source.channels)
    bands = decode_options.channels if selects_bands else decode_options.bands or ()
    channels = () if selects_bands else source.channels or decode_options.channels
    source.set_decode_options(decode_options.model_copy(update={"channels": channels, "bands": bands}))
    if not (decode_options.is_resolved or bands or channels) and _has_extra_band(source):
        source.set_decode_options(source.decode_options.model_copy(update={"alpha_is_data": True}))
    return source


def _has_extra_band(source: Source) -> bool:
    """Whether TIFFs hold data in a channel that may be labelled alpha. It must then stay in blank tiles too."""
    for index in [] if source.is_decoded else sample_indices(len(source), _INSPECTED_TIFFS):
        with suppress(DecodeError):
            is_tiff = source.get_name(index).lower().endswith((".tif", ".tiff"))
            if is_tiff and source.open_raster(index).read(Window(0, 0, 1, 1)).shape[2] in (2, 4):
                return True
    return False


def _join_by_pattern(source: Source, decode_options: DecodeOptions) -> Source:
    """A pattern that was saved with an encoder need not apply, since other data may come already joined."""
    if not decode_options.channel_pattern or source.channels:
        return source
    paths = source.files if isinstance(source, FileSource) and source.paths is None else source.paths
    if (
        source.paths is None
        and decode_options.is_resolved
        and not any(map(re.compile(decode_options.channel_pattern).search, paths or ()))
    ):
        return source
    if paths is None:
        raise InputError(f"data.channel_pattern joins files by their names, and {source.location} has no file names.")
    return ChannelSource.from_pattern(source, paths, decode_options)


def _open_path(path: Path, decode_options: DecodeOptions) -> Source:
    # Each kind's module is imported when it is needed, because pyarrow is large.
    name = path.name.lower()
    if (path / MANIFEST).is_file():
        return PackDirectory(path).open(decode_options)
    if path.is_dir() and is_zarr_name(path.as_posix()):
        return _open_files(path, [path.name + image for image in list_zarr_images(path)], decode_options)
    if path.is_dir():
        return _open_directory(path, decode_options)
    keyed = None if path.exists() else re.fullmatch(r"(.*\.(?:npz|h5|hdf5)):(.+)", str(path), re.I)
    if keyed:
        path = Path(keyed[1])
        name = path.name.lower()
    shards = [path] if path.exists() else _expand_shard_pattern(path)
    if name.endswith(_TARS + _PARQUET):
        return _open_shards(shards, str(path), decode_options)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Only tar and Parquet shards may be given as a pattern.")
    if name.endswith(_ARRAYS):
        from sslkit.data.formats.arrays import open_array

        return open_array(path, keyed[2] if keyed else None, decode_options)
    if name.endswith(_DELIMITED):
        from sslkit.data.formats.tables import open_delimited

        return open_delimited(path, decode_options, lambda container: open_source(container, decode_options))
    if name.endswith(HDF5_SUFFIXES):
        from sslkit.data.formats.hdf5_files import Hdf5Source

        return Hdf5Source(path, keyed[2] if keyed else None, decode_options)
    if has_image_suffix(name):
        return _open_files(path, [path.name], decode_options)
    advice = "Save it as CSV UTF-8." if ".xls" in name else _CONTAINER_TYPES
    raise InputError(f"{path} is not a directory or a collection of images. {advice}")


def _expand_shard_pattern(pattern: Path) -> list[Path]:
    """Shards by `*`, or by WebDataset's `{000..015}`."""
    numbered = re.fullmatch(r"(.*)\{(\d+)\.\.(\d+)\}(.*)", str(pattern))
    if numbered:
        before, first, last, after = numbered.groups()
        numbers = range(int(first), int(last) + 1)[:_MAX_SHARDS]
        paths = [Path(f"{before}{number:0{len(first)}d}{after}") for number in numbers]
    else:
        paths = sorted(map(Path, glob(str(pattern))))  # noqa: PTH207
    missing = [path for path in paths or [pattern] if not path.exists()]
    if missing:
        raise InputError(f"{missing[0]} does not exist.")
    return paths


def _open_directory(root: Path, decode_options: DecodeOptions) -> Source:
    listing = DirectoryListing(root)
    for kinds in (_TARS, _PARQUET) if len(listing.names) <= _MAX_ILLUSTRATIONS else ():
        shards = [root / name for name in listing.others if name.lower().endswith(kinds)]
        if shards and not len(listing.names):
            return _open_shards(shards, str(root), decode_options)
        if shards and sum(shard.stat().st_size for shard in shards) > 100 * sum(listing.sizes):
            pattern = shards[0].with_name(f"*{shards[0].suffix}")
            raise InputError(f"{root} holds shards and a few images. Give '{pattern}', or a directory of images alone.")
    if not len(listing.names):
        found = (
            f"it holds only other files ({listing.count_others_by_suffix()})" if len(listing.others) else "it is empty"
        )
        raise InputError(f"No images in {root}: {found}. Images end in {' '.join(IMAGE_SUFFIXES + WINDOWED_SUFFIXES)}.")
    if len(listing.others):
        logger.info(f"Ignoring files in {root} that are not images: {listing.count_others_by_suffix()}")
    source = FileSource(root, listing.names, listing.sizes, decode_options)
    if not decode_options.channel_pattern:
        drop_ome_companions(source)
    source.location = str(root)
    source.paths = source.files
    source.fingerprint = compute_fingerprint(listing.names, listing.sizes)
    source.table = _build_plate_table(source.files)
    return source


def _open_files(path: Path, names: list[str], decode_options: DecodeOptions) -> Source:
    """One image file, or the images of one OME-Zarr directory. `names` are relative to the parent of `path`."""
    sizes = array("q", [get_file_size(str(path.parent / name)) for name in names])
    source = FileSource(path.parent, Names(names), sizes, decode_options)
    source.location = str(path)
    source.fingerprint = compute_fingerprint(names, sizes)
    source.table = _build_plate_table(source.files)
    return source


def _build_plate_table(names: Names) -> "pa.Table | None":
    """The columns plate, well and field, if all of `names` are fields of OME-Zarr plates."""
    matches = list(takewhile(bool, map(_PLATE_FIELD.fullmatch, names)))
    if len(matches) < len(names):
        return None
    import pyarrow as pa

    fields = [{"plate": match[1], "well": match[2] + match[3], "field": match[4]} for match in matches if match]
    return pa.Table.from_pylist(fields)


def _open_shards(shards: list[Path], location: str, decode_options: DecodeOptions) -> Source:
    shared = len(os.path.commonpath([shard.absolute().parent for shard in shards]))
    found = [_SPLIT.findall(str(shard.absolute())[shared:].lower()) for shard in shards]
    splits = {split_names[-1] for split_names in found if split_names}
    if len(splits) > 1:
        example = next(shard for shard, split_names in zip(shards, found, strict=True) if split_names)
        pattern = example.with_name(re.sub(r"\d[^.]*", "*", example.name))
        raise InputError(f"{location} holds several splits ({', '.join(sorted(splits))}). Give one, as in '{pattern}'.")
    if shards[0].name.lower().endswith(_TARS):
        from sslkit.data.formats.tar_shards import open_tar_shards as open_shards
    else:
        from sslkit.data.formats.parquet_files import open_parquet as open_shards
    source = open_shards(shards, location, decode_options)
    source.containers = shards
    return source

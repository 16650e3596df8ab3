"""Packs a collection of images into a few large files."""

from pathlib import Path

from sslkit.argument_types import check_argument_types
from sslkit.config.loader import Overrides
from sslkit.console import is_first_process, logger
from sslkit.data.formats.packing import write_pack
from sslkit.data.formats.packs import PackDirectory
from sslkit.data.output_guard import check_not_an_input
from sslkit.data.sources import Data
from sslkit.distributed.cores import count_usable_cores
from sslkit.files import PathLike, resolve_output_path
from sslkit.pipeline.packing import prepare_packing
from sslkit.training.lock import RunLock


@check_argument_types
def pack(
    data: Data, out: PathLike, *, side: int | None = None, keep_encoded: bool = False, set: Overrides = ()
) -> Path:
    """Decode many small files once, into a directory that every command takes in their place. Calling it again resumes.

    Args:
        data: A path or a torch `Dataset`.
        out: A new directory.
        side: Shrinks images whose shorter side is longer than this.
        keep_encoded: Stores the files as they are, without decoding them.
        set: The `data.*` settings that say how to read the files.

    Returns:
        The pack's directory.

    Raises:
        InputError: If a path, setting or file cannot be used.
    """
    directory = PackDirectory(resolve_output_path(out, directory=True))
    if not is_first_process():
        return directory.path
    source, options = prepare_packing(data, side, keep_encoded, set)
    check_not_an_input(directory.table, source)
    with RunLock(directory.path):
        skipped = write_pack(source, directory, options, count_usable_cores())
    broken = f", of which {len(skipped.reasons):,} cannot be read" if skipped.reasons else ""
    logger.info(f"Packed {len(source):,} images{broken}. Give {directory.path} wherever you gave {source.location}.")
    return directory.path

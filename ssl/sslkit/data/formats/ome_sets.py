"""Multi-file OME-TIFF, in which every file of an image names all the others."""

import posixpath
from array import array
from contextlib import suppress

from sslkit.data.formats.directories import FileSource
from sslkit.data.images.tiff import get_ome_file_names
from sslkit.data.names import Names

_SUFFIXES = (".ome.tif", ".ome.tiff")
_INSPECTED_FILES = 16  # if none of these names another file, the rest are not opened


def drop_ome_companions(source: FileSource) -> None:
    """Keep the first file of each image, so that the image counts once."""
    if not any(source.files[index].lower().endswith(_SUFFIXES) for index in range(min(len(source), 1000))):
        return
    import tifffile

    companions = set[str]()
    inspected_count = 0
    names = Names()
    sizes = array("q")
    for name, size in zip(source.files, source.sizes, strict=True):
        if name in companions:
            source.companions.append(name)
            continue
        names.append(name)
        sizes.append(size)
        if name.lower().endswith(_SUFFIXES) and (companions or inspected_count < _INSPECTED_FILES):
            inspected_count += 1
            # A damaged file is reported when it is decoded.
            with suppress(OSError, tifffile.TiffFileError), tifffile.TiffFile(source.root / name) as file:
                members = get_ome_file_names(file)
                if len(members) > 1:
                    companions |= {posixpath.join(posixpath.dirname(name), member) for member in members}
    source.files = names
    source.sizes = sizes

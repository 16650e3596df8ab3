"""Images that an instrument wrote as one file per channel, and perhaps per plane."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np

from sslkit.console import logger
from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.images.decoding import decode_image
from sslkit.data.images.joined_rasters import JoinedRaster, NamedRaster
from sslkit.data.images.raster_files import is_always_windowed, open_raster_file
from sslkit.data.images.rasters import ArrayRaster, Raster
from sslkit.data.names import Names
from sslkit.data.sources import Source, compute_fingerprint, compute_stamp
from sslkit.errors import InputError
from sslkit.files import PathLike


class ChannelSource(Source):
    """Channel c of image i is in the files `members[ends[i * C + c] : ends[i * C + c + 1]]`."""

    def __init__(
        self,
        files: Source,
        members: np.ndarray,
        ends: np.ndarray,
        channels: tuple[str, ...],
        decode_options: DecodeOptions,
    ) -> None:
        self.files = files
        self.members = members
        self.ends = ends
        self.channels = channels
        self.decode_options = decode_options
        self.location = files.location
        self.containers = files.containers
        self._plane_options = decode_options.model_copy(update={"bands": (), "alpha_is_data": False})
        self.fingerprint = compute_fingerprint([files.fingerprint, *channels], [len(self)] * (len(channels) + 1))

    @classmethod
    def from_pattern(cls, files: Source, paths: Names, decode_options: DecodeOptions) -> Self:
        """Group files whose names are equal after removing the match of `channel_pattern`."""
        assert decode_options.channel_pattern is not None
        pattern = re.compile(decode_options.channel_pattern)
        images = defaultdict[str, list[tuple[str, int]]](list)
        for index, path in enumerate(paths):
            match = pattern.search(path)
            if match and match[1] is not None:
                images[path[: match.start()] + path[match.end() :]].append((match[1], index))
        if not images:
            raise InputError(
                f"data.channel_pattern {pattern.pattern} matches no name in {files.location}, such as "
                f"{paths[0]!r}. If each file is a whole image, set data.channel_pattern=null."
            )
        unmatched = len(files) - sum(map(len, images.values()))
        if unmatched:
            logger.info(f"Ignoring {unmatched:,} files in {files.location} that data.channel_pattern does not match.")
        present = sorted({channel for parts in images.values() for channel, _ in parts}, key=_get_natural_sort_key)
        channels = decode_options.channels or tuple(present)
        absent = [channel for channel in channels if channel not in present]
        if absent:
            raise InputError(
                f"{files.location} has no channel {absent[0]!r}, only {', '.join(present[:20])}. "
                f"List the channels to use, in order, in data.channels."
            )
        members = list[int]()
        ends = [0]
        for parts in images.values():
            for channel in channels:
                planes = [index for name, index in parts if name == channel]
                if len(planes) > 1 and not decode_options.projection:
                    names = " and ".join(map(files.get_name, planes[:2]))
                    raise InputError(
                        f"{names} are the same channel of one image. Make data.channel_pattern match less, "
                        "or if they are planes, set data.projection to max or mean."
                    )
                members += planes
                ends.append(len(members))
        source = cls(files, np.array(members), np.array(ends), channels, decode_options)
        source.paths = None if files.paths is None else Names(images)
        if files.table is not None:
            source.table = files.table.take([parts[0][1] for parts in images.values()])
        return source

    def __len__(self) -> int:
        return (len(self.ends) - 1) // len(self.channels)

    def get_files(self) -> Iterable[PathLike]:
        return self.files.get_files()

    def compute_content_digest(self) -> str | None:
        return self.files.compute_content_digest()

    def compute_stamp(self) -> str | None:
        files = self.files.compute_stamp()
        return files and compute_stamp([], files.encode(), self.members.tobytes(), self.ends.tobytes())

    def get_name(self, index: int) -> str:
        first, last = self.ends[[index * len(self.channels), (index + 1) * len(self.channels)]]
        return self.files.get_name(self.members[first]) if first < last else f"image {index} of {self.location}"

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        return self._join_channels(index, is_windowed=False).read_all()

    def get_path(self, index: int) -> Path | None:
        """The file whose grid the image has."""
        return self._join_channels(index, is_windowed=True).path

    def open_windowed(self, index: int) -> Raster | None:
        members = self.members[self.ends[index * len(self.channels)] : self.ends[(index + 1) * len(self.channels)]]
        return self._join_channels(index, is_windowed=True) if any(map(self._open_windowed_plane, members)) else None

    def open_raster(self, index: int, min_size: int | None = None) -> Raster:
        raster = self._join_channels(index, is_windowed=True)
        return raster if raster.is_windowed else ArrayRaster(raster.read_all(), raster.path)

    def _join_channels(self, index: int, is_windowed: bool) -> Raster:
        channels = []
        for slot, channel in enumerate(self.channels, index * len(self.channels)):
            members = self.members[self.ends[slot] : self.ends[slot + 1]]
            if not len(members):
                raise DecodeError(f"it has no file for channel {channel}")
            channels.append([self._open_plane(member, is_windowed) for member in members])
        return JoinedRaster(channels, self.channels, self.decode_options)

    def _open_windowed_plane(self, member: int) -> Raster | None:
        path = self.files.get_path(member)
        # Among several channels, a palette is only a display lookup table.
        return open_raster_file(path, self._plane_options, raw=len(self.channels) > 1) if path else None

    def _open_plane(self, member: int, is_windowed: bool) -> NamedRaster:
        name = self.files.get_name(member)
        try:
            raster = self._open_windowed_plane(member) if is_windowed or is_always_windowed(name) else None
            if not raster:
                pixels = decode_image(self.files.read_encoded(member), self._plane_options, raw=len(self.channels) > 1)
                raster = ArrayRaster(pixels, self.files.get_path(member))
        except DecodeError as error:
            raise DecodeError(f"{name}: {error}") from error
        return NamedRaster(name, raster)


def _get_natural_sort_key(name: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]

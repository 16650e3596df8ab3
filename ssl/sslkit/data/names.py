"""Stores millions of names in two buffers. Reference counting would copy a list's pages in every forked worker."""

import unicodedata
from array import array
from collections.abc import Iterable, Iterator

_IGNORED_NAMES = frozenset({"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini", "$RECYCLE.BIN"})


class Names:
    def __init__(self, names: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])
        for name in names:
            self.append(name)

    def append(self, name: str) -> None:
        self._text += name.encode(errors="surrogateescape")
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return self._text[self._ends[index] : self._ends[index + 1]].decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


def to_printable(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def normalise_path(name: str) -> str:
    return unicodedata.normalize("NFC", to_printable(name))  # macOS stores accents decomposed


def is_ignored_file(name: str) -> bool:
    return name.startswith(".") or name in _IGNORED_NAMES

"""Reports unreadable samples, and stops when there are too many to ignore."""

from sslkit.console import logger
from sslkit.data.sources import Source
from sslkit.errors import InputError

MAX_UNREADABLE_FRACTION = 0.1
MIN_TOLERATED_COUNT = 3  # so that one bad file does not fail a tiny dataset


def exceeds_unreadable_limit(unreadable: int, total: int) -> bool:
    return unreadable >= total or unreadable > max(MIN_TOLERATED_COUNT, MAX_UNREADABLE_FRACTION * total)


class SkippedSamples:
    """Collects unreadable samples, and raises `InputError` once they are too many of `total`."""

    def __init__(self, source: Source, total: int, *, quiet: bool = False) -> None:
        self.source = source
        self.total = total
        self.quiet = quiet
        self.reasons: dict[int, str] = {}
        self._reported_names: set[str] = set()

    def add(self, reasons: dict[int, str]) -> None:
        new = {index: reason for index, reason in reasons.items() if index not in self.reasons}
        self.reasons |= new
        count = len(self.reasons)
        if exceeds_unreadable_limit(count, self.total):
            raise build_unreadable_error(self.source, self.reasons, f"{count} of {self.total}")
        if not self.quiet:
            for index, reason in new.items():
                name = self.source.get_name(index)
                if name not in self._reported_names:  # an image's tiles share its name
                    self._reported_names.add(name)
                    logger.warning(f"skipping {name}: {reason}")


def build_unreadable_error(source: Source, reasons: dict[int, str], count: str) -> InputError:
    index, reason = next(iter(reasons.items()))
    example = f"{source.get_name(index)}: {reason}"
    return InputError(f"Too many images in {source.location} cannot be read ({count}). For example {example}.")

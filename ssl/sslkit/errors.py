"""The failures that users are told about in one message, each with its exit status."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class SslkitError(Exception):
    exit_status = 1
    outcome = "failed"  # the batch script reads it to decide whether to requeue
    on_every_process = False  # if so, only the first one prints it


class InputError(SslkitError):
    """A path, name, setting or file cannot be used."""

    exit_status = 2


class TrainingError(SslkitError):
    """Training cannot continue. The newest checkpoint is from before the fault."""


class InfrastructureError(TrainingError):
    """A device, a node or the network failed, so a retry may succeed."""

    outcome = "fault"


class StorageUnavailableError(InfrastructureError):
    """The data's file system does not respond. The files themselves may be intact."""


class PeerLostError(TrainingError):
    """Another process of the command has exited. Its own error gives the cause."""

    outcome = "peer lost"


class Stopped(SslkitError):
    """The run was asked to stop and has saved. The same command resumes it."""

    exit_status = 75
    outcome = "stopped"
    on_every_process = True


def import_optional(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise InputError(f"This needs more libraries: pip install 'sslkit[{extra}]'")


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about `name`: the nearest known name, or else all of a short list."""
    known = sorted(known)
    nearest = get_close_matches(name.lower(), known, n=1)
    if nearest:
        return f" Did you mean {nearest[0]!r}?"
    return f" Choose from: {', '.join(known)}." if 0 < len(known) <= 30 else ""

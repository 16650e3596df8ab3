"""Allows one live writer per run directory, and needs no clean-up after a kill.

File locks are missing or node-local on many cluster file systems. So each owner creates the next numbered file, which
only one contender can do, and rewrites it as a heartbeat.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import psutil

from sslkit.console import logger
from sslkit.errors import InputError, TrainingError

HEARTBEAT_SECONDS = 2.0
STALE_AFTER_SECONDS = 60.0  # an owner on another host is dead after this long without a heartbeat
_PREFIX = ".owner-"


def _read_claim(claim: Path) -> dict[str, Any] | None:
    """None if the claim was released. Empty while it is being written."""
    try:
        return dict(json.loads(claim.read_text()))
    except FileNotFoundError:
        return None
    except ValueError:
        return {}


class RunLock:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.identity = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "token": uuid4().hex,
        }
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._run_heartbeat, daemon=True)

    def __enter__(self) -> Self:
        self.directory.mkdir(parents=True, exist_ok=True)
        earlier = self._list_claims()
        if earlier and self._is_alive(earlier[-1]):
            owner = _read_claim(earlier[-1]) or {}
            raise InputError(f"{self.directory} is being written by process {owner.get('pid')} on {owner.get('host')}.")
        number = int(earlier[-1].name.removeprefix(_PREFIX)) + 1 if earlier else 0
        self.path = self.directory / f"{_PREFIX}{number:09d}"
        try:
            with self.path.open("x") as file:
                file.write(self._format_claim(0))
        except FileExistsError:
            raise InputError(f"{self.directory} is being written by another job that has just started.") from None
        except OSError:
            self.path.unlink(missing_ok=True)
            raise
        for stale_claim in earlier:
            stale_claim.unlink(missing_ok=True)
        self._heartbeat_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        if self._is_own_claim():
            self.path.unlink()

    def check(self) -> None:
        """Call before writing: a job that was frozen may wake to find that another has taken over."""
        if not self._is_own_claim():
            raise TrainingError(f"Another job has taken over {self.directory}, so this one stops without saving.")

    def _list_claims(self) -> list[Path]:
        return sorted(self.directory.glob(_PREFIX + "[0-9]" * 9))

    def _is_own_claim(self) -> bool:
        return (
            self._list_claims()[-1:] == [self.path]
            and (_read_claim(self.path) or {}).get("token") == self.identity["token"]
        )

    def _is_alive(self, claim: Path) -> bool:
        owner = _read_claim(claim)
        if owner is None:
            return False
        if owner.get("host") == self.identity["host"]:
            try:
                process = psutil.Process(owner["pid"])
                return abs(process.create_time() - owner["started"]) < 5 and process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False
        logger.info(f"Waiting up to {STALE_AFTER_SECONDS:g} s for a heartbeat from this run's last job.")
        deadline = time.monotonic() + STALE_AFTER_SECONDS  # watch for a change, because hosts' clocks may disagree
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 4)
            now = _read_claim(claim)
            if now != owner:
                return now is not None
        return False

    def _format_claim(self, heartbeat: int) -> str:
        return json.dumps(self.identity | {"beat": f"{heartbeat:012d}"})

    def _run_heartbeat(self) -> None:
        heartbeat = 0
        while not self._released.wait(HEARTBEAT_SECONDS):
            heartbeat += 1
            # In place and at a fixed length, so that it works on a full disk and never leaves the file empty.
            with suppress(OSError):
                if self._is_own_claim():
                    with self.path.open("r+") as file:
                        file.write(self._format_claim(heartbeat))

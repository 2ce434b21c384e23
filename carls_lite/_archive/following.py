"""Keeps tables at an archive's latest version."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from carls_lite._archive.reading import Reader, at_latest

_log = logging.getLogger("carls_ops")
_Errors = type[Exception] | tuple[type[Exception], ...]


class _Follower:
    def __init__(self, reader: Reader) -> None:
        self._directory = reader.directory
        self._read = reader.read
        # A number, and the text that tells its version from any other archive's.
        self._held = self._latest = (0, b"")
        self._complaint = ""
        self._retry_at = 0.0

    def _identify(self, number: int) -> tuple[int, bytes]:
        return number, self._directory.text_of(number) if number else b""

    def catch_up(self, survivable: _Errors) -> None:
        start = time.monotonic()
        try:
            before, self._latest = self._latest, at_latest(self._directory, self._identify)
            number, is_due = self._latest[0], self._latest != before or start >= self._retry_at
            if not number and before[0]:
                _log.error("The archive %s has lost all its versions.", self._directory.path)
            if number and self._latest != self._held and is_due:
                self._read(number)
                self._held, self._complaint = self._latest, ""
        except survivable as error:
            # A large version that is damaged must not keep a core busy.
            self._retry_at = start + 10 * (time.monotonic() - start)
            if str(error) != self._complaint:
                self._complaint = str(error)
                _log.error("Could not follow the archive %s: %s", self._directory.path, error)


@contextlib.contextmanager
def following(reader: Reader, every: float, survivable: _Errors = ()) -> Iterator[None]:
    """Returns a block that has each new version read. Its start raises all but `survivable`."""
    follower, stopping = _Follower(reader), threading.Event()
    follower.catch_up(survivable)

    def poll() -> None:
        while not stopping.wait(min(every, threading.TIMEOUT_MAX)):
            follower.catch_up(Exception)

    thread = threading.Thread(target=poll, name="carls follower", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()

"""Keeps tables at an archive's latest whole version, or at that of a label."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from carls_lite._archive.reading import Reader, at_latest
from carls_lite._errors import DataLossError

_log = logging.getLogger("carls_ops")
_Errors = type[Exception] | tuple[type[Exception], ...]


class Follower:
    def __init__(self, reader: Reader, wanted: int | str | None = None) -> None:
        self._directory = reader.directory
        self._read = reader.read
        self._wanted = wanted
        # A number, and the text that tells its version from any other archive's.
        self._held = self._latest = (0, b"")
        self._complaint = ""
        self._retry_at = 0.0
        self.failures = 0

    def _identify(self, number: int) -> tuple[int, bytes]:
        return number, self._directory.text_of(number) if number else b""

    def _look(self) -> tuple[int, bytes]:
        if self._wanted is None:
            return at_latest(self._directory, self._identify)
        if self._held[0] == self._wanted:  # The writer may drop it by now.
            return self._held
        return self._identify(self._directory.resolve(self._wanted))

    def catch_up(self, survivable: _Errors = Exception) -> None:
        start = time.monotonic()
        try:
            before, self._latest = self._latest, self._look()
            number, is_due = self._latest[0], self._latest != before or start >= self._retry_at
            if not number and before[0]:
                _log.error("The archive %s has lost all its versions.", self._directory.path)
            if number and self._latest != self._held and is_due:
                self._take(number)
        except Exception as error:
            passed_over = isinstance(error, DataLossError) and self._take_earlier()
            if not (passed_over or isinstance(error, survivable)):
                raise
            self.failures += 1
            # A large version that is damaged must not keep a core busy.
            self._retry_at = start + 10 * (time.monotonic() - start)
            if str(error) != self._complaint or passed_over:
                self._complaint = str(error)
                where = f" It is at version {self._held[0]}." if self._held[0] else ""
                _log.error(
                    "Could not follow the archive %s: %s%s", self._directory.path, error, where
                )

    def _take(self, number: int) -> None:
        identity = self._identify(number)
        self._read(number)
        self._held, self._complaint = identity, ""

    def _take_earlier(self) -> bool:
        """Takes the newest whole version before the latest, if that is newer than its own."""
        with contextlib.suppress(Exception):  # The caller reports the latest's fault.
            for number in reversed(self._directory.numbers() if self._wanted is None else []):
                if self._held[0] < number < self._latest[0]:
                    with contextlib.suppress(DataLossError):
                        self._take(number)
                        return True
        return False


@contextlib.contextmanager
def polling(look: Callable[[], None], every: float) -> Iterator[None]:
    """Returns a block in which a thread calls `look` after each pause of so many seconds."""
    stopping = threading.Event()

    def poll() -> None:
        while not stopping.wait(min(every, threading.TIMEOUT_MAX)):
            look()

    thread = threading.Thread(target=poll, name="carls follower", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()

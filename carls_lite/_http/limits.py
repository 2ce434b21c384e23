"""What keeps one request from harming the others, and the server from growing."""

import contextlib
import threading
from collections.abc import Callable, Iterator

HEAD_BYTES, BODY_BYTES = 64 << 10, 8 << 20
# The keys of a search, or the values of a lookup.
REPLY_NUMBERS = 1 << 20
# For a body to arrive, and for the client to take the reply.
SLOW_SECONDS = 10.0
# For a connection's next request to get to the end of its head. A proxy must be the one to close
# an idle connection, and Google's load balancers wait 600 s.
IDLE_SECONDS = 620.0
# For the calls under way when the server stops.
GRACE_SECONDS = 3.0
CONNECTIONS = 4096
CALLS = 512
# Of those, so many with more than FREE_BYTES run at once. Each takes the GIL for milliseconds.
LARGE_CALLS = 2
# For all bodies and replies at once. Each request has some bytes free, so small ones still pass.
SHARED_BYTES = 64 << 20
FREE_BYTES = 64 << 10


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def overloaded() -> Refusal:
    return Refusal(503, "The server is overloaded. Try again shortly.")


class Budget:
    """The shared bytes. Safe to use from many threads."""

    def __init__(self) -> None:
        self._used = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def account(self) -> Iterator[Callable[[int], None]]:
        """Returns a block with a function that takes bytes until its end, or else refuses."""
        own = -FREE_BYTES

        def take(size: int) -> None:
            nonlocal own
            with self._lock:
                more = max(own + size, 0) - max(own, 0)
                if self._used + more > SHARED_BYTES:
                    raise overloaded()
                own, self._used = own + size, self._used + more

        try:
            yield take
        finally:
            with self._lock:
                self._used -= max(own, 0)

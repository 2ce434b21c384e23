"""Whether a table trains: its `trainable`, and the `frozen()` blocks that are open."""

import contextlib
import threading
from collections.abc import Iterator

from carls_ops import _strategies


class Freezing:
    def __init__(self) -> None:
        self.trainable = True
        # A thread for each open block.
        self._blocks: list[int] = []

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        thread = threading.get_ident()
        self._blocks.append(thread)
        try:
            yield
        finally:
            self._blocks.remove(thread)

    def trains_here(self) -> bool:
        """A block binds its own thread, and the replicas of a `strategy.run` inside it."""
        blocked = threading.get_ident() in self._blocks or (
            self._blocks and _strategies.is_replica()
        )
        return self.trainable and not blocked

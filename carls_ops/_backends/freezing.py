"""Whether a table trains: its `trainable`, and the `frozen()` blocks that are open."""

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf

from carls_ops._base import internals, strategies


class Freezing:
    """What is set while a function is traced holds in it for good. All else holds call by call."""

    def __init__(self) -> None:
        self.trainable = True
        self._set_in: int | None = None
        # The thread and the graph of each open block.
        self._blocks: list[tuple[int, int]] = []

    def set_trainable(self, trainable: bool) -> None:
        self.trainable, self._set_in = trainable, id(internals.current_graph())

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        opened = threading.get_ident(), id(internals.current_graph())
        self._blocks.append(opened)
        try:
            yield
        finally:
            self._blocks.remove(opened)

    def holds(self, graph: tf.Graph | None = None) -> bool:
        """Whether the table is frozen now or, given a function's graph, in all of its calls."""
        if self.trainable and not self._blocks:
            return False
        # A block binds its own thread, and those that a strategy runs for it.
        anywhere = strategies.is_replica() or internals.is_dispatching()
        here = threading.get_ident()
        places = [place for thread, place in list(self._blocks) if anywhere or thread == here]
        if not self.trainable:
            places.append(self._set_in or 0)
        return id(graph) in places if graph and graph.building_function else bool(places)

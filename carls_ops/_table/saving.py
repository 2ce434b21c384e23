"""Saving and restoring a table."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from carls_ops import _arguments, _checks, _keras_saving, _vector_files
from carls_ops._table.rows import Rows


class Snapshot(NamedTuple):
    """A table's whole state in memory, for `Table.restore`. `parts` hold the bytes of a save."""

    parts: tf.Tensor


class Saving(Rows, _keras_saving.Saveable):
    def save(self, path: Any) -> None:
        """Writes the table's whole state to one file, in any of TensorFlow's file systems.

        It streams, so it needs little memory. A file at `path` is replaced whole or not at all.
        """
        self._ops.save(_arguments.path("path", path))

    def snapshot(self) -> Snapshot:
        """Returns what `save` would write, in memory."""
        return Snapshot(self._ops.snapshot())

    def restore(self, path_or_snapshot: Any, *, optimizer_state: bool = True) -> None:
        """Replaces the rows, counts, seed and random state by saved ones, or else changes nothing.

        The table keeps its own options. `dim` and the key type must be the saved table's.

        Args:
            path_or_snapshot: A path that `save` wrote, or a result of `snapshot`.
            optimizer_state: Also takes the slots, the step, the learning rate and any waiting
                gradients, and so needs the same kind of optimizer. With `False` these start anew.
        """
        if isinstance(path_or_snapshot, Snapshot):
            source = tf.reshape(path_or_snapshot.parts, [-1])
        else:
            source = _arguments.path("path_or_snapshot", path_or_snapshot)
        optimizer_state = _checks.flag("optimizer_state", optimizer_state)
        self._ops.restore(source, optimizer_state=optimizer_state)

    @contextlib.contextmanager
    def keep_learning_rate(self) -> Iterator[None]:
        """Returns a block after which the learning rate is what it was before.

        A save brings its own rate. To fine-tune at another, put `load_weights`, `restore` or a
        checkpoint's `restore` in this block.

        >>> old = carls.Table(2, optimizer=carls.optimizers.sgd(1.0)).snapshot()
        >>> table = carls.Table(2, optimizer=carls.optimizers.sgd(0.25))
        >>> with table.keep_learning_rate():
        ...     table.restore(old)
        >>> float(table.learning_rate)
        0.25
        """
        rate = self._ops.stats().learning_rate
        try:
            with _keras_saving.rate_is_kept(self):
                yield
        finally:
            self._ops.set_learning_rate(rate)

    def save_word2vec(self, path: str | os.PathLike[str], *, binary: bool = False) -> None:
        """Writes the keys and rows in word2vec's format.

        A `path` that ends in `.gz`, `.bz2`, `.xz`, `.zst` or `.zip` is compressed so. The suffix of
        another compression is a `ValueError`. So is a key that is empty or holds a space, a tab or
        a line end, as the format cannot hold it.
        """
        keys, values = self.to_tensors()
        _vector_files.write(path, keys.numpy(), np.asarray(values), _checks.flag("binary", binary))

    def save_own_variables(self, store: Any) -> None:
        """Keras calls this to save the table."""
        _keras_saving.write(self.snapshot().parts, store)

    def load_own_variables(self, store: Any) -> None:
        """Keras calls this to restore the table."""
        _keras_saving.read(self, store)

"""Saves, snapshots, and the files and frames of other programs."""

import contextlib
import os
from typing import Any

import numpy as np
import tensorflow as tf

from carls_lite import _checks, _paths, _progress
from carls_ops._arguments import conversions
from carls_ops._arguments.conversions import PathLike
from carls_ops._base.results import Snapshot
from carls_ops._files import parquet, projector, word2vec
from carls_ops._table.rows import Rows


class Files(Rows):
    def to_pandas(self, *, as_bytes: bool = False) -> Any:
        """Returns a frame of `key`, `count`, `vector` and any `bias`, in the order of `to_tensors`.

        String keys are `str`. One that is not UTF-8 needs `as_bytes`, which leaves all as bytes.
        Integer keys are int64: `frame["key"].astype("uint64")` gives unsigned ids back.
        """
        return parquet.to_pandas(self, as_bytes)

    def save(self, path: PathLike) -> None:
        """Writes the table's whole state to one file, in any of TensorFlow's file systems.

        It streams, and training goes on. A file at `path` is replaced whole or not at all.
        """
        with showing_progress("Saving", path):
            self._backend.save(conversions.path("path", path))

    def snapshot(self) -> Snapshot:
        """Returns what `save` would write, in memory."""
        return Snapshot(self._backend.snapshot())

    def restore(
        self, path_or_snapshot: PathLike | Snapshot, *, optimizer_state: bool = True
    ) -> None:
        """Replaces the rows, counts, seed and random state by saved ones, or else changes nothing.

        The table keeps its own options. `dim` and the key type must be the saved table's. Values of
        another `dtype` are rounded to the nearest.

        Args:
            path_or_snapshot: A path that `save` wrote, or a result of `snapshot`.
            optimizer_state: Also takes the slots, the step, the learning rate and any waiting
                gradients, and so needs the same kind of optimizer. With `False` these start anew.
        """
        if isinstance(path_or_snapshot, Snapshot):
            source = tf.reshape(path_or_snapshot.parts, [-1])
        else:
            source = conversions.path("path_or_snapshot", path_or_snapshot)
        optimizer_state = _checks.flag("optimizer_state", optimizer_state)
        with showing_progress("Loading", path_or_snapshot):
            self._backend.restore(source, optimizer_state=optimizer_state)

    def save_word2vec(self, path: str | os.PathLike[str], *, binary: bool = False) -> None:
        """Writes the keys and rows in word2vec's format, which has no place for biases.

        A `path` that ends in `.gz`, `.bz2`, `.xz`, `.zst` or `.zip` is compressed so. The suffix of
        another compression is a `ValueError`. So is a key that is empty or holds a space, a tab or
        a line end, as the format cannot hold it. An unsigned id of 2**63 or more is written as the
        negative int64 with its bits.
        """
        keys, values = self.to_tensors()
        word2vec.write(path, keys.numpy(), np.asarray(values), _checks.flag("binary", binary))

    def save_parquet(self, path: str | os.PathLike[str], *, as_bytes: bool = False) -> None:
        """Writes the columns of `to_pandas`, in its types, to a Parquet file."""
        parquet.write(self, _paths.checked("path", path), as_bytes)

    def save_projector(self, log_dir: str | os.PathLike[str], *, most: int = 100_000) -> None:
        """Writes the `most` counted keys for TensorBoard's projector, beside any other tables.

        Integer keys are shown as int64. Biases are left out, as in `neighbors`. The files of an
        earlier save stay, since a TensorBoard that is running still reads them.
        """
        projector.write(self, _paths.checked("log_dir", log_dir), most)


def showing_progress(doing: str, path: object) -> contextlib.AbstractContextManager[None]:
    if tf.executing_eagerly() and isinstance(path, str | os.PathLike):
        return _progress.of_files(f"{doing} {path}")
    return contextlib.nullcontext()

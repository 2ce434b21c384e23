"""The archive of carls_lite, for this package's tables and with TensorFlow's errors."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from carls_lite import _errors
from carls_lite._archive.archive import ArchiveOf
from carls_lite._archive.directory import Directory
from carls_lite._archive.reading import at_latest
from carls_lite._archive.restoring import MisfitError, Restorer
from carls_lite._archive.shards import Chain, Piece, Shard
from carls_lite._archive.versions import listed
from carls_ops._base.errors import as_tensorflows
from carls_ops._base.remote import Place
from carls_ops._table.table import Table
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

# Those that an archive acts on.
_CODES = {
    tf.errors.DataLossError: "DATA_LOSS",
    tf.errors.FailedPreconditionError: "FAILED_PRECONDITION",
    tf.errors.NotFoundError: "NOT_FOUND",
}


@contextlib.contextmanager
def _as_lites() -> Iterator[None]:
    try:
        yield
    except tuple(_CODES) as error:
        raise _errors.with_code(_CODES[type(error)], error.message) from None


class _Shards:
    has_optimizer = True

    def __init__(self, table: Table) -> None:
        self.table = table
        self.server_id = table._backend.server_id()

    def shards(self) -> list[Shard]:
        return self.table._backend.archived_shards()

    def config(self) -> bytes:
        return self.table.config.SerializeToString()

    @_as_lites()
    def save_jointly(self, places: list[list[Piece]]) -> None:
        self.table._backend.save_jointly(places)

    @_as_lites()
    def restore_jointly(self, chains: list[Chain]) -> None:
        self.table._backend.restore_jointly(chains)

    def restore(self, parts: list[bytes], optimizer_state: bool) -> None:
        self.table._backend.restore(tf.constant(parts), optimizer_state)

    @contextlib.contextmanager
    def receiving(self, config: bytes, optimizer_state: bool) -> Iterator["_Shards"]:
        yield self  # It keeps its own options.


class Archive(ArchiveOf[Table]):
    """Numbered versions of some tables in a directory. Each holds only what has changed.

    Its methods run eagerly, and take a `Table` or a dict of them by name, as `carls.tables` gives.

    >>> import tempfile
    >>> archive, table = carls.Archive(tempfile.mkdtemp()), carls.Table(2)
    >>> table.add(["tea"])
    >>> archive.save(table)
    1
    >>> table.add(["a bad day"])
    >>> archive.save(table)
    2
    >>> archive.restore(table, version=1), len(table)
    (1, 1)

    Args:
        directory: In any of TensorFlow's file systems. The first save creates it.
        keep: How many of the latest versions a save leaves, or `None` for all.
        optimizer_state: With `False`, saves leave the optimizer's state out, as for serving, and
            tables with any optimizer can restore and follow.
    """

    _PACKAGE, _TABLE, _SHARDS = "carls", Table, _Shards

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        if not tf.executing_eagerly():
            raise RuntimeError("An Archive's methods run eagerly, and not in a tf.function.")
        try:
            with as_tensorflows():
                yield
        except MisfitError as error:
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from None


def load(directory: Directory, name: str | None) -> Table:
    """Returns a new table, as the latest version has it."""
    version = at_latest(directory, directory.read)
    if name not in version.tables and (name or len(version.tables) > 1):
        names = listed(version.tables)
        raise ValueError(f"Name a table with --table. {directory.path} has {names}.")
    name = name or next(iter(version.tables))
    table, config = Table.__new__(Table), version.tables[name].config
    table._create(DynamicEmbeddingConfig.FromString(config), name, Place("", -1, None), False)
    Restorer(directory, {name: _Shards(table)}, optimizer_state=True).read(version.number)
    return table

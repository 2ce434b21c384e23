"""The archive of this package's tables."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from carls_lite._archive.archive import ArchiveOf
from carls_lite._archive.directory import refusal
from carls_lite._archive.shards import Chain, Piece, Shard, Shards
from carls_lite._archive.versions import Version
from carls_lite._native import kernels
from carls_lite._table import Table

# Those that hold the state of a trainer's optimizer.
_trained: weakref.WeakSet[Table] = weakref.WeakSet()


class _Shards:
    server_id = 0

    def __init__(self, table: Table, view: Any = None) -> None:
        if not table._view.is_local:
            raise ValueError(f"Table {table.name!r} is on a server. Use carls_ops.Archive for it.")
        self.table = table
        self.has_optimizer = table in _trained
        self._other_view = view

    @property
    def _view(self) -> Any:
        return self._other_view or self.table._view

    def shards(self) -> list[Shard]:
        return [Shard(self._view, None)]

    def config(self) -> bytes:
        return self._view.config

    def save_jointly(self, places: list[list[Piece]]) -> None:
        kernels.save_pieces(*places)

    def restore_jointly(self, chains: list[Chain]) -> None:
        kernels.restore_chains(chains)

    def restore(self, parts: list[bytes], optimizer_state: bool) -> None:
        kernels.restore_parts(self._view, parts, optimizer_state)

    @contextlib.contextmanager
    def receiving(self, config: bytes, optimizer_state: bool) -> Iterator["_Shards"]:
        """A light table takes on whatever it has no option for, so that its saves lose nothing."""
        view = self._view
        if view.is_read_only:
            raise ValueError(f"Table {view.name!r} is read-only. Restore into a new Table.")
        if (config := kernels.adopted_config(view.config, config, optimizer_state)) != view.config:
            view = kernels.View(view.name.encode(), config)
        yield _Shards(self.table, view)
        self.table._view = view
        (_trained.add if optimizer_state else _trained.discard)(self.table)


class Archive(ArchiveOf[Table]):
    """As `carls_ops.Archive`, for this package's tables. Each reads what the other writes.

    A table that is restored takes on the saved one's options, but for `name`, `dtype` and
    `padding_key`. It also keeps the state of a trainer's optimizer, and saves that again.

    Errors are this package's: a `FailedPreconditionError` is an `Error` with the code
    `"FAILED_PRECONDITION"`, and a table that cannot hold what was saved is a `ValueError`.

    >>> import carls_lite
    >>> items = carls_lite.Table(2)
    >>> items.assign(["tea"], [[1, 0]])
    >>> carls_lite.Archive("published").save(items)
    1
    >>> "tea" in carls_lite.open("published")
    True
    """

    _PACKAGE, _TABLE, _SHARDS = "carls_lite", Table, _Shards

    def _check_kind_kept(self, tables: Mapping[str, Shards], last: Version) -> None:
        """A job that only edits rows must not change what servers answer for the others."""
        for name in sorted(tables.keys() & last.tables.keys()):
            saved, own = map(kernels.traits, (last.tables[name].config, tables[name].config()))
            for trait, option in (("dtype", "dtype"), ("padding", "padding_key")):
                if saved[trait] != own[trait]:
                    raise refusal(
                        f"{name!r} of {self._directory.path} has another {option} than this table. "
                        f"Nothing was saved. Make the table with the {option} that `carls-ops "
                        "inspect` shows, or pass replace=True, which keeps only the given tables."
                    )

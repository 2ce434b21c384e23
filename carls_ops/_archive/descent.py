"""Tells which tables go on from those of an archive, so that no other replaces one by mistake.

A table's *origin* is a random number that its first save gives it, and that a restore hands on. A
version lists it for each table, and after it the table's id on its server, which every client has.
Until then, a *note* in the archive tells those clients the origin of a table that was restored.
"""

import contextlib
import re
import secrets
import weakref
from collections.abc import Iterable, Mapping

import tensorflow as tf

from carls_lite import _paths
from carls_lite._archive import Version
from carls_ops._archive.directory import Directory
from carls_ops._base.errors import as_tensorflows
from carls_ops._base.native import ops
from carls_ops._table.table import Table

_NOTE = re.compile(r"restored-([0-9]+)-(-?[0-9]+)")
_origins: weakref.WeakKeyDictionary[Table, int] = weakref.WeakKeyDictionary()


def new_number() -> int:
    return 1 + secrets.randbelow(2**63 - 1)


def _on_server(table: Table) -> list[int]:
    return [int(ops.carls_server_table_id(table._backend.handles[0]))] if table._address else []


def origins_of(table: Table) -> list[int]:
    return [_origins.setdefault(table, new_number()), *_on_server(table)]


def adopt(table: Table, version: Version, name: str) -> None:
    _origins[table] = version.origins[name][0]


def strangers(tables: Mapping[str, Table], versions: Iterable[Version]) -> list[str]:
    """Returns the names of those that descend from no table of that name in any of `versions`."""
    left = {name: set(origins_of(table)) for name, table in tables.items()}
    for version in versions:
        for name in [name for name in left if left[name] & set(version.origins.get(name, ()))]:
            adopt(tables[name], version, name)
            del left[name]
        if not left:
            break
    return list(left)


def tell_other_clients(directory: Directory, table: Table) -> None:
    """Leaves a note of a table that has just been restored, if it is on a server."""
    for table_id in _on_server(table):
        with contextlib.suppress(tf.errors.OpError):  # A reader may have no right to write.
            tf.io.write_file(directory.path_of(f"restored-{_origins[table]}-{table_id}"), "")


def learn_from_other_clients(directory: Directory, tables: Iterable[Table]) -> None:
    by_id = {table_id: table for table in tables for table_id in _on_server(table)}
    for _, origin, table_id in _notes(directory) if by_id else ():
        if table_id in by_id:
            _origins[by_id[table_id]] = origin


def drop_notes(directory: Directory, saved: Iterable[Table]) -> None:
    """Drops those that a version of these tables has outdated."""
    numbers = {number for table in saved for number in origins_of(table)}
    for name, origin, table_id in _notes(directory):
        if numbers & {origin, table_id}:
            tf.io.gfile.remove(directory.path_of(name))


@as_tensorflows()
def _notes(directory: Directory) -> list[tuple[str, int, int]]:
    notes = map(_NOTE.fullmatch, _paths.names_in(directory.path))
    return [(note[0], int(note[1]), int(note[2])) for note in notes if note]

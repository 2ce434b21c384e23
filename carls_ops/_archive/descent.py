"""Tells which tables go on from those of an archive, so that no other replaces one by mistake.

A table's *origin* is a random number that its first save gives it, and that a restore hands on. A
version lists it for each table, and after it the table's id on its server, which every client has.
"""

import secrets
import weakref
from collections.abc import Iterable, Mapping

from carls_lite._archive import Version
from carls_ops._native import ops
from carls_ops._table import Table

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

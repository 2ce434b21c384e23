"""Tells which tables go on from those of an archive, so that no other replaces one by mistake.

A table's *origin* is a random number that its first save gives it, and that a restore hands on. A
version lists it for each table, and after it the table's id on its server, which every client has.
Until then, a *note* in the archive tells those clients the origin of a table that was restored.
"""

import contextlib
import weakref
from collections.abc import Iterable, Mapping

from carls_lite._archive.directory import Directory
from carls_lite._archive.shards import Shards
from carls_lite._archive.versions import Saved, Version, new_number

_origins: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def origins_of(own: Shards) -> list[int]:
    origin = _origins.setdefault(own.table, new_number())
    return [origin, own.server_id] if own.server_id else [origin]


def adopt(own: Shards, saved: Saved) -> None:
    _origins[own.table] = saved.origins[0]


def strangers(tables: Mapping[str, Shards], versions: Iterable[Version]) -> list[str]:
    """Returns the names of those that descend from no table of that name in any of `versions`."""
    left = {name: set(origins_of(own)) for name, own in tables.items()}
    for version in versions:
        for name in left.keys() & version.tables.keys():
            if left[name].intersection(version.tables[name].origins):
                adopt(tables[name], version.tables[name])
                del left[name]
        if not left:
            break
    return list(left)


def tell_other_clients(directory: Directory, restored: Iterable[Shards]) -> None:
    for own in restored:
        if own.server_id:
            with contextlib.suppress(OSError):  # A reader may have no right to write.
                directory.leave_note(*origins_of(own))


def learn_from_other_clients(directory: Directory, tables: Iterable[Shards]) -> None:
    by_id = {own.server_id: own.table for own in tables if own.server_id}
    for origin, server_id in directory.notes() if by_id else ():
        if server_id in by_id:
            _origins[by_id[server_id]] = origin


def drop_notes(directory: Directory, saved: Iterable[Shards]) -> None:
    """Drops those that a version of these tables has outdated."""
    numbers = {number for own in saved for number in origins_of(own)}
    for note in filter(numbers.intersection, directory.notes()):
        directory.drop_note(*note)

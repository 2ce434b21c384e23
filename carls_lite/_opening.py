"""The ways to a table."""

import os
from functools import partial
from typing import Any

from carls_lite import _checks, _paths, _progress
from carls_lite._archive.directory import Directory, is_archive
from carls_lite._archive.replicas import Replica
from carls_lite._credentials import Credentials, Place
from carls_lite._errors import NotFoundError
from carls_lite._native import kernels
from carls_lite._table import Table


def open(
    path: str | os.PathLike[str],
    table: str | None = None,
    version: int | str | None = None,
    *,
    max_memory: int | str | None = None,
    directory: str | os.PathLike[str] | None = None,
) -> Table:
    """Loads a save, or a table of an archive, read-only and without the optimizer's state.

    >>> import carls_lite
    >>> trained = carls.Table(2)
    >>> trained.assign(["tea", "jam"], [[1, 0], [0, 1]])
    >>> trained.save("items.carls")
    >>> carls_lite.open("items.carls").top_k([1, 0], 1).keys.tolist()
    [b'tea']

    Args:
        path: What `Table.save` wrote, or the directory of an `Archive`.
        table: The table's name, which an archive of several tables needs.
        version: The archive's version, at which it then stays, or a label. It takes the label's
            version, or by default the latest, now and at each `refresh`.
        max_memory: Bytes, or a size such as `"4GiB"`. The rows are then copied to `directory`, and
            read from there as they are needed. The next `open` finds that copy.
        directory: On a fast local disk. By default `~/.cache/carls-ops`.
    """
    path = _paths.checked("path", path)
    if table is not None:
        _checks.table_name("table", table)
    disk = _paths.readers_disk("directory", directory, max_memory)
    if is_archive(path):
        return Table._of(Replica(Directory(path), table, version, disk).load)
    if version is not None and kernels.exists(os.fsencode(path)):
        raise ValueError(f"version is {version!r}, but {path} is no archive.")
    # The process may move to another directory before a refresh.
    local = _paths.local_path(path)
    return Table._of(partial(_load_save, str(local.absolute()) if local else path, table, disk))


def connect(
    address: str, name: str, *, timeout_ms: int = -1, credentials: Credentials | None = None
) -> Table:
    """Returns a table of a server. It creates none: a `NotFoundError` lists the names there are.

    Args:
        address: `HOST:PORT`, of the server's gRPC.
        name: The table's.
        timeout_ms: The deadline of each call. A negative one is no limit.
        credentials: If the server needs a token or TLS.
    """
    name = _checks.table_name("name", name)
    view = Place(address, timeout_ms, credentials).client().connect(name.encode())
    return Table._of(lambda: (view, None))


def _load_save(path: str, name: str | None, disk: Any) -> tuple[Any, None]:
    with _progress.of_files(f"Loading {path}"):
        view = kernels.View.of_save(os.fsencode(path), disk)
    if name not in (None, view.name):
        raise NotFoundError(f"{path} has no table {name!r}. It has {view.name!r}.")
    return view, None

"""Paths in TensorFlow's file systems."""

import os
import re
from pathlib import Path
from typing import Any

from carls_lite import _checks
from carls_lite._native import kernels

# What CARLS calls the two files of a saved table.
META_FILE = "embedding_store_meta_data.pbtxt"
DATA_FILE = "table.carls"


def checked(name: str, value: Any, *, takes_bytes: bool = True) -> str:
    if not isinstance(value, str | os.PathLike) and not (takes_bytes and isinstance(value, bytes)):
        raise _checks.wrong_type(name, value, "a path")
    if not (path := os.fsdecode(value)):
        raise ValueError(f"{name} is '', but must be a path.")
    return path


def local_path(path: str) -> Path | None:
    """Returns the path for the system's own calls, or `None` in another file system."""
    url = re.fullmatch(r"([A-Za-z][\w+.-]*)://[^/]*(.*)", path, re.DOTALL)
    if url is None:
        return Path(path)
    if url[1] != "file":
        return None
    # As in TensorFlow, what follows the two slashes is a host, and is passed over.
    if not url[2]:
        raise ValueError(f"{path!r} names a host but no path. Write file:///PATH, or a plain path.")
    return Path(url[2])


def for_rows(name: str, directory: Any, max_memory: int | str | None) -> tuple[bytes, int]:
    """Checks the two options of rows on disk. Without a directory, it returns an empty path."""
    limit = 0 if max_memory is None else _checks.size("max_memory", max_memory)
    if directory is None:
        return b"", limit
    if not limit:
        raise ValueError(f"{name} is {directory!r}, but there is no max_memory.")
    if (local := local_path(checked(name, directory))) is None:
        raise ValueError(f"{name} is {directory!r}, but must be a directory of this machine.")
    return os.fsencode(local.absolute()), limit


def readers_disk(name: str, directory: Any, max_memory: int | str | None) -> Any:
    """Returns the kernels' `Disk`, by default in the user's cache, or `None` without a limit."""
    path, limit = for_rows(name, directory, max_memory)
    if not limit:
        return None
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return kernels.Disk(path or os.fsencode(os.path.abspath(f"{cache}/carls-ops")), limit)


def is_directory(path: str) -> bool:
    return bool(kernels.is_directory(os.fsencode(path)))


def names_in(directory: str) -> list[str]:
    """Returns none if it is not there."""
    try:
        if local := local_path(directory):
            return os.listdir(local)
        found = kernels.list_directory(os.fsencode(directory))
    except FileNotFoundError:
        return []
    return [os.fsdecode(name).strip("/") for name in found]


def files_under(directory: str) -> list[str]:
    files = []
    for name in sorted(names_in(directory)):
        path = os.path.join(directory, name)
        files += files_under(path) if is_directory(path) else [path]
    return files

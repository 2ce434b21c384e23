"""A folder of files, on a file system or in an object store."""

import contextlib
import contextvars
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

from carls_lite import _paths
from carls_lite._errors import with_code
from carls_lite._native import kernels

RETRIES = {"max_retries": 7, "retry_timeout": timedelta(seconds=30)}
_RANGE_BYTES, _RANGES_AT_ONCE = 8 << 20, 4
_spool: contextvars.ContextVar[Path | None] = contextvars.ContextVar("spool", default=None)


def is_in_bucket(path: str) -> bool:
    return bool(re.match(r"(s3|gs)://", path))


def folder_at(path: str) -> "Folder":
    return Bucket(path) if is_in_bucket(path) else Folder(path)


class Folder:
    """One that the kernels read and write themselves. A missing file is a `NotFoundError`."""

    # Whether a file must be copied whole before any of it can be read.
    is_spooled = False

    def __init__(self, path: str) -> None:
        local = _paths.local_path(path)
        # The process may move to another directory later.
        self.local = local and local.absolute()
        self.path = str(self.local or path.rstrip("/"))

    def path_of(self, name: str) -> bytes:
        return os.fsencode(f"{self.path}/{name}")

    def names(self, inner: str = "") -> list[str]:
        return _paths.names_in(f"{self.path}/{inner}" if inner else self.path)

    def sizes(self, names: list[str]) -> dict[str, int]:
        """Leaves out those that are missing."""
        sizes = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes[name] = kernels.file_size(self.path_of(name))
        return sizes

    def stamp(self, name: str) -> object:
        """Returns what changes whenever the file does."""
        status = os.stat(self.path_of(name))
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read(self, name: str) -> bytes:
        return kernels.read_file(self.path_of(name))

    def write(self, name: str, data: bytes) -> None:
        """Replaces the file whole or not at all."""
        kernels.write_file(self.path_of(name), data)

    def create(self, name: str, data: bytes) -> bool:
        """The same, unless the file exists. Returns whether it did not."""
        if is_new := not kernels.exists(self.path_of(name)):
            self.write(name, data)
        return is_new

    def remove(self, name: str) -> None:
        kernels.remove_file(self.path_of(name))

    def spooling(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which the paths of `to_read` and `to_write` are good."""
        return contextlib.nullcontext()

    def to_read(self, name: str) -> bytes:
        return self.path_of(name)

    def to_write(self, name: str) -> bytes:
        return self.path_of(name)

    def publish(self, name: str) -> None:
        """Comes once the path of `to_write` has been written."""


class Bucket(Folder):
    """The kernels get local copies, so that nothing waits for the network under a table's lock."""

    is_spooled = True

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._stores: dict[int, Any] = {}  # By process, since a fork must not share connections.

    @contextlib.contextmanager
    def _store(self, name: str) -> Iterator[Any]:
        from obstore import exceptions, store  # Most programs never need it.

        try:
            if os.getpid() not in self._stores:
                self._stores[os.getpid()] = store.from_url(self.path, retry_config=RETRIES)  # type: ignore[call-overload]
            yield self._stores[os.getpid()]
        except (FileNotFoundError, exceptions.BaseError) as error:
            code = {
                FileNotFoundError: "NOT_FOUND",
                exceptions.AlreadyExistsError: "ALREADY_EXISTS",
                exceptions.PermissionDeniedError: "PERMISSION_DENIED",
                exceptions.UnauthenticatedError: "PERMISSION_DENIED",
            }.get(type(error), "UNAVAILABLE")
            cause = " ".join(str(error).partition("\n\nDebug source")[0].split())
            raise with_code(code, f"Could not use {self.path}/{name}: {cause}") from None

    def _listing(self, inner: str = "") -> dict[str, int]:
        with self._store(inner) as store:
            found = store.list_with_delimiter(inner or None)["objects"]
        return {own["path"].rpartition("/")[2]: own["size"] for own in found}

    def names(self, inner: str = "") -> list[str]:
        return list(self._listing(inner))

    def sizes(self, names: list[str]) -> dict[str, int]:
        listing = self._listing() if names else {}
        return {name: listing[name] for name in names if name in listing}

    def stamp(self, name: str) -> object:
        with self._store(name) as store:
            return store.head(name)["e_tag"]

    def read(self, name: str) -> bytes:
        with self._store(name) as store:
            return bytes(store.get(name).bytes())

    def write(self, name: str, data: bytes) -> None:
        with self._store(name) as store:
            store.put(name, data)

    def create(self, name: str, data: bytes) -> bool:
        try:
            with self._store(name) as store:
                store.put(name, data, mode="create")
        except OSError as error:
            if getattr(error, "code", "") != "ALREADY_EXISTS":
                raise
            return self.read(name) == data  # A request that is sent again may meet its own file.
        return True

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._store(name) as store:
            store.delete(name)

    @contextlib.contextmanager
    def spooling(self) -> Iterator[None]:
        if _spool.get():
            yield
            return
        with tempfile.TemporaryDirectory(prefix="carls-") as spool:
            token = _spool.set(Path(spool))
            try:
                yield
            except (OSError, ValueError) as error:
                if getattr(error, "code", "DATA_LOSS") == "DATA_LOSS" and len(error.args) == 1:
                    error.args = (str(error).replace(spool, self.path),)
                raise
            finally:
                _spool.reset(token)

    def to_write(self, name: str) -> bytes:
        return os.fsencode(f"{_spool.get()}/{name}")

    def to_read(self, name: str) -> bytes:
        if os.path.exists(path := self.to_write(name)):
            return path
        with self._store(name) as store, open(path + b".part", "wb") as file:

            def fetch(start: int) -> None:
                part = store.get_range(name, start=start, length=min(_RANGE_BYTES, size - start))
                os.pwrite(file.fileno(), part, start)

            size = store.head(name)["size"]
            with ThreadPoolExecutor(_RANGES_AT_ONCE) as pool:
                list(pool.map(fetch, range(0, size, _RANGE_BYTES)))
        os.rename(path + b".part", path)
        return path

    def publish(self, name: str) -> None:
        if (path := Path(os.fsdecode(self.to_write(name)))).exists():
            # S3 takes 10,000 parts.
            part_bytes = max(_RANGE_BYTES, path.stat().st_size // 9000)
            with self._store(name) as store:
                store.put(name, path, chunk_size=part_bytes, max_concurrency=_RANGES_AT_ONCE)

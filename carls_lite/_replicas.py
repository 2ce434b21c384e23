"""Read-only copies of an archive's tables, which take only the changes of each version."""

import base64
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from carls_lite import _progress
from carls_lite._archive import Directory, File, Saved, Version
from carls_lite._errors import DataLossError, NotFoundError
from carls_lite._native import kernels

_Result = TypeVar("_Result")


class _Replica(NamedTuple):
    view: Any
    saved: Saved | None  # None if its changes were cut short.


class _Switches:
    """Lets several reads see one version, though a switch does not wait for them as a rule."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._count = 0
        self._holding = 0

    @contextlib.contextmanager
    def switch(self) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: not self._holding)
            self._count += 1
            yield

    def between(self, read: Callable[[], _Result]) -> _Result:
        """Calls `read`. If a switch came meanwhile, it calls it again and holds the next off."""
        with self._condition:
            count = self._count
        try:
            result = read()
            if self._count == count:
                return result
        except (ValueError, TypeError, NotFoundError):
            if self._count == count:
                raise
        with self._condition:
            self._holding += 1
        try:
            return read()
        finally:
            with self._condition:
                self._holding -= 1
                self._condition.notify_all()


class Replicas:
    """Of the tables with these `names`, or of all. Safe to call from many threads."""

    def __init__(self, directory: Directory, names: list[str] | None = None) -> None:
        self.directory = directory
        self.switches = _Switches()
        self._version: Version | None = None
        self._names = names
        self._held: dict[str, _Replica] = {}
        # By process: a fork may have copied the lock while another thread held it.
        self._locks: dict[int, threading.Lock] = {}

    @property
    def version(self) -> int:
        return self._version.number if self._version else 0

    @property
    def views(self) -> list[Any]:
        return [replica.view for replica in self._held.values()]

    def read_latest(self) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            while True:
                number = latest(self.directory)
                try:
                    return self.read(number)
                except DataLossError:
                    if latest(self.directory) == number:  # Else the writer has just dropped it.
                        raise

    def read(self, number: int, server: Any = None) -> None:
        """Reads all files, and only then changes the tables, also those of `server`."""
        if (version := self.directory.read(number)) == self._version:
            return
        for name in set(self._names or ()) - version.tables.keys():
            raise NotFoundError(
                f"Version {number} of {self.directory.path} has no table {name!r}. It has "
                f"{', '.join(map(repr, version.tables))}."
            )
        held, changes = {}, []
        try:
            with _progress.of_files(f"Loading {self.directory.path}"):
                for name in self._names or version.tables:
                    files = self._changes(name, saved := version.tables[name])
                    view = self._whole(name, saved) if files is None else self._held[name].view
                    changes += [self._change(view, file) for file in files or ()]
                    held[name] = _Replica(view, saved)
        except NotFoundError as error:
            raise DataLossError(str(error)) from None
        self._held = {name: _Replica(view, None) for name, (view, _) in self._held.items()}
        if server is None:
            kernels.apply_changes(changes)
        else:
            with self.switches.switch():
                server.mirror([replica.view for replica in held.values()], changes)
        self._held, self._version = held, version

    def _changes(self, name: str, saved: Saved) -> list[File] | None:
        """Returns the files that lead on from what is held, if any do."""
        before = self._held[name].saved if name in self._held else None
        if before is None or before.config != saved.config:
            return None
        if before == saved:
            return []
        if len(before.shards) == len(saved.shards) == 1:
            (old,), (new,) = before.shards, saved.shards
            return new[len(old) :] if new[: len(old)] == old else None
        return None

    def _change(self, view: Any, file: File) -> Any:
        self.directory.check_present([file])
        return kernels.Change(view, self.directory.path_of(file.name), file.mark)

    def _whole(self, name: str, saved: Saved) -> Any:
        self.directory.check([file for files in saved.shards for file in files], verify=False)
        paths = [[self.directory.path_of(file.name) for file in files] for files in saved.shards]
        return kernels.View.of_version(name, base64.b64decode(saved.config), paths)


def latest(directory: Directory) -> int:
    if not (numbers := directory.numbers()):
        raise NotFoundError(f"{directory.path} is a directory, but holds no version of an archive.")
    return numbers[-1]

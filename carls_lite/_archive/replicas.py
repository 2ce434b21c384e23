"""Read-only copies of an archive's tables, for a server or for `open`."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from carls_lite._archive.directory import Directory
from carls_lite._archive.reading import Missing, Reader
from carls_lite._archive.versions import GENERATED_NAME, Version, files_of, listed
from carls_lite._errors import NotFoundError
from carls_lite._native import kernels

_Result = TypeVar("_Result")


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


class Replicas(Reader):
    """Of all its tables. Once it has a `server`, that holds just those."""

    _NO_SUCH_TABLE = NotFoundError

    def __init__(self, directory: Directory) -> None:
        super().__init__(directory)
        self.server: Any = None
        self.switches = _Switches()
        self.views: dict[str, Any] = {}

    def _wanted(self, version: Version) -> dict[str, int]:
        return dict.fromkeys(version.tables, 1)

    def _take(self, version: Version, missing: Missing) -> None:
        """Reads all files, and only then changes the tables."""
        views, changes = {}, []
        for name, shards in missing.items():
            if shards == (saved := version.tables[name]).shards:
                paths = list(map(self.directory.paths_of, shards))
                views[name] = kernels.View.of_version(name, saved.config, paths)
                continue
            views[name] = self.views[name]
            for file, _, mark in files_of(shards):
                changes.append(kernels.Change(views[name], self.directory.path_of(file), mark))
        self._held = {}
        if self.server is None:
            kernels.apply_changes(changes)
        else:
            with self.switches.switch():
                self.server.mirror(list(views.values()), changes)
        self.views = views


class Replica(Replicas):
    """Of one table, at the latest version or at one for good. Safe to call from many threads."""

    def __init__(self, directory: Directory, name: str | None, version: int | None) -> None:
        super().__init__(directory)
        self._name = name
        self._pinned = version
        # By process: a fork may have copied the lock while another thread held it.
        self._locks: dict[int, threading.Lock] = {}

    def load(self) -> tuple[Any, int]:
        """Returns the table's view, and its version."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._pinned is None or not self.version:
                self.go_to(self._pinned)
            (view,) = self.views.values()
            return view, self.version

    def _wanted(self, version: Version) -> dict[str, int]:
        # It never turns into another table, but an unnamed one is named anew when it is remade.
        kept = next(itertools.filterfalse(GENERATED_NAME.fullmatch, self._names), None)
        if name := self._name or kept or self._name_of_lone(version):
            return {name: 1}
        raise ValueError(
            f"table is None, but {self.directory.path} has several: {listed(version.tables)}."
        )

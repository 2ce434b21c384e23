"""Read-only copies of an archive's tables, for a server or for `open`."""

import itertools
import operator
import os
import threading
from typing import Any

from carls_lite._archive.directory import Directory
from carls_lite._archive.reading import Missing, Reader
from carls_lite._archive.versions import GENERATED_NAME, File, Saved, Version, listed
from carls_lite._errors import NotFoundError
from carls_lite._native import kernels


class Replicas(Reader):
    """Of all its tables."""

    _NO_SUCH_TABLE = NotFoundError

    def __init__(self, directory: Directory, disk: Any) -> None:
        super().__init__(directory)
        self.disk = disk
        self.views: dict[str, Any] = {}

    def _wanted(self, version: Version) -> dict[str, int]:
        return {name: len(saved.shards) for name, saved in version.tables.items()}

    def _take(self, version: Version, missing: Missing) -> None:
        """Reads all files, and only then changes the tables."""
        views, changes = {}, []
        for name, shards in missing.items():
            if self._loads_anew(saved := version.tables[name], shards):
                paths = list(map(self.directory.paths_of, saved.shards))
                views[name] = kernels.View.of_version(name, saved.config, paths, self.disk)
                continue
            views[name] = view = self.views[name]
            for shard, files in enumerate(shards):
                for file, path in zip(files, self.directory.paths_of(files), strict=True):
                    changes.append(kernels.Change(view, path, file.mark, shard, len(shards)))
        self._install(version, views, changes)

    def _loads_anew(self, saved: Saved, missing: list[list[File]]) -> bool:
        return any(map(operator.eq, missing, saved.shards))

    def _install(self, version: Version, views: dict[str, Any], changes: list[Any]) -> None:
        self._held = {}
        kernels.apply_changes(changes)
        self.views = views


class Replica(Replicas):
    """Of one table, at the latest version, a label's, or one for good. Many threads may call it."""

    def __init__(
        self, directory: Directory, name: str | None, version: int | str | None, disk: Any = None
    ) -> None:
        super().__init__(directory, disk)
        self._name = name
        self._asked = version
        # By process: a fork may have copied the lock while another thread held it.
        self._locks: dict[int, threading.Lock] = {}

    def load(self) -> tuple[Any, int]:
        """Returns the table's view, and its version."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._asked != self.version or not self.version:
                self.go_to(self._asked)
            (view,) = self.views.values()
            return view, self.version

    def _wanted(self, version: Version) -> dict[str, int]:
        # It never turns into another table, but an unnamed one is named anew when it is remade.
        kept = next(itertools.filterfalse(GENERATED_NAME.fullmatch, self._names), None)
        if name := self._name or kept or self._name_of_lone(version):
            return {name: len(version.tables[name].shards) if name in version.tables else 1}
        raise ValueError(
            f"table is None, but {self.directory.path} has several: {listed(version.tables)}."
        )

"""Read-only copies of an archive's tables, which take only the changes of each version."""

import base64
import os
import threading
from typing import Any, NamedTuple

from carls_lite import _progress
from carls_lite._archive import Directory, File, Saved
from carls_lite._errors import DataLossError, Error, NotFoundError
from carls_lite._native import kernels


class _Replica(NamedTuple):
    view: Any
    saved: Saved


class Replicas:
    """Of the tables with these `names`, or of all. Safe to call from many threads."""

    def __init__(self, directory: Directory, names: list[str] | None = None) -> None:
        self.directory = directory
        self.version = 0
        self._names = names
        self._held: dict[str, _Replica] = {}
        # By process: a fork may have copied the lock while another thread held it.
        self._locks: dict[int, threading.Lock] = {}

    @property
    def views(self) -> list[Any]:
        return [replica.view for replica in self._held.values()]

    def read_latest(self) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            while (number := latest(self.directory)) != self.version:
                try:
                    return self.read(number)
                except DataLossError:
                    if latest(self.directory) == number:  # Else the writer has just dropped it.
                        raise

    def read(self, number: int) -> None:
        """If a file is damaged, no table changes."""
        tables = self.directory.read(number).tables
        for name in set(self._names or ()) - tables.keys():
            raise NotFoundError(
                f"Version {number} of {self.directory.path} has no table {name!r}. It has "
                f"{', '.join(map(repr, tables))}."
            )
        wanted = {name: tables[name] for name in self._names or tables}
        try:
            with _progress.of_files(f"Loading {self.directory.path}"):
                self._held = self._brought_to(wanted)
        except NotFoundError as error:
            raise DataLossError(str(error)) from None
        self.version = number

    def _brought_to(self, wanted: dict[str, Saved]) -> dict[str, _Replica]:
        changes = {name: self._changes(name, saved) for name, saved in wanted.items()}
        views = {name: self._whole(name, wanted[name]) for name in wanted if changes[name] is None}
        steps = [file for files in changes.values() for file in files or ()]
        # A single step changes nothing if it fails. Of several, none may start before all can.
        self._check(steps, verify=len(steps) > 1)
        for name, files in changes.items():
            if files is not None:
                views[name] = self._advanced(name, wanted[name], files)
        return {name: _Replica(views[name], saved) for name, saved in wanted.items()}

    def _changes(self, name: str, saved: Saved) -> list[File] | None:
        """Returns the files that lead on from what is held, if any do."""
        if name not in self._held or (before := self._held[name].saved).config != saved.config:
            return None
        if before == saved:
            return []
        if len(before.shards) == len(saved.shards) == 1:
            (old,), (new,) = before.shards, saved.shards
            return new[len(old) :] if new[: len(old)] == old else None
        return None

    def _advanced(self, name: str, saved: Saved, files: list[File]) -> Any:
        view = self._held[name].view
        try:
            for file in files:
                view.advance(self.directory.path_of(file.name))
        except Error as error:
            if error.code != "FAILED_PRECONDITION":
                raise
            return self._whole(name, saved)  # An earlier read was cut short between its steps.
        return view

    def _whole(self, name: str, saved: Saved) -> Any:
        self._check([file for files in saved.shards for file in files], verify=False)
        paths = [[self.directory.path_of(file.name) for file in files] for files in saved.shards]
        return kernels.View.of_version(name, base64.b64decode(saved.config), paths)

    def _check(self, files: list[File], verify: bool) -> None:
        self.directory.check_present(files)
        for file in files:
            kernels.check_file(self.directory.path_of(file.name), file.mark, verify)


def latest(directory: Directory) -> int:
    if not (numbers := directory.numbers()):
        raise NotFoundError(f"{directory.path} is a directory, but holds no version of an archive.")
    return numbers[-1]

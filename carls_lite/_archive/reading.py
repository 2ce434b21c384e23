"""Works out what tables must read to reach a version."""

import abc
from collections.abc import Callable
from typing import TypeVar

from carls_lite import _progress
from carls_lite._archive.directory import Directory
from carls_lite._archive.versions import File, Saved, Version, files_of, listed
from carls_lite._errors import DataLossError, NotFoundError

# The files that each shard of each table has yet to read.
Missing = dict[str, list[list[File]]]
_Result = TypeVar("_Result")


def at_latest(directory: Directory, read: Callable[[int], _Result]) -> _Result:
    """Calls `read` with the latest number or 0, and again if the writer drops that meanwhile."""
    number = directory.latest()
    while True:
        try:
            return read(number)
        except DataLossError:
            if number == (number := directory.latest()):
                raise


class Reader(abc.ABC):
    """Remembers the last version that it read, and then reads only the changes to that."""

    _NO_SUCH_TABLE: type[Exception]

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self._version: Version | None = None
        self._names: list[str] = []
        # `_take` empties it before any change that may be cut short.
        self._held: dict[str, Saved] = {}

    @abc.abstractmethod
    def _wanted(self, version: Version) -> dict[str, int]:
        """Returns the names of the tables to read, and in how many shards it holds each."""

    @abc.abstractmethod
    def _take(self, version: Version, missing: Missing) -> None:
        """Brings the tables to that version. A damaged file must change none."""

    @property
    def version(self) -> int:
        return self._version.number if self._version else 0

    def go_to(self, version: int | str | None) -> None:
        """Reads the version that a user has asked for, by default the latest."""
        if version is None:
            return at_latest(self.directory, self.read)
        return self.read(self.directory.resolve(version))

    def read(self, number: int) -> None:
        if not number:
            raise NotFoundError(f"The archive {self.directory.path} has no version.")
        version = self.directory.read(number)
        try:
            self._read(version)
        except DataLossError:
            if (compacted := self.directory.read(number)) == version:
                raise
            self._read(compacted)

    def _read(self, version: Version) -> None:
        if self._held and version == self._version:
            return
        missing = {}
        for name, shards in self._wanted(version).items():
            if name not in version.tables:
                raise self._NO_SUCH_TABLE(
                    f"Version {version.number} of {self.directory.path} has no table {name!r}. "
                    f"It has {listed(version.tables)}."
                )
            missing[name] = _missing(self._held.get(name), version.tables[name], shards)
            self.directory.check(files_of(missing[name]), verify=False)
        try:
            with (
                _progress.of_files(f"Loading {self.directory.path}"),
                self.directory.folder.spooling(),
            ):
                self._take(version, missing)
        except NotFoundError as error:  # The writer has just dropped that version.
            raise DataLossError(str(error)) from None
        self._version, self._names = version, list(missing)
        self._held = {name: version.tables[name] for name in missing}

    def _name_of_lone(self, version: Version, own: str | None = None) -> str | None:
        """A table that was not asked for by name takes its last, its namesake, or the only one."""
        names = [*self._names, own] if own else self._names
        only = list(version.tables) if len(version.tables) == 1 else []
        found = [name for name in (*names, *only) if name in version.tables]
        return next(iter(found + names), None)


def _missing(held: Saved | None, saved: Saved, shards: int) -> list[list[File]]:
    if not held or len(held.shards) != len(saved.shards):
        return saved.shards
    # By marks, which compacting keeps.
    missing = []
    for old, new in zip(held.shards, saved.shards, strict=True):
        marks = [file.mark for file in new]
        missing.append(new[marks.index(old[-1].mark) + 1 :] if old[-1].mark in marks else new)
    # Changes go by row numbers, which only a table with just that shard's rows has.
    return missing if len(saved.shards) == shards or not any(missing) else saved.shards

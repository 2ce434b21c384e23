"""Reads the files of an archive. docs/file-format.md defines them."""

import dataclasses
import json
import os
import re
import zlib
from typing import Any, NamedTuple

from carls_lite import _paths
from carls_lite._errors import DataLossError, NotFoundError, with_code
from carls_lite._native import kernels

FORMAT = 1
FIRST_SAVE = "FIRST-SAVE"
MANIFEST = re.compile(r"version-([1-9][0-9]{0,17})\.json")
ROWS = re.compile(r"([1-9][0-9]{0,17})-[0-9]+-[0-9]+-[0-9a-f]+\.carls")


class File(NamedTuple):
    name: str
    size: int
    mark: int  # Names the state that it leads to.


class Saved(NamedTuple):
    """A table in a version. Each shard has a whole save, and then those of its changes."""

    config: str
    shards: list[list[File]]


@dataclasses.dataclass(frozen=True)
class Version:
    number: int
    writer: str
    optimizer_state: bool
    tables: dict[str, Saved]
    origins: dict[str, list[int]]  # See carls_ops/_archive/descent.py.

    def files(self) -> list[File]:
        return [file for saved in self.tables.values() for shard in saved.shards for file in shard]


class Directory:
    def __init__(self, path: str) -> None:
        local = _paths.local_path(path)
        # The process may move to another directory later.
        self._local = local and local.absolute()
        self.path = str(self._local or path.rstrip("/"))

    def path_of(self, name: str) -> bytes:
        return os.fsencode(f"{self.path}/{name}")

    def _manifest(self, number: int) -> bytes:
        return self.path_of(f"version-{number}.json")

    def numbers(self) -> list[int]:
        """Returns those of all versions, rising, whether or not they are whole."""
        return sorted(
            int(found[1]) for found in map(MANIFEST.fullmatch, _paths.names_in(self.path)) if found
        )

    def has_lost_versions(self) -> bool:
        """Whether it has tables' files but no version, and not because a first save is undone."""
        names = _paths.names_in(self.path)
        if any(map(MANIFEST.fullmatch, names)):
            return False
        numbers = {int(found[1]) for found in map(ROWS.fullmatch, names) if found}
        return bool(numbers - {1} if FIRST_SAVE in names else numbers)

    def latest(self) -> tuple[int, bytes]:
        """Returns its number, or 0, and what tells it from that number in any other archive."""
        while number := max(self.numbers(), default=0):
            try:
                return number, self._text_of(number)
            except DataLossError:
                if max(self.numbers(), default=0) == number:  # Else the writer has just dropped it.
                    raise
        return 0, b""

    def _text_of(self, number: int) -> bytes:
        try:
            return kernels.read_file(self._manifest(number))
        except NotFoundError:
            raise DataLossError(f"{os.fsdecode(self._manifest(number))} is missing.") from None

    def read(self, number: int) -> Version:
        path, text = self._manifest(number), self._text_of(number)
        try:
            found = json.loads(text)
            if not isinstance(found["format"], int):
                raise ValueError(f"its format is {found['format']!r}, not a whole number")
            if found["format"] > FORMAT:
                raise with_code(
                    "UNIMPLEMENTED",
                    f"{os.fsdecode(path)} has format version {found['format']}, which is newer "
                    f"than version {FORMAT} that this release reads. Upgrade carls-ops.",
                )
            if found.pop("checksum") != checksum(found) or found["number"] != number:
                raise ValueError("it fails its checksum")
            tables = {
                name: Saved(config, [[File(*file) for file in shard] for shard in shards])
                for name, (config, shards) in found["tables"].items()
            }
            # Where a version names no origin, the mark of the table's first file stands for one.
            origins = {name: [saved.shards[0][0].mark] for name, saved in tables.items()}
            origins |= found.get("origins", {})
            version = Version(number, found["writer"], found["optimizer_state"], tables, origins)
            if not all(ROWS.fullmatch(file.name) for file in version.files()):
                raise ValueError("it names a file that is not an archive's")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DataLossError(f"{os.fsdecode(path)} is damaged: {error}.") from None
        return version

    def check_present(self, files: list[File]) -> None:
        for name, size, _ in files:
            path = self.path_of(name)
            try:
                found = kernels.file_size(path)
            except NotFoundError:
                raise DataLossError(f"{os.fsdecode(path)} is missing.") from None
            if found != size:
                raise DataLossError(f"{os.fsdecode(path)} has {found} bytes, not {size}.")

    def check(self, files: list[File], verify: bool) -> None:
        """Raises unless they are those files. With `verify` it reads them to their ends."""
        self.check_present(files)
        for name, _, mark in files:
            try:
                kernels.check_file(self.path_of(name), mark, verify)
            except NotFoundError as error:  # The writer has just dropped it.
                raise DataLossError(str(error)) from None


def checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())

"""A version's list of tables and files. docs/file-format.md defines it."""

import base64
import json
import os
import re
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from carls_lite._errors import DataLossError, with_code

FORMAT = 1
# The name of a file that a version lists. It starts with the version that wrote it.
LISTED = re.compile(r"([1-9][0-9]{0,17})-(?:[0-9]+-[0-9]+-[0-9a-f]+\.carls|[0-9a-f]+\.zip)")

# That of a table that was given none.
GENERATED_NAME = re.compile(r"table_[0-9]+")


class File(NamedTuple):
    name: str
    size: int
    mark: int  # Names the state that a table's file leads to, or is another's hash.


class Saved(NamedTuple):
    """A table in a version. Each shard has a whole save, and then those of its changes."""

    config: bytes
    shards: list[list[File]]
    origins: list[int]  # See descent.py.
    has_optimizer: bool


class Version(NamedTuple):
    number: int
    writer: str
    optimizer_state: bool
    tables: dict[str, Saved]
    variables: File | None
    endpoints: dict[str, File]
    saved_at: float | None  # In Unix seconds.

    def parts(self) -> list[File]:
        return [*filter(None, [self.variables]), *self.endpoints.values()]

    def files(self) -> list[File]:
        rows = [file for saved in self.tables.values() for file in files_of(saved.shards)]
        return rows + self.parts()

    def has_state(self, name: str) -> bool:
        return self.optimizer_state and self.tables[name].has_optimizer

    def text(self) -> bytes:
        tables = self.tables.items()
        contents = {"format": FORMAT, **self._asdict()} | {
            "tables": {name: [base64.b64encode(t.config).decode(), t.shards] for name, t in tables},
            "origins": {name: saved.origins for name, saved in tables},
            "no_optimizer": [name for name, saved in tables if not saved.has_optimizer],
        }
        return json.dumps(contents | {"checksum": checksum(contents)}).encode()


def parse(text: bytes, number: int, path: str) -> Version:
    try:
        found = json.loads(text)
        if not isinstance(found["format"], int):
            raise ValueError(f"its format is {found['format']!r}, not a whole number")
        if found["format"] > FORMAT:
            raise with_code(
                "UNIMPLEMENTED",
                f"{path} has format version {found['format']}, which is newer than version "
                f"{FORMAT} that this release reads. Upgrade carls-ops.",
            )
        if found.pop("checksum") != checksum(found) or found["number"] != number:
            raise ValueError("it fails its checksum")
        tables = {name: _parse_table(found, name) for name in found["tables"]}
        variables = found.get("variables") and File(*found["variables"])
        endpoints = {name: File(*file) for name, file in found.get("endpoints", {}).items()}
        facts = number, found["writer"], found["optimizer_state"]
        version = Version(*facts, tables, variables, endpoints, found.get("saved_at"))
        if not all(LISTED.fullmatch(file.name) for file in version.files()):
            raise ValueError("it names a file that is not an archive's")
        return version
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataLossError(f"{path} is damaged: {error}.") from None


def _parse_table(found: dict[str, Any], name: str) -> Saved:
    config, lists = found["tables"][name]
    shards = [[File(*file) for file in files] for files in lists]
    # Where a version names no origin, the mark of the table's first file stands for one.
    origins = found.get("origins", {}).get(name, [shards[0][0].mark])
    has_optimizer = name not in found.get("no_optimizer", ())
    return Saved(base64.b64decode(config), shards, origins, has_optimizer)


def checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def files_of(shards: list[list[File]]) -> list[File]:
    return [file for files in shards for file in files]


def new_number() -> int:
    """Returns a random mark or origin, which is above 0."""
    return 1 + int.from_bytes(os.urandom(8), "little") % (2**63 - 1)


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))

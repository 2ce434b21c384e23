"""The files of an archive. docs/file-format.md defines them."""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from carls_ops import _files
from carls_ops._native import ops

_FORMAT = 1
_MANIFEST = re.compile(r"version-([1-9][0-9]{0,17})\.json")
_ROWS = re.compile(r"([1-9][0-9]{0,17})-[0-9]+-[0-9]+-[0-9a-f]+\.carls")
_TEMPORARY = re.compile(r"carls-[0-9a-f]+\.tmp")
# Other file systems have no locks of their own.
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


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

    def files(self) -> list[File]:
        return [file for saved in self.tables.values() for shard in saved.shards for file in shard]


def data_loss(message: str) -> tf.errors.DataLossError:
    return tf.errors.DataLossError(None, None, message)


def refusal(message: str) -> tf.errors.FailedPreconditionError:
    return tf.errors.FailedPreconditionError(None, None, message)


def rows_name(version: int, table: int, shard: int, mark: int) -> str:
    return f"{version}-{table}-{shard}-{mark:x}.carls"


class Directory:
    def __init__(self, path: str) -> None:
        local = _files.local_path(path)
        # The process may move to another directory later.
        self._local = local and local.absolute()
        self.path = str(self._local or path.rstrip("/"))

    def path_of(self, name: str) -> bytes:
        return os.fsencode(f"{self.path}/{name}")

    def _manifest(self, number: int) -> bytes:
        return self.path_of(f"version-{number}.json")

    def _names(self) -> list[str]:
        try:
            if self._local:  # TensorFlow cannot list a name that is not UTF-8.
                return os.listdir(self._local)
            return [name.strip("/") for name in tf.io.gfile.listdir(self.path)]
        except (FileNotFoundError, tf.errors.NotFoundError):
            return []

    def numbers(self) -> list[int]:
        """Returns those of all versions, rising, whether or not they are whole."""
        return sorted(int(found[1]) for found in map(_MANIFEST.fullmatch, self._names()) if found)

    def read(self, number: int) -> Version:
        path = self._manifest(number)
        try:
            found = json.loads(tf.io.read_file(path).numpy())
            if not isinstance(found["format"], int):
                raise ValueError(f"its format is {found['format']!r}, not a whole number")
            if found["format"] > _FORMAT:
                raise tf.errors.UnimplementedError(
                    None,
                    None,
                    f"{os.fsdecode(path)} has format version {found['format']}, which is newer "
                    f"than version {_FORMAT} that this release reads. Upgrade carls-ops.",
                )
            if found.pop("checksum") != _checksum(found) or found["number"] != number:
                raise ValueError("it fails its checksum")
            tables = {
                name: Saved(config, [[File(*file) for file in shard] for shard in shards])
                for name, (config, shards) in found["tables"].items()
            }
            version = Version(number, found["writer"], found["optimizer_state"], tables)
            if not all(_ROWS.fullmatch(file.name) for file in version.files()):
                raise ValueError("it names a file that is not an archive's")
        except tf.errors.NotFoundError:
            raise data_loss(f"{os.fsdecode(path)} is missing.") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise data_loss(f"{os.fsdecode(path)} is damaged: {error}.") from None
        return version

    def check_present(self, files: list[File]) -> None:
        for name, size, _ in files:
            path = self.path_of(name)
            try:
                found = tf.io.gfile.stat(path).length
            except tf.errors.NotFoundError:
                raise data_loss(f"{os.fsdecode(path)} is missing.") from None
            if found != size:
                raise data_loss(f"{os.fsdecode(path)} has {found} bytes, not {size}.")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Returns a block in which nobody else saves, as far as the file system can tell."""
        busy = refusal(f"Another writer is saving to the archive {self.path}.")
        tf.io.gfile.makedirs(os.fsencode(self.path))
        with contextlib.ExitStack() as held:
            if not _locks[self.path].acquire(blocking=False):
                raise busy
            held.callback(_locks[self.path].release)
            if self._local:
                file = held.enter_context((self._local / "LOCK").open("a"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise busy from None
            yield

    def commit(self, version: Version) -> None:
        """Makes a version exist, whose other files have been written."""
        if tf.io.gfile.exists(path := self._manifest(version.number)):
            raise refusal(f"Another writer has saved version {version.number} of {self.path}.")
        contents = {"format": _FORMAT, **dataclasses.asdict(version)}
        ops.carls_write_file(path, [json.dumps(contents | {"checksum": _checksum(contents)})])

    def tidy(self, keep: int | None) -> None:
        """Drops all but the last `keep` versions, and the files that none needs."""
        numbers = self.numbers()
        kept = numbers[-keep:] if keep else numbers
        for number in numbers[: len(numbers) - len(kept)]:
            tf.io.gfile.remove(self._manifest(number))
        needed = {file.name for number in kept for file in self.read(number).files()}
        for name in set(self._names()) - needed:
            rows = _ROWS.fullmatch(name)
            # Without a lock, the files of no version yet may be another writer's.
            is_old = rows and int(rows[1]) <= max(numbers, default=0)
            if is_old or (self._local and (rows or _TEMPORARY.fullmatch(name))):
                tf.io.gfile.remove(self.path_of(name))


def _checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())

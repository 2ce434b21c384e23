"""Writes and tidies the files of an archive. docs/file-format.md defines them."""

import contextlib
import dataclasses
import json
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator

import tensorflow as tf

from carls_lite import _archive, _paths
from carls_lite._archive import FIRST_SAVE, FORMAT, ROWS, Version, checksum
from carls_ops._base.errors import as_tensorflows
from carls_ops._base.native import kernels, ops

_TEMPORARY = re.compile(r"carls-[0-9a-f]+\.tmp")
# Other file systems have no locks of their own. By process, since a fork copies a lock as it is.
_locks: defaultdict[tuple[int, str], threading.Lock] = defaultdict(threading.Lock)


def data_loss(message: str) -> tf.errors.DataLossError:
    return tf.errors.DataLossError(None, None, message)


def refusal(message: str) -> tf.errors.FailedPreconditionError:
    return tf.errors.FailedPreconditionError(None, None, message)


def rows_name(version: int, table: int, shard: int, mark: int) -> str:
    return f"{version}-{table}-{shard}-{mark:x}.carls"


class Directory(_archive.Directory):
    numbers = as_tensorflows()(_archive.Directory.numbers)
    read = as_tensorflows()(_archive.Directory.read)
    check_present = as_tensorflows()(_archive.Directory.check_present)
    check = as_tensorflows()(_archive.Directory.check)
    latest = as_tensorflows()(_archive.Directory.latest)
    has_lost_versions = as_tensorflows()(_archive.Directory.has_lost_versions)

    def readable(self) -> Iterator[Version]:
        """Yields the versions whose lists of files are not damaged, the latest first."""
        for number in reversed(self.numbers()):
            try:
                yield self.read(number)
            except tf.errors.DataLossError:
                continue

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Returns a block in which nobody else saves, as far as the file system can tell."""
        busy = refusal(f"Another writer is saving to the archive {self.path}.")
        with contextlib.ExitStack() as held:
            if self._local:
                with as_tensorflows():
                    lock = kernels.DirectoryLock(os.fsencode(self.path))
                if not held.enter_context(contextlib.closing(lock)):
                    raise busy
            else:
                if not (lock := _locks[os.getpid(), self.path]).acquire(blocking=False):
                    raise busy
                held.callback(lock.release)
                tf.io.gfile.makedirs(os.fsencode(self.path))
            yield

    def begin(self) -> None:
        """Says that the files which follow are of a first save, in case that is killed."""
        ops.carls_write_file(self.path_of(FIRST_SAVE), [""])

    def commit(self, version: Version) -> None:
        """Makes a version exist, whose other files have been written."""
        if tf.io.gfile.exists(path := self._manifest(version.number)):
            raise refusal(f"Another writer has saved version {version.number} of {self.path}.")
        contents = {"format": FORMAT, **dataclasses.asdict(version)}
        ops.carls_write_file(path, [json.dumps(contents | {"checksum": checksum(contents)})])

    @as_tensorflows()
    def tidy(self, keep: int | None) -> None:
        """Drops all but the last `keep` versions, and the files that none needs."""
        numbers = self.numbers()
        if not numbers and self.has_lost_versions():
            return
        kept = numbers[-keep:] if keep else numbers
        for number in numbers[: len(numbers) - len(kept)]:
            tf.io.gfile.remove(self._manifest(number))
        needed = {file.name for number in kept for file in self.read(number).files()}
        names = set(_paths.names_in(self.path))
        for name in names - needed:
            rows = ROWS.fullmatch(name)
            # Without a lock, the files of no version yet may be another writer's.
            is_old = rows and int(rows[1]) <= max(numbers, default=0)
            if is_old or (self._local and (rows or _TEMPORARY.fullmatch(name))):
                tf.io.gfile.remove(self.path_of(name))
        if FIRST_SAVE in names and (numbers or self._local):
            tf.io.gfile.remove(self.path_of(FIRST_SAVE))

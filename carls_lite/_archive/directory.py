"""All access to the files of an archive. docs/file-format.md defines them."""

import contextlib
import math
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator

from carls_lite import _paths
from carls_lite._archive.versions import ROWS, File, Version, parse
from carls_lite._errors import DataLossError, NotFoundError, with_code
from carls_lite._native import kernels

MANIFEST = re.compile(r"version-([1-9][0-9]{0,17})\.json")
_FIRST_SAVE = "FIRST-SAVE"
_NOTE = re.compile(r"restored-([0-9]+)-(-?[0-9]+)")
_TEMPORARY = re.compile(r"carls-[0-9a-f]+\.tmp")
# Other file systems have no locks of their own. By process, since a fork copies a lock as it is.
_locks: defaultdict[tuple[int, str], threading.Lock] = defaultdict(threading.Lock)


def refusal(message: str) -> Exception:
    return with_code("FAILED_PRECONDITION", message)


class Directory:
    def __init__(self, path: str) -> None:
        local = _paths.local_path(path)
        # The process may move to another directory later.
        self._local = local and local.absolute()
        self.path = str(self._local or path.rstrip("/"))

    def path_of(self, name: str) -> bytes:
        return os.fsencode(f"{self.path}/{name}")

    def paths_of(self, files: list[File]) -> list[bytes]:
        return [self.path_of(file.name) for file in files]

    def _manifest(self, number: int) -> bytes:
        return self.path_of(f"version-{number}.json")

    def numbers(self) -> list[int]:
        """Returns those of all versions, rising, whether or not they are whole."""
        found = map(MANIFEST.fullmatch, _paths.names_in(self.path))
        return sorted(int(manifest[1]) for manifest in found if manifest)

    def latest(self) -> int:
        """Returns its number, or 0."""
        return max(self.numbers(), default=0)

    def has_lost_versions(self) -> bool:
        """Whether it has tables' files but no version, and not because a first save is undone."""
        names = _paths.names_in(self.path)
        if any(map(MANIFEST.fullmatch, names)):
            return False
        numbers = {int(found[1]) for found in map(ROWS.fullmatch, names) if found}
        return bool(numbers - {1} if _FIRST_SAVE in names else numbers)

    def text_of(self, number: int) -> bytes:
        with _needed(path := self._manifest(number)):
            return kernels.read_file(path)

    def read(self, number: int) -> Version:
        return parse(self.text_of(number), number, os.fsdecode(self._manifest(number)))

    def readable(self) -> Iterator[Version]:
        """Yields the versions whose lists of files are not damaged, the latest first."""
        for number in reversed(self.numbers()):
            with contextlib.suppress(DataLossError):
                yield self.read(number)

    def check_present(self, files: list[File]) -> None:
        for name, size, _ in files:
            with _needed(path := self.path_of(name)):
                if (found := kernels.file_size(path)) != size:
                    raise DataLossError(f"{os.fsdecode(path)} has {found} bytes, not {size}.")

    def check(self, files: list[File], verify: bool) -> None:
        """Raises unless they are those files. With `verify` it reads them to their ends."""
        self.check_present(files)
        for name, _, mark in files:
            with _needed(path := self.path_of(name)):
                kernels.check_file(path, mark, verify)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Returns a block in which nobody else saves, as far as the file system can tell."""
        if self._local:
            is_free = lock = kernels.DirectoryLock(os.fsencode(self.path))
            release = lock.close
        else:
            kernels.make_directories(os.fsencode(self.path))
            lock = _locks[os.getpid(), self.path]
            is_free, release = lock.acquire(blocking=False), lock.release
        if not is_free:
            raise refusal(f"Another writer is saving to the archive {self.path}.")
        try:
            yield
        finally:
            release()

    def begin(self) -> None:
        """Says that the files which follow are of a first save, in case that is killed."""
        kernels.write_file(self.path_of(_FIRST_SAVE), b"")

    def extended(self, files: list[File], name: str, mark: int) -> list[File]:
        """Returns a shard's files, once the file `name` has been written to follow `files`."""
        new = File(name, kernels.file_size(path := self.path_of(name)), mark)
        if not files or kernels.is_whole(path):
            return [new]
        # A file that changes nothing goes with all others that no version needs.
        is_needless = kernels.changes_nothing(path, self.path_of(files[-1].name))
        return files if is_needless else [*files, new]

    def commit(self, version: Version) -> None:
        """Makes a version exist, whose other files have been written."""
        if kernels.exists(path := self._manifest(version.number)):
            raise refusal(f"Another writer has saved version {version.number} of {self.path}.")
        kernels.write_file(path, version.text())

    def tidy(self, keep: int | None) -> None:
        """Drops all but the last `keep` versions, and the files that none needs."""
        numbers = self.numbers()
        if not numbers and self.has_lost_versions():
            return
        kept = numbers[-keep:] if keep else numbers
        for number in numbers[: len(numbers) - len(kept)]:
            kernels.remove_file(self._manifest(number))
        names = _paths.names_in(self.path)
        for name in self._unneeded(names, kept):
            kernels.remove_file(self.path_of(name))
        if _FIRST_SAVE in names and (numbers or self._local):
            kernels.remove_file(self.path_of(_FIRST_SAVE))

    def _unneeded(self, names: list[str], kept: list[int]) -> list[str]:
        """As a rule it reads three versions, however many are kept."""
        # The tidying after their own save, and after the next, has seen to these versions' files.
        settled, latest = set(kept[:-2]), max(kept, default=0)
        written_by = {found[0]: int(found[1]) for found in map(ROWS.fullmatch, names) if found}
        doubtful = {
            name: number
            for name, number in written_by.items()
            # Without a lock, the files of no version yet may be another writer's.
            if number not in settled and (self._local or number <= latest)
        }
        oldest = min(doubtful.values(), default=math.inf)
        for number in kept:
            if number >= oldest:  # No version needs a later one's file.
                for file in self.read(number).files():
                    doubtful.pop(file.name, None)
                oldest = min(doubtful.values(), default=math.inf)
        return [*doubtful, *filter(_TEMPORARY.fullmatch, names if self._local else ())]

    def notes(self) -> list[tuple[int, int]]:
        """Returns the origin and the server's id in each. See descent.py."""
        found = map(_NOTE.fullmatch, _paths.names_in(self.path))
        return [(int(note[1]), int(note[2])) for note in found if note]

    def leave_note(self, origin: int, server_id: int) -> None:
        name = f"restored-{origin}-{server_id}"
        if self._local:  # A writer would tidy the temporary file of `write_file` away.
            (self._local / name).touch()
        else:
            kernels.write_file(self.path_of(name), b"")

    def drop_note(self, origin: int, server_id: int) -> None:
        kernels.remove_file(self.path_of(f"restored-{origin}-{server_id}"))


@contextlib.contextmanager
def _needed(path: bytes) -> Iterator[None]:
    try:
        yield
    except NotFoundError:
        raise DataLossError(f"{os.fsdecode(path)} is missing.") from None

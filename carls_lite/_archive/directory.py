"""All access to the files of an archive. docs/file-format.md defines them."""

import contextlib
import math
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator

from carls_lite import _checks, _paths
from carls_lite._archive import parts
from carls_lite._archive.shards import is_here
from carls_lite._archive.versions import LISTED, File, Version, parse
from carls_lite._errors import DataLossError, NotFoundError, with_code
from carls_lite._folders import folder_at, is_in_bucket
from carls_lite._native import BUILT_FOR, kernels

MANIFEST = re.compile(r"version-([1-9][0-9]{0,17})\.json")
_WORTH_FETCHING = 1 << 20
_FIRST_SAVE = "FIRST-SAVE"
_LABELS = "labels"
_LABEL = re.compile(r"(?!carls-.*\.tmp)[A-Za-z][A-Za-z0-9_.-]{0,63}")
_NOTE = re.compile(r"restored-([0-9]+)-(-?[0-9]+)")
_TEMPORARY = re.compile(r"carls-[0-9a-f]+\.tmp")
# Other file systems have no locks of their own. By process, since a fork copies a lock as it is.
_locks: defaultdict[tuple[int, str], threading.Lock] = defaultdict(threading.Lock)


def refusal(message: str) -> Exception:
    return with_code("FAILED_PRECONDITION", message)


def checked_label(name: str, value: str) -> str:
    if not _LABEL.fullmatch(_checks.instance(name, value, str)):
        raise ValueError(
            f"{name} is {value!r}, but a label is a letter and then up to 63 letters, digits, "
            "dots, hyphens and underscores."
        )
    return value


def is_archive(path: str) -> bool:
    """Whether it is a directory. An object store has none, but for the names of its files."""
    if not is_in_bucket(path):
        return _paths.is_directory(path)
    # In carls-ops, TensorFlow reads a single save from gs://.
    return path.startswith("s3://") or not BUILT_FOR or bool(folder_at(path).names())


def _manifest(number: int) -> str:
    return f"version-{number}.json"


class Directory:
    def __init__(self, path: str) -> None:
        self.folder = folder_at(path)
        self.path = self.folder.path

    def __getstate__(self) -> dict[str, str]:
        return {"path": self.path}

    def __setstate__(self, state: dict[str, str]) -> None:
        Directory.__init__(self, state["path"])

    def paths_of(self, files: list[File], place: object = None) -> list[bytes]:
        """Returns those at which a shard in that place can read them."""
        path_of = self.folder.to_read if is_here(place) else self.folder.path_of
        return [path_of(file.name) for file in files]

    def numbers(self) -> list[int]:
        """Returns those of all versions, rising, whether or not they are whole."""
        found = map(MANIFEST.fullmatch, self.folder.names())
        return sorted(int(manifest[1]) for manifest in found if manifest)

    def latest(self) -> int:
        """Returns its number, or 0."""
        return max(self.numbers(), default=0)

    def has_lost_versions(self) -> bool:
        """Whether it has tables' files but no version, and not because a first save is undone."""
        names = self.folder.names()
        if any(map(MANIFEST.fullmatch, names)):
            return False
        numbers = {int(found[1]) for found in map(LISTED.fullmatch, names) if found}
        return bool(numbers - {1} if _FIRST_SAVE in names else numbers)

    def text_of(self, number: int) -> bytes:
        with self._needed(name := _manifest(number)):
            return self.folder.read(name)

    def read(self, number: int) -> Version:
        return parse(self.text_of(number), number, f"{self.path}/{_manifest(number)}")

    def read_part(self, file: File) -> bytes:
        with self.folder.spooling(), self._needed(file.name):
            data = kernels.read_file(self.folder.to_read(file.name))
        if parts.mark_of(data) != file.mark:
            raise DataLossError(f"{self.path}/{file.name} is damaged: it fails its checksum.")
        return data

    def write_part(self, number: int, data: bytes, earlier: list[File]) -> File:
        """Returns one of the `earlier` files if that holds the same, and is whole."""
        mark = parts.mark_of(data)
        for file in (own for own in earlier if own.mark == mark):
            with contextlib.suppress(DataLossError):
                self.read_part(file)
                return file
        self.folder.write(name := f"{number}-{mark:x}.zip", data)
        return File(name, len(data), mark)

    def labels(self) -> dict[str, int]:
        names = sorted(filter(_LABEL.fullmatch, self.folder.names(_LABELS)))
        found = {name: self._labelled(name) for name in names}
        return {name: number for name, number in found.items() if number}

    def _labelled(self, name: str) -> int:
        """Returns 0 if there is no such label."""
        try:
            text = self.folder.read(f"{_LABELS}/{name}")
        except NotFoundError:
            return 0
        if not re.fullmatch(rb"[1-9][0-9]{0,17}\s*", text):
            raise DataLossError(
                f"{self.path}/{_LABELS}/{name} holds no number. Set that label, or delete the file."
            )
        return int(text)

    def resolve(self, version: int | str) -> int:
        """Returns the number of a version that a user has asked for."""
        if isinstance(version, str):
            if number := self._labelled(checked_label("version", version)):
                return number
            raise NotFoundError(
                f"The archive {self.path} has no label {version!r}. It has {list(self.labels())}."
            )
        if _checks.integer("version", version) not in (numbers := self.numbers()):
            raise NotFoundError(
                f"The archive {self.path} has no version {version}. It has {numbers}."
            )
        return int(version)

    def label(self, name: str, version: int | str | None) -> int:
        file = f"{_LABELS}/{checked_label('name', name)}"
        if not (number := self.latest() if version is None else self.resolve(version)):
            raise NotFoundError(f"The archive {self.path} has no version.")
        self.check_present(self.read(number).files())
        before = 0
        with contextlib.suppress(DataLossError):
            before = self._labelled(name)
        self.folder.write(file, b"%d\n" % number)
        if number not in self.numbers():  # See `_drop`.
            self.folder.write(file, b"%d\n" % before) if before else self.folder.remove(file)
            raise NotFoundError(f"The writer of {self.path} has just dropped version {number}.")
        return number

    def readable(self) -> Iterator[Version]:
        """Yields the versions whose lists of files are not damaged, the latest first."""
        for number in reversed(self.numbers()):
            with contextlib.suppress(DataLossError):
                yield self.read(number)

    def check_present(self, files: list[File]) -> None:
        sizes = self.folder.sizes([file.name for file in files])
        for name, size, _ in files:
            if (found := sizes.get(name)) != size:
                problem = "is missing" if found is None else f"has {found} bytes, not {size}"
                raise DataLossError(f"{self.path}/{name} {problem}.")

    def check(self, files: list[File], verify: bool) -> None:
        """Raises unless they are those files. With `verify` it reads them to their ends."""
        self.check_present(files)
        for file in files if verify or not self.folder.is_spooled else ():
            with self.folder.spooling(), self._needed(file.name):
                if file.name.endswith(".carls"):
                    kernels.check_file(self.folder.to_read(file.name), file.mark, verify)
                elif verify:
                    self.read_part(file)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Returns a block in which nobody else saves, as far as the file system can tell."""
        if self.folder.local:
            is_free = lock = kernels.DirectoryLock(os.fsencode(self.path))
            release = lock.close
        else:
            if not self.folder.is_spooled:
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
        self.folder.write(_FIRST_SAVE, b"")

    def extended(self, files: list[File], path: bytes, mark: int) -> list[File]:
        """Returns a shard's files, once `path` has been written to follow `files`."""
        new = File(os.fsdecode(os.path.basename(path)), kernels.file_size(path), mark)
        if files and kernels.is_whole(path):
            files = []
        # A file that changes nothing goes with all others that no version needs.
        if files and not (self.folder.is_spooled and files[-1].size > _WORTH_FETCHING):
            (before,) = self.paths_of(files[-1:])
            if kernels.changes_nothing(path, before):
                return files
        self.folder.publish(new.name)
        return [*files, new]

    def commit(self, version: Version) -> None:
        """Makes a version exist, whose other files have been written."""
        number = version.number
        if self.latest() >= number or not self.folder.create(_manifest(number), version.text()):
            raise refusal(f"Another writer has saved version {number} of {self.path}.")

    def rewrite(self, version: Version) -> None:
        self.folder.write(_manifest(version.number), version.text())

    def tidy(self, keep: int | None, thorough: bool = False) -> None:
        """Drops all but the last `keep` versions and the labelled, and files that none needs."""
        numbers = self.numbers()
        if not numbers and self.has_lost_versions():
            return
        dropped = self._drop(numbers[:-keep] if keep else [])
        kept, names = [number for number in numbers if number not in dropped], self.folder.names()
        for name in self._unneeded(names, kept, thorough):
            self.folder.remove(name)
        if _FIRST_SAVE in names and (numbers or self.folder.local):
            self.folder.remove(_FIRST_SAVE)

    def _drop(self, numbers: list[int]) -> set[int]:
        """A label takes no lock. So each side acts, and then looks whether the other has."""
        labelled = self.labels().values() if numbers else ()
        texts = {number: self.text_of(number) for number in numbers if number not in labelled}
        for number in texts:
            self.folder.remove(_manifest(number))
        for number in texts.keys() & (self.labels().values() if texts else ()):
            self.folder.write(_manifest(number), texts.pop(number))
        return set(texts)

    def _unneeded(self, names: list[str], kept: list[int], thorough: bool) -> list[str]:
        """As a rule it reads three versions, however many are kept."""
        # The tidying after their own save, and after the next, has seen to these versions' files.
        settled, latest = set(() if thorough else kept[:-2]), max(kept, default=0)
        written_by = {found[0]: int(found[1]) for found in map(LISTED.fullmatch, names) if found}
        doubtful = {
            name: number
            for name, number in written_by.items()
            # Without a lock, the files of no version yet may be another writer's.
            if number not in settled and (self.folder.local or number <= latest)
        }
        oldest = min(doubtful.values(), default=math.inf)
        for number in kept:
            if number >= oldest:  # No version needs a later one's file.
                for file in self.read(number).files():
                    doubtful.pop(file.name, None)
                oldest = min(doubtful.values(), default=math.inf)
        return [*doubtful, *filter(_TEMPORARY.fullmatch, names if self.folder.local else ())]

    def notes(self) -> list[tuple[int, int]]:
        """Returns the origin and the server's id in each. See descent.py."""
        found = map(_NOTE.fullmatch, self.folder.names())
        return [(int(note[1]), int(note[2])) for note in found if note]

    def leave_note(self, origin: int, server_id: int) -> None:
        name = f"restored-{origin}-{server_id}"
        if self.folder.local:  # A writer would tidy the temporary file of `write_file` away.
            (self.folder.local / name).touch()
        else:
            self.folder.write(name, b"")

    def drop_note(self, origin: int, server_id: int) -> None:
        self.folder.remove(f"restored-{origin}-{server_id}")

    @contextlib.contextmanager
    def _needed(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotFoundError:
            raise DataLossError(f"{self.path}/{name} is missing.") from None

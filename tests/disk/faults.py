"""Fails each of an archive's calls to its disk in turn, and opens what a crash would have left.

It needs `calls.cc` preloaded.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import sys
import tempfile
import threading
from pathlib import Path

import tensorflow as tf

import carls_ops as carls

Hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)
installed = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "disk_hook")
hooks = []  # Another thread may still be in an old one.


class Disk:
    """Knows which names and bytes of a directory have been synced."""

    def __init__(self, root, failing):
        self.root, self.failing = root, failing
        self.calls, self.acknowledged, self.tried = [], [], []
        self.crashes = {}
        self._names, self._bytes, self._spoiled, self._open = {}, {}, set(), {}
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def watching(self):
        hooks.append(Hook(self._before))
        installed.value = ctypes.cast(hooks[-1], ctypes.c_void_p).value
        try:
            yield
        finally:
            installed.value = None
            for file in self._open.values():
                os.close(file)

    def _list(self):
        names = {}
        for path in self.root.iterdir():
            with contextlib.suppress(FileNotFoundError):
                names[path.name] = inode = os.fstat(file := os.open(path, os.O_RDONLY)).st_ino
                # While it is open, no other file gets its number.
                if self._open.setdefault(inode, file) != file:
                    os.close(file)
        return names

    def _read(self, inode):
        return os.pread(self._open[inode], 1 << 20, 0)

    def _before(self, call, path):
        if not (path := Path(os.fsdecode(path)).resolve()).is_relative_to(self.root):
            return 0
        with self._lock:
            if self.failing is None:
                self.crash()
            fails, names = len(self.calls) == self.failing, self._list()
            self.calls.append(call.decode())
            if call == b"sync" and path == self.root:
                self._names = self._names if fails else names
            elif call == b"sync" and fails:
                self._spoiled.add(names[path.name])  # Linux drops the pages, and says so once.
            elif call == b"sync" and names[path.name] not in self._spoiled:
                self._bytes[names[path.name]] = self._read(names[path.name])
            return errno.EIO if fails else 0

    def crash(self):
        """Notes what may be left now. Names and bytes reach the disk in either order."""
        with self._lock:
            synced = lambda inode: self._bytes.get(inode, b"")  # noqa: E731
            for names, read in itertools.product((self._names, self._list()), (synced, self._read)):
                files = frozenset((name, read(inode)) for name, inode in names.items())
                self.crashes[files] = set(self.acknowledged), set(self.tried)
                if self.failing is not None:
                    return

    def attempt(self, number, write):
        self.tried.append(number)
        with contextlib.suppress(tf.errors.OpError):
            write()
            self.acknowledged.append(number)
        self.crash()


def new_tables(**place):
    return {name: carls.Table(1, name=name, key_dtype="int64", seed=0, **place) for name in "ab"}


def keys_in(table):
    return set(table.to_tensors()[0].numpy().tolist())


class ArchiveTrial:
    def write(self, disk):
        archive, table = carls.Archive(disk.root, keep=1), new_tables()["a"]
        for number in range(4):
            # Every other version is a whole one, after which old files go.
            table.add([number] if number % 2 else list(range(-300, number + 1)))
            disk.attempt(number, lambda: archive.save(table))
        assert len(disk.acknowledged) >= 3

    def check(self, directory, acknowledged, tried):
        archive, table, latest = carls.Archive(directory), new_tables()["a"], -1
        for version in archive.versions():
            archive.restore(table, version)
            found = {key for key in keys_in(table) if key >= 0}
            assert found == set(range((latest := max(found)) + 1))
        assert max(acknowledged, default=-1) <= latest <= max(tried, default=-1)
        archive.restore(table, archive.save(table))


def run(trial, failing):
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "live").resolve()).mkdir()
        with (disk := Disk(root, failing)).watching():
            trial.write(disk)
        for number, (files, promises) in enumerate(disk.crashes.items()):
            (left := Path(scratch, str(number))).mkdir()
            for name, contents in files:
                (left / name).write_bytes(contents)
            try:
                trial.check(left, *promises)
            except Exception as error:
                sizes = {name: len(contents) for name, contents in files}
                raise AssertionError(f"Call {failing} of {disk.calls} left {sizes}") from error
    return disk


def check_new_directories():
    """A new directory outlasts a crash only once the one above it is synced."""
    table, synced = new_tables()["a"], set()
    hooks.append(
        Hook(lambda call, path: synced.add((call, Path(os.fsdecode(path)).resolve())) or 0)
    )
    for create in (
        lambda path: carls.Server(data_dir=path).stop(),
        lambda path: carls.Archive(path).save(table),
        lambda path: table.save(path / "table.carls"),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            installed.value = ctypes.cast(hooks[-1], ctypes.c_void_p).value
            create((root := Path(scratch).resolve()) / "new/newer")
            installed.value = None
            assert {(b"sync", root), (b"sync", root / "new")} <= synced, synced


def check_log_is_synced():
    """The server's other faults are tested in C++, which cannot see the system's calls."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        with (disk := Disk(root, None)).watching(), carls.Server(data_dir=root, sync_every=0) as s:
            table = carls.Table(1, name="t", service_address=s.address)
            disk.calls.clear()
            table.add(["a"])
            assert disk.calls == ["write", "sync"], disk.calls


def main(stride):
    check_new_directories()
    check_log_is_synced()
    calls = (disk := run(trial := ArchiveTrial(), None)).calls
    assert set(calls) == {"write", "sync", "rename", "unlink"}
    chosen = range(0, len(calls), stride)
    crashes = len(disk.crashes) + sum(len(run(trial, failing).crashes) for failing in chosen)
    print(f"{len(chosen)} calls failed, {crashes} crashes survived")


if __name__ == "__main__":
    main(int(sys.argv[1]))

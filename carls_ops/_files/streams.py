"""Compressed files and lines of text, in any of TensorFlow's file systems."""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import tensorflow as tf
import webencodings
from xopen import xopen

from carls_ops._base.native import ops

_BLOCK_BYTES = 1 << 20
_STREAM_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_LACKING_SUFFIXES = (
    *(".7z", ".br", ".bz", ".bzip2", ".gzip", ".lz", ".lz4", ".lzma", ".lzo", ".rar", ".snappy"),
    *(".sz", ".z", ".zlib", ".zstd", ".tar", ".tbz2", ".tgz", ".txz"),
    *(f".tar{suffix}" for suffix in _STREAM_SUFFIXES),
)


def write(path: str, parts: Iterable[bytes]) -> None:
    """Replaces the file whole or not at all, compressed as its suffix says."""
    if path.lower().endswith(_LACKING_SUFFIXES):
        raise ValueError(
            f"path is {path!r}, whose suffix names a format that cannot be written. End it in "
            f"{', '.join(_STREAM_SUFFIXES)} or .zip, or leave the suffix out for a plain file."
        )
    with replacing(path) as sink, _compressing(sink, PurePath(path)) as stream:
        stream.writelines(parts)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[io.RawIOBase]:
    """Returns a block with a stream, whose bytes replace the file at its end, all or none."""
    yield (sink := _Sink())
    ops.carls_write_file(os.fsencode(path), sink.parts)


def open_plain(path: str) -> io.BufferedReader:
    return io.BufferedReader(_File(path), _BLOCK_BYTES)


@contextlib.contextmanager
def _compressing(sink: Any, path: PurePath) -> Iterator[Any]:
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with (
            zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive,
            archive.open(path.stem, "w", force_zip64=True) as stream,
        ):
            yield stream
    else:
        kind = suffix[1:] if suffix in _STREAM_SUFFIXES else None
        with xopen(sink, "wb", compresslevel=4, threads=0, format=kind) as stream:
            yield stream


def open_decompressed(path: str, look_ahead: int) -> io.BufferedReader:
    """Returns a stream whose `peek` gives `look_ahead` bytes. Damage in it is a `ValueError`."""
    file: Any = open_plain(path)
    with _naming_damage(path):
        # By name too, since the bytes that end an archive may occur among binary values.
        if path.lower().endswith(".zip") and zipfile.is_zipfile(file):
            file = _only_member(zipfile.ZipFile(file))
        file.seek(0)
        return io.BufferedReader(_Checked(xopen(file, "rb", threads=0), path), look_ahead)


def _only_member(archive: zipfile.ZipFile) -> Any:
    names = [name for name in archive.namelist() if not (name.endswith("/") or "__MACOSX/" in name)]
    if len(names) != 1:
        raise ValueError(
            f"it holds {len(names)} files, {names[:10]}, but must hold one. Unpack it, and pass "
            "the one that you want"
        )
    return archive.open(names[0])


def as_utf8(blocks: Iterable[bytes], path: str) -> Iterator[bytes]:
    """Decodes text as its byte-order mark says. Without one, every byte comes back as it was."""
    try:
        for text in webencodings.iter_decode(blocks, "utf-8", "surrogateescape")[0]:
            yield text.encode(errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is damaged: {error}.") from error


def lines(stream: io.BufferedReader, path: str, longest: int) -> Iterator[bytes]:
    """Yields lines as UTF-8, with their ends. It stops within one that has `longest` bytes."""
    last = b""
    for block in as_utf8(iter(lambda: stream.read(_BLOCK_BYTES), b""), path):
        *whole, last = (last + block).splitlines(keepends=True)
        yield from whole
        if len(last) >= longest:
            break
    yield last


@contextlib.contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, MemoryError):
        raise
    except Exception as error:  # The decompressors' errors share no narrower class.
        raise ValueError(f"{path} is damaged or cannot be unpacked: {error}.") from error


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.parts.append(bytes(data))
        return len(self.parts[-1])


class _File(io.RawIOBase):
    """Gives a file of TensorFlow's the interface that Python's buffering needs."""

    def __init__(self, path: str) -> None:
        self._file = tf.io.gfile.GFile(path, "rb")
        self._place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self._place if whence == os.SEEK_CUR else self._file.size()
        if offset != self._place:
            if not 0 <= offset <= self._file.size():
                raise OSError(f"it has no byte {offset}")
            self._file.seek(offset)
            self._place = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)


class _Checked(io.RawIOBase):
    """Names the file in a decompressor's errors."""

    def __init__(self, stream: Any, path: str) -> None:
        self._stream = stream
        self._path = path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _naming_damage(self._path):
            return self._stream.readinto(buffer)

"""Reads and writes the files of word2vec, and reads those of GloVe."""

import collections
import contextlib
import itertools
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from carls_lite import _progress
from carls_ops._backends.core import Core
from carls_ops._base.native import kernels
from carls_ops._files import streams

Path = str | os.PathLike[str]
# Where a vector is in its file, its key and its values.
Vector = tuple[str, bytes, np.ndarray]

_HEADER = re.compile(rb"\s*(\d{1,18})[ \t]+(\d{1,18})\s*")
_NUMBER = re.compile(rb"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_GLOVE_NUMBER = re.compile(rb"-?\d+\.\d{6}")
# Writers split words at these alone, so a key may hold a form feed or a vertical tab.
_BLANKS = b" \t"
_SEPARATOR = re.compile(rb"[ \t\r\n]")
_UP_TO_LAST_BLANK = re.compile(rb"(\s*[ \t])?")
# The longest key, and the most values at a generous width.
_LONGEST_LINE = kernels.MAX_KEY_BYTES + 64 * kernels.MAX_DIM
_FLOATS_AT_ONCE = 2**20
# What files begin with that are often taken for ours.
_OTHER_KINDS = {
    rb"\xba\x16O/": "a model of fastText. Load the .vec file that fastText writes beside it",
    rb"\x80[\x02-\x05]": "a pickle. If gensim wrote it, call save_word2vec_format there",
    rb"\x93NUMPY": "an array of NumPy, which has no keys. Load it there, and call Table.assign",
    rb"PAR1\x15": "Parquet. Call Table.load_parquet",
    rb".\0{7}CARLS ": "a saved table. Call Table.load",
}
_NAME_OF_KEYS = re.compile(rb'|""|word|key|token|index|item|user|(\w+_)?id', re.IGNORECASE)


def write(path: Path, keys: np.ndarray, values: np.ndarray, binary: bool) -> None:
    words = [key if isinstance(key, bytes) else b"%d" % key for key in keys]
    for word in words:
        if not word or _SEPARATOR.search(word):
            raise ValueError(
                f"The key {word[:80]!r} is empty or holds a space, a tab or a line end, which "
                "word2vec's format cannot hold. Table.save can."
            )
    # Nine digits give back the same float32.
    layout = b" ".join([b"%.9g"] * values.shape[1])
    lines = (
        b"%b %b\n" % (word, row.tobytes() if binary else layout % tuple(row.tolist()))
        for word, row in zip(words, values, strict=True)
    )
    body = map(b"".join, _batches(lines, values.shape[1], f"Saving {path}", len(words)))
    streams.write(os.fspath(path), itertools.chain([b"%d %d\n" % values.shape], body))


class Reader(contextlib.AbstractContextManager["Reader"]):
    """Finds out a file's layout and `dim`, and then streams its vectors."""

    dim: int

    def __init__(self, path: Path) -> None:
        self._path = os.fspath(path)
        self._promised: int | None = None
        self._stream = streams.open_decompressed(self._path, _LONGEST_LINE)
        self._vectors = self._start()

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def new_rows(self, table: Core, limit: int | None) -> Iterator[tuple[list[Any], np.ndarray]]:
        """Yields those of the first `limit` vectors whose keys the table lacks by then.

        So of a key's vectors the first counts, as in gensim.
        """
        total, last_word = 0, b""
        repeats = []
        vectors = itertools.islice(self._vectors, limit)
        expected = self._promised and min(self._promised, limit or self._promised)
        for batch in _batches(vectors, self.dim, f"Loading {self._path}", expected):
            total += len(batch)
            last_word = batch[-1][1]
            keys = [self._key(vector, table) for vector in batch]
            fresh = {}
            known = table._backend.contains(table._args.keys("keys", keys)).numpy()
            for key, stored, (where, _, values) in zip(keys, known, batch, strict=True):
                if stored or key in fresh:
                    repeats.append(f"{key!r} ({where})")
                else:
                    fresh[key] = values
            yield list(fresh), np.reshape(list(fresh.values()), [-1, self.dim])
        # GloVe ends with a vector for unknown words, which its header does not count.
        if total != limit and self._promised not in (None, total, total - (last_word == b"<unk>")):
            raise self._error(
                "line 1", f"the header promises {self._promised} vectors, but the file has {total}"
            )
        if repeats:
            message = (
                f"{self._path}: ignored {len(repeats)} repeated keys, the first being {repeats[0]}."
            )
            warnings.warn(message, stacklevel=3)

    def _key(self, vector: Vector, table: Core) -> bytes | int:
        where, word, values = vector
        key: bytes | int = word
        if table.key_dtype == "int64":
            if not re.fullmatch(rb"[-+]?\d{1,20}", word) or not -(2**63) <= int(word) < 2**64:
                raise self._error(where, f"the key {word[:80]!r} is not an int64")
            key = int(word)
            if key >= 2**63:  # An unsigned id keeps its bits.
                key -= 2**64
                if key == table.padding_key:
                    cause = f"the key {int(word)} has the bits of the table's padding key, {key}"
                    raise self._error(where, cause)
        if key == table.padding_key:
            raise self._error(
                where, f"the key {key!r} is the table's padding key. Pass another as padding_key"
            )
        if len(word) > kernels.MAX_KEY_BYTES:
            raise self._error(
                where, f"the key has {len(word)} bytes, but may have {kernels.MAX_KEY_BYTES}"
            )
        if not np.isfinite(values).all():
            raise self._error(where, f"{word[:80]!r} has a value that is not finite in float32")
        return key

    def _start(self) -> Iterator[Vector]:
        for magic, kind in _OTHER_KINDS.items():
            if re.match(magic, self._stream.peek(_LONGEST_LINE)):
                raise ValueError(f"{self._path} is {kind}.")
        start = next(streams.as_utf8([self._stream.peek(_LONGEST_LINE)], self._path), b"")
        first, _, rest = start.partition(b"\n")
        if (header := _HEADER.fullmatch(first)) and _is_binary(rest, int(header[2])):
            self._take_header(header, "line 1")
            self._stream.readline()
            return self._binary_vectors()

        lines = self._lines()
        early = list(itertools.islice(lines, 100))
        if not early:
            raise self._error("line 1", "the file is empty")
        where, line = early[0]
        if dim := _numbered_columns(line, [line for _, line in early[1:]]):
            self._take_dim(dim, where)
            separator = b"\t" if b"\t" in early[1][1] else b" "
            rows = itertools.starmap(self._parse_line, itertools.chain(early[1:], lines))
            return (self._unquoted(vector, separator) for vector in rows)
        if header := _HEADER.fullmatch(line):
            self._take_header(header, where)
            del early[0]
            self._take_dim(_glove_width([line for _, line in early], self.dim), where)
        else:
            # A key may end in a number, so one line cannot be trusted.
            widths = collections.Counter(_trailing_numbers(line) for _, line in early)
            most = max(widths.values())
            commonest = min(width for width, times in widths.items() if times == most)
            self._take_dim(commonest if most > 1 else _trailing_numbers(line), where)
        return itertools.starmap(self._parse_line, itertools.chain(early, lines))

    def _take_header(self, header: re.Match[bytes], where: str) -> None:
        self._promised = int(header[1])
        self._take_dim(int(header[2]), where)

    def _take_dim(self, dim: int, where: str) -> None:
        if not 1 <= dim <= kernels.MAX_DIM:
            raise self._error(
                where,
                f"vectors have {dim} values, but must have 1 to {kernels.MAX_DIM}, "
                "separated by blanks and with a decimal point",
            )
        self.dim = dim

    def _lines(self) -> Iterator[tuple[str, bytes]]:
        """Yields the lines that are not blank."""
        for number, line in enumerate(streams.lines(self._stream, self._path, _LONGEST_LINE), 1):
            if len(line) >= _LONGEST_LINE:
                raise self._error(f"line {number}", f"it is longer than {_LONGEST_LINE} bytes")
            if line := line.rstrip().lstrip(_BLANKS):
                yield f"line {number}", line

    def _parse_line(self, where: str, line: bytes) -> Vector:
        key, fields = _split(line, self.dim)
        if len(fields) < self.dim:
            raise self._error(where, f"it has {len(fields)} values after the key, not {self.dim}")
        # "route 66" is a key; a fraction there is more likely one value too many.
        first_words, _, last_word = key.replace(b"\t", b" ").rpartition(b" ")
        if first_words and _NUMBER.fullmatch(last_word) and not last_word.isdigit():
            raise self._error(where, f"it has more than {self.dim} values after the key")
        # NumPy would read 1_0 as ten.
        if line.find(b"_", len(key)) < 0:
            try:
                with np.errstate(over="ignore"):
                    return where, key, np.array(fields, np.float32)
            except ValueError:
                pass
        bad = next(field for field in fields if not _NUMBER.fullmatch(field))
        raise self._error(
            where, f"{bad[:80]!r} is not a number, but stands among the last {self.dim} fields"
        )

    def _unquoted(self, vector: Vector, separator: bytes) -> Vector:
        """A frame quotes a key that holds its separator or a quote."""
        where, key, values = vector
        if re.fullmatch(rb'"([^"]|"")*"', key):
            return where, key[1:-1].replace(b'""', b'"'), values
        if (columns := key.count(separator) + 1) > 1:
            cause = f"it has {columns} columns before its values. Write the frame with index=False"
            raise self._error(where, cause)
        return vector

    def _binary_vectors(self) -> Iterator[Vector]:
        size = 4 * self.dim
        data, start = b"", 0
        for number in itertools.count(1):
            if len(data) - start < kernels.MAX_KEY_BYTES + size + 3:
                data, start = data[start:] + self._stream.read(_LONGEST_LINE), 0
            blank = data.find(b" ", start)
            if blank < 0 and not data[start:].strip():
                return
            if blank < 0 or blank + size >= len(data):
                raise self._error(
                    f"vector {number}", "the file ends within it, or its key does not end"
                )
            # Some writers end a vector with a newline, and some do not.
            key = data[start:blank].lstrip(b"\n")
            yield f"vector {number}", key, np.frombuffer(data, "<f4", self.dim, blank + 1)
            start = blank + 1 + size

    def _error(self, where: str, cause: str) -> ValueError:
        return ValueError(f"{self._path}, {where}: {cause}.")


def _split(line: bytes, most_values: int = -1) -> tuple[bytes, list[bytes]]:
    """Returns the key and the fields after it."""
    # The letter keeps `rsplit` from dropping a key that it would take for white space.
    start, *fields = (b"k" + line).rsplit(None, most_values)
    gap = _UP_TO_LAST_BLANK.match(line, len(start) - 1)
    return line[: gap.end() if gap else None].rstrip(_BLANKS), fields


def _numbered_columns(first: bytes, rows: list[bytes]) -> int:
    """Returns the `dim` if the first line is a frame's header, such as `word 0 1 2`, and else 0."""
    names = first.split()
    last = re.fullmatch(rb"([A-Za-z_]*)(\d{1,5})", names[-1]) if rows else None
    if not last:
        return 0
    prefix, end = last[1], int(last[2]) + 1
    width = _trailing_numbers(rows[0])
    # In "0 1 2 3" above vectors of three values, 0 is the name of the keys' column.
    start = 0 if names[-end:][0] == prefix + b"0" and width >= end else 1
    columns = [b"%b%d" % (prefix, number) for number in range(start, end)]
    if not columns or names[-len(columns) :] != columns or width < len(columns):
        return 0
    if prefix:
        return len(columns)
    if _HEADER.fullmatch(first) and start and (len(rows) == 1 or rows[-1].startswith(b"<unk>")):
        return 0  # It is word2vec's header of one vector.
    # Bare numbers may also be a vector, unless they are unlike the other vectors.
    points = [b"." in value for row in rows for value in _split(row, len(columns))[1]]
    label = b" ".join(names[: -len(columns)])
    if len(columns) > 2:
        unlike = 2 * sum(points) > len(points)
    else:
        unlike = all(points) and (len(rows) >= 10 or (len(columns), label) == (2, b"0"))
    named = _NAME_OF_KEYS.fullmatch(label) and columns != [b"1"]
    return len(columns) if unlike or named else 0


def _glove_width(lines: list[bytes], dim: int) -> int:
    """GloVe's header gives `dim` even where it writes contexts and biases beside the vectors."""
    rows = [_split(line)[1] for line in lines]
    for width in (2 * dim, 2 * dim + 2):
        if rows and all(
            len(row) == width and all(map(_GLOVE_NUMBER.fullmatch, row)) for row in rows
        ):
            return width
    return dim


def _is_binary(body: bytes, dim: int) -> bool:
    """Tells from what follows the header. Keys may hold any bytes, so it looks at the values."""
    lines = [line for line in body[: _LONGEST_LINE // 2].splitlines()[:3] if line.strip()]
    if lines and all(_trailing_numbers(line) > 0 for line in lines[:2]):
        return False
    first_values = body.partition(b" ")[2][: 4 * dim]
    if re.search(rb"[^\t\n\r -~]", first_values):
        return True
    # Those bytes happened to be letters, or a text file's first line is bad.
    return re.search(r"[\x00-\x08\ufffd]", body[:4096].decode(errors="replace")[:4000]) is not None


def _trailing_numbers(line: bytes) -> int:
    _, fields = _split(line.lstrip(_BLANKS))
    return len(list(itertools.takewhile(_NUMBER.fullmatch, reversed(fields))))


def _batches(items: Iterator[Any], dim: int, title: str, total: int | None) -> Iterator[list[Any]]:
    size = max(1, _FLOATS_AT_ONCE // (dim + 64))
    with _progress.bar(title, " rows", total) as bar:
        while batch := list(itertools.islice(items, size)):
            yield batch
            bar.update(len(batch))

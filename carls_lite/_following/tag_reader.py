"""A program that turns a CSV or Parquet file of keys and tags into a saved table."""

import ast
import collections
import csv
import io
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import webencodings

from carls_lite import _frames
from carls_lite._table import Table

# A column with gaps comes out of pandas as floats. But 17.000 may mean thousands.
_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,20})(?:[.,](?!000$)0*)?")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20
Pairs = Iterator[tuple[int, Any, Any]]  # Each after the number of its row.


def _places_in(header: list[str]) -> tuple[int, int] | None:
    names = [name.strip().lower() for name in header]
    if not {"key", "tag"} <= set(names):
        return None
    if names.count("key") + names.count("tag") > 2:
        raise ValueError(f"its columns are {header}, but must have key and tag once each")
    return names.index("key"), names.index("tag")


def _of_text(path: str) -> Pairs:
    text = webencodings.decode(Path(path).read_bytes(), "utf-8", errors="strict")[0]
    # Files that were joined repeat their byte order mark, and their header.
    lines = io.StringIO(text.replace("\n\ufeff", "\n"), newline="")
    for skipped, line in zip(range(1, _MOST_TITLE_LINES + 1), lines, strict=False):
        for delimiter in _SEPARATORS:
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if places := _places_in(header):
                rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
                return _of_rows(rows, header, places, skipped)
    raise ValueError(f"it starts with {text[:60]!r}, but needs a line that names key and tag")


def _of_rows(rows: Any, header: list[str], places: tuple[int, int], skipped: int) -> Pairs:
    (key, tag), width, needed = places, len(header), max(places) + 1
    for row in rows:
        if len(row) > width and any(row[width:]):
            raise ValueError(
                f"line {skipped + rows.line_num} has {len(row)} cells, but the header has {width}. "
                "Give each tag a line, and quote a cell that holds the separator"
            )
        if len(row) == 1 and not set(row[0]).isdisjoint(_SEPARATORS):
            raise ValueError(
                f"line {skipped + rows.line_num} is the one cell {row[0][:60]!r}. Separate its "
                "cells as in the header"
            )
        if len(row) >= needed:
            pair = row[key].strip(), row[tag].strip()
            if (pair[0].lower(), pair[1].lower()) != ("key", "tag"):
                yield skipped + rows.line_num, *pair


def _of_parquet(path: str) -> Pairs:
    file = _frames.extra("pyarrow.parquet").ParquetFile(path)
    if not (places := _places_in(names := file.schema_arrow.names)):
        raise ValueError(f"its columns are {names}, but must include key and tag")
    columns = file.read([names[place] for place in places])
    keys, tags = (columns[names[place]].to_pylist() for place in places)
    for number, (key, own) in enumerate(zip(keys, tags, strict=True), 1):
        for tag in own if isinstance(own, list) else [own]:
            yield number, _as_text(key), _as_text(tag)


def _as_text(value: Any) -> str | bytes:
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return value if isinstance(value, str | bytes) else str(value)


def read(path: str, padding: bytes | int) -> Table:
    has_integers = isinstance(padding, int)
    keys_of = collections.defaultdict(list)
    for line, key, tag in _of_parquet(path) if path.endswith(".parquet") else _of_text(path):
        if not (key and tag):
            continue
        if has_integers:
            if not (isinstance(key, str) and (found := _WHOLE_NUMBER.fullmatch(key))):
                raise ValueError(f"row {line} has the key {key!r}, but the table's are integers")
            key = int(found[1])
        keys_of[tag].append(key)
    table = Table(1, key_dtype="int64" if has_integers else "string", padding_key=padding)
    for tag, keys in keys_of.items():
        table.assign(column := np.array(keys, object), np.zeros((len(keys), 1), np.float32))
        table.tag(column, tag)
    return table


if __name__ == "__main__":
    os.nice(10)  # Requests come first.
    source, target, padding_key = sys.argv[1:]
    try:
        tagged = read(source, ast.literal_eval(padding_key))
    except (ValueError, TypeError, ImportError, csv.Error) as error:
        print(" ".join(str(error).split()).rstrip("."), file=sys.stderr)
        sys.exit(os.EX_DATAERR)
    tagged.save(target)

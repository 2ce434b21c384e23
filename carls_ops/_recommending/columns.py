"""Reads events from frames and files, as people export them."""

import csv
import dataclasses
import io
import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import webencodings

from carls_lite import _checks, _history

_SEPARATORS = ",;\t|"
_HEAD_BYTES = 1 << 16
_MISSING = ["", "NULL", "null", "NaN", "nan", "\\N", "#N/A", "<NA>", "None"]


class Events(NamedTuple):
    """A row for each event that has an item. An owner is 0 if there is no user or session."""

    owners: np.ndarray
    items: pa.ChunkedArray
    times: np.ndarray
    sessions: np.ndarray
    texts: pa.ChunkedArray


@dataclasses.dataclass
class Columns:
    user: str | None = "user"
    item: str = "item"
    time: str | None = None
    session: str | None = None
    text: str | None = None
    # The spelling of earlier dates, which settles whether 01/02 is in January.
    date_format: str | None = None

    @property
    def is_ordered(self) -> bool:
        return self.time is not None or self.session is not None

    def names(self) -> list[str]:
        given = self.user, self.item, self.time, self.session, self.text
        return list(dict.fromkeys(name for name in given if name is not None))

    def among(self, names: list[str], is_update: bool, source: str = "events") -> list[str]:
        """Returns those of its columns that the source has, unless a needed one is missing."""
        is_news = is_update and self.text in names and not {self.user, self.session} & set(names)
        optional = {self.user, self.time, self.session} if is_news else set()
        optional |= {self.text} if is_update else set()
        optional |= {"user"} if self.session in names else set()
        for name in self.names():
            if names.count(name) > 1 or (name not in names and name not in optional):
                raise ValueError(f"{source} must have one column {name!r}, but has {names[:50]}.")
        return [name for name in self.names() if name in names]

    def read(self, frame: Any, is_update: bool) -> Events:
        if isinstance(frame, pd.DataFrame):
            names = self.among(list(frame.columns), is_update)
            table = pa.table({name: _of_pandas(frame[name]) for name in names})
        elif hasattr(frame, "__arrow_c_stream__"):
            table = pa.table(frame)
            table = table.select(self.among(table.column_names, is_update))
        else:
            raise _checks.wrong_type("events", frame, "a pandas, Polars or Arrow frame")
        found = dict(zip(table.column_names, map(_plain, table.columns), strict=True))
        items = ids_of(self.item, found[self.item])
        if items.null_count:
            found = {name: column.filter(items.is_valid()) for name, column in found.items()}
            items = items.drop_null()
        users, sessions = (
            _fingerprints(ids_of(name, found[name]), kind)
            if name in found
            else np.zeros(len(items), np.int64)
            for name, kind in ((self.user, b"user"), (self.session, b"session"))
        )
        times = self._seconds(found[self.time]) if self.time in found else np.zeros(len(items))
        texts = found.get(self.text, pa.chunked_array([pa.nulls(len(items))])).cast(
            pa.large_string()
        )
        return Events(np.where(users != 0, users, sessions), items, times, sessions, texts)

    def _seconds(self, column: pa.ChunkedArray) -> np.ndarray:
        """An event without a time is taken to be as old as the oldest beside it."""
        if column.type == pa.large_string():
            coded = column.combine_chunks().dictionary_encode()
            column = pa.array(self._parsed(coded.dictionary.to_pandas())).take(coded.indices)
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            column = pc.divide(column.cast(pa.timestamp("us"), False).cast(pa.int64()), 1e6)
        times = column.cast(pa.float64(), False).to_numpy(zero_copy_only=False)
        is_known = np.isfinite(times)
        return np.where(is_known, times, times[is_known].min() if is_known.any() else 0)

    def _parsed(self, texts: pd.Series) -> pd.Series:
        texts = texts.str.strip()
        if texts.str.fullmatch(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?").all():
            return pd.to_numeric(texts).astype(float)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns when it finds the day first.
            guesses = [pd.tseries.api.guess_datetime_format(texts[0], own) for own in (False, True)]
        readings = {}
        for form in filter(None, dict.fromkeys(["ISO8601", self.date_format, *guesses])):
            readings[form] = dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
            if form in ("ISO8601", self.date_format) and dates.notna().all():
                return dates
        form, *others = sorted(readings, key=lambda form: readings[form].isna().sum())
        advice = "Write all dates in one way, best as 2024-02-01 08:30:00."
        for text in texts[readings[form].isna()][:1]:
            raise ValueError(f"Column {self.time!r} has {text!r}, which is no date. {advice}")
        for other in (readings[own] for own in others if readings[own].notna().all()):
            for text in texts[other != readings[form]][:1]:
                raise ValueError(
                    f"Column {self.time!r} has {text!r}, and none of its dates shows whether the "
                    f"day or the month comes first. {advice}"
                )
        self.date_format = form
        return readings[form]

    def read_file(self, path: str, is_update: bool) -> pa.Table:
        try:
            with pa.input_stream(path) as stream:
                head = stream.read(_HEAD_BYTES)
            if not head.startswith(b"PAR1"):
                return self._read_csv(path, head, is_update)
            file = pyarrow.parquet.ParquetFile(path)
            return file.read(self.among(file.schema_arrow.names, is_update, path))
        except (pa.ArrowException, UnicodeError, csv.Error) as error:
            raise ValueError(f"Cannot read {path}: {error}") from None

    def _read_csv(self, path: str, head: bytes, is_update: bool) -> pa.Table:
        """Its header is the line that names most of the columns. Every cell is read as text."""
        text, encoding = webencodings.decode(head, "utf-8")
        lines = io.StringIO(text, newline=None).readlines()[:20] or [""]
        spelled = {name.lower(): name for name in self.names()}

        def names_in(number: int, mark: str) -> list[str]:
            cells = [cell.strip() for cell in next(csv.reader([lines[number]], delimiter=mark), [])]
            missing = {low: name for low, name in spelled.items() if name not in cells}
            return [missing.get(cell.lower(), cell) for cell in cells]

        places = itertools.product(range(len(lines)), _SEPARATORS)
        number, mark = max(places, key=lambda own: len({*names_in(*own)} & {*self.names()}))
        wanted = self.among(names := names_in(number, mark), is_update, path)
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(
                skip_rows=number + 1, column_names=names, encoding=encoding.codec_info.name
            ),
            pyarrow.csv.ParseOptions(
                delimiter=mark,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.large_string()),
                include_columns=wanted,
                null_values=_MISSING,
                strings_can_be_null=True,
            ),
        )
        table = pa.table({name: _as_typed(table[name]) for name in wanted})
        # Files that were joined repeat their header.
        return table.filter(pc.not_equal(table[self.item], self.item).fill_null(True))


def _as_typed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Whole numbers beside an empty cell come out of pandas as 17850.0."""
    cells = pc.utf8_trim_whitespace(cells)
    has_fractions = pc.any(pc.or_(pc.ends_with(cells, ".0"), pc.ends_with(cells, ",0"))).as_py()
    if has_fractions and pc.all(pc.match_substring_regex(cells, r"^-?\d+([.,]0)?$")).as_py():
        return pc.replace_substring_regex(cells, "[.,]0$", "")
    return cells


def _of_pandas(column: pd.Series) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # A spreadsheet's column mixes numbers and text.
        return pa.array(
            column.astype(object).where(column.notna()).map(str, "ignore"), from_pandas=True
        )


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Every kind of text becomes one, in which an empty cell is null."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if kind not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return column.cast(kind)
    if pa.types.is_dictionary(column.type):
        column = column.cast(pa.dictionary(pa.int64(), pa.large_string()))
    column = column.cast(pa.large_string())
    return pc.if_else(pc.equal(column, ""), None, column)


def ids_of(name: str | None, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns them as text or as 64-bit integers."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    if column.type in (pa.large_string(), pa.uint64()):
        return column
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    try:
        return column.cast(pa.int64() if is_number else pa.large_string())
    except pa.ArrowException as error:
        raise ValueError(f"Column {name!r} must hold text or whole numbers. {error}") from None


def _fingerprints(ids: pa.ChunkedArray, kind: bytes) -> np.ndarray:
    distinct = ids.unique().drop_null()
    texts = distinct.cast(pa.large_string()).cast(pa.large_binary()).to_pylist()
    found = np.array([*(_history.fingerprint(text, kind) for text in texts), 0], np.int64)
    return found[pc.index_in(ids, distinct).fill_null(-1).to_numpy()]

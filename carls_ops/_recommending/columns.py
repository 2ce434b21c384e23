"""Reads events from frames and files, as people export them."""

import contextlib
import csv
import dataclasses
import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import webencodings

from carls_lite import _checks, _history

TEXT = pa.large_string()
_SEPARATORS = ",;\t|"
_HEAD_BYTES = 1 << 16
_MISSING = ["", "NULL", "null", "NaN", "nan", "\\N", "#N/A", "<NA>", "None", "NaT"]


class Events(NamedTuple):
    """A row for each event that has an item. Missing owners are 0, and missing times NaN."""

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
    # Whether 01/02 is in February, once some date has shown it.
    is_day_first: bool | None = None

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
        with _naming(self.time, "dates or numbers"):
            times = self._seconds(found[self.time]) if self.time in found else np.zeros(len(items))
        with _naming(self.text, "text"):
            texts = found.get(self.text, pa.chunked_array([pa.nulls(len(items))])).cast(TEXT)
        return Events(np.where(users != 0, users, sessions), items, times, sessions, texts)

    def _seconds(self, column: pa.ChunkedArray) -> np.ndarray:
        if column.type == TEXT:
            coded = column.combine_chunks().dictionary_encode()
            column = pa.array(self._parsed(coded.dictionary.to_pandas())).take(coded.indices)
        if is_date := pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("us"), False).cast(pa.int64())
        return np.asarray(column.cast(pa.float64(), False)) / (1e6 if is_date else 1)

    def _parsed(self, texts: pd.Series) -> pd.Series:
        texts = texts.str.strip().str.removesuffix(" UTC").replace([*_MISSING, "NA"], None)
        if (given := texts.dropna()).str.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?").all():
            return texts.astype(float)
        day, month = given.str.extract(r"^(\d\d?)[-./](\d\d?)[-./]\d").dropna().astype(int).T.values
        if (day > 12).any() != (month > 12).any():
            self.is_day_first = bool((day > 12).any())
        elif (day > 12).any() or (self.is_day_first is None and (day != month).any()):
            raise ValueError(
                f"Column {self.time!r} has {given.iloc[0]!r}, and its dates do not show whether "
                "the day or the month comes first. Write them as 2024-02-01 08:30:00."
            )
        dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
        options = {
            "errors": "coerce",
            "utc": True,
            "dayfirst": bool(self.is_day_first and len(day)),
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns if it finds no format for all.
            for form in (None, "mixed"):
                found = pd.to_datetime(texts[dates.isna()], format=form, **options)
                dates = dates.fillna(found.dt.as_unit("us"))
        for text in texts[dates.isna()].dropna()[:1]:
            raise ValueError(f"Column {self.time!r} has {text!r}, which is no date.")
        return dates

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
        codec = encoding.codec_info.name
        lines = io.StringIO(text, newline=None).readlines()[:20] or [""]
        spelled = {name.lower(): name for name in self.names()}

        def names_in(number: int, mark: str) -> list[str]:
            cells = [cell.strip() for cell in next(csv.reader([lines[number]], delimiter=mark), [])]
            missing = {low: name for low, name in spelled.items() if name not in cells}
            return [missing.get(cell.lower(), cell) for cell in cells]

        places = itertools.product(range(len(lines)), _SEPARATORS)
        number, mark = max(places, key=lambda own: len({*names_in(*own)} & {*self.names()}))
        wanted = self.among(names := names_in(number, mark), is_update, path)
        # Arrow would take all that follows a stray quote for one cell.
        with io.TextIOWrapper(pa.input_stream(path), codec, "replace", "") as file:
            rows = csv.reader(itertools.islice(file, number + 1, None), delimiter=mark, strict=True)
            line = 0
            try:
                for _ in rows:
                    line = rows.line_num
            except csv.Error:
                raise csv.Error(f"line {number + line + 2} has a stray quote.") from None
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(skip_rows=number + 1, column_names=names, encoding=codec),
            pyarrow.csv.ParseOptions(
                delimiter=mark,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, TEXT), include_columns=wanted
            ),
        )
        table = pa.table({name: _as_typed(table[name]) for name in wanted})
        # Files that were joined repeat their header.
        return table.filter(pc.not_equal(table[self.item], self.item).fill_null(True))


def _as_typed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Whole numbers beside an empty cell come out of pandas as 17850.0."""
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.is_in(cells, pa.array(_MISSING, TEXT)), None, cells)
    has_fractions = pc.any(pc.or_(pc.ends_with(cells, ".0"), pc.ends_with(cells, ",0"))).as_py()
    if has_fractions and pc.all(pc.match_substring_regex(cells, r"^-?\d+([.,]0)?$")).as_py():
        return pc.replace_substring_regex(cells, "[.,]0$", "")
    return cells


def _of_pandas(column: pd.Series) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # A spreadsheet's column mixes numbers and text.
        return pa.array(column.astype(str).to_numpy(object), mask=column.isna().to_numpy())


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Every kind of text becomes one, in which an empty cell is null."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if kind not in (pa.string(), TEXT, pa.string_view(), pa.null()):
        return column.cast(kind)
    if pa.types.is_dictionary(column.type):
        column = column.cast(pa.dictionary(pa.int64(), TEXT))
    column = column.cast(TEXT)
    return pc.if_else(pc.equal(column, ""), None, column)


def ids_of(name: str | None, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns them as text or as 64-bit integers."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    if column.type in (TEXT, pa.uint64()):
        return column
    if isinstance(column.type, pa.BaseExtensionType):  # Such as UUIDs.
        return pa.chunked_array([[own and str(own) for own in column.to_pylist()]], TEXT)
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    with _naming(name, "text or whole numbers"):
        return column.cast(pa.int64() if is_number else TEXT)


@contextlib.contextmanager
def _naming(name: str | None, contents: str) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise ValueError(f"Column {name!r} must hold {contents}. {error}") from None


def _fingerprints(ids: pa.ChunkedArray, kind: bytes) -> np.ndarray:
    distinct = ids.unique().drop_null()
    texts = distinct.cast(TEXT).cast(pa.large_binary()).to_pylist()
    found = np.array([*(_history.fingerprint(text, kind) for text in texts), 0], np.int64)
    return found[pc.index_in(ids, distinct).fill_null(-1).to_numpy()]

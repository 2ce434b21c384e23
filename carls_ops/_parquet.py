"""Rows in pandas frames and in Parquet files."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from carls_lite import _checks, _frames, _paths, _progress
from carls_ops import _files
from carls_ops._native import kernels

if TYPE_CHECKING:
    from carls_ops._table import Table

_FLOATS_AT_ONCE = 1 << 22
_ROWS_AT_ONCE = 1 << 14
# As Spark names its checksums and its mark of success.
_NOT_PARTS = (".", "_")


def _columns(table: "Table", as_bytes: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    keys, values = table.to_tensors()
    return _frames.column(keys.numpy(), as_bytes), table.counts(keys).numpy(), np.asarray(values)


def to_pandas(table: "Table", as_bytes: bool) -> Any:
    pandas = _frames.extra("pandas")
    keys, counts, values = _columns(table, as_bytes)
    vectors = np.fromiter(values.copy(), object, len(values))
    return pandas.DataFrame({"key": keys, "count": counts, "vector": vectors})


def write(table: "Table", path: str, as_bytes: bool) -> None:
    arrow, parquet = _frames.extra("pyarrow"), _frames.extra("pyarrow.parquet")
    keys, counts, values = _columns(table, as_bytes)
    kind = "int64" if table.key_dtype == "int64" else "binary" if as_bytes else "string"
    vector = arrow.list_(arrow.float32(), table.dim)
    schema = arrow.schema([("key", kind), ("count", "int64"), ("vector", vector)])
    size = max(1, _FLOATS_AT_ONCE // (table.dim + 32))
    with (
        _files.replacing(path) as sink,
        parquet.ParquetWriter(sink, schema, use_dictionary=False) as writer,
        _progress.bar(f"Saving {path}", " rows", len(keys)) as bar,
    ):
        for start in range(0, len(keys), size):
            own = slice(start, start + size)
            rows = arrow.FixedSizeListArray.from_arrays(values[own].reshape(-1), table.dim)
            writer.write_table(arrow.table([keys[own], counts[own], rows], schema=schema))
            bar.update(len(rows))


def read(
    path: str, key: str, vector: str, make: Callable[..., "Table"], options: dict[str, Any]
) -> "Table":
    """`make` is given the dim and the options."""
    names = _checks.instance("key", key, str), _checks.instance("vector", vector, str)
    files = _paths.files_under(path, _NOT_PARTS) if _paths.is_directory(path) else [path]
    table: Table | None = None
    seen: list[tf.Tensor] = []
    with _progress.bar(f"Loading {path}", " rows") as bar:
        for file in files:
            with _opened(file) as opened:
                part = _Part(file, opened, *names)
                for dim, batch in part.batches():
                    if table is None:
                        table = make(dim, **{"key_dtype": part.key_dtype, **options})
                    seen.append(part.assign(batch, table))
                    bar.update(len(batch))
    if table is None:
        raise ValueError(f"{path} holds no vector, so its dim is unknown.")
    keys, _, counts = tf.unique_with_counts(tf.concat(seen, 0))
    for repeated in keys[counts > 1][:1].numpy().tolist():
        raise ValueError(f"{path} has the key {repeated!r} more than once.")
    return table


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    arrow, parquet = _frames.extra("pyarrow"), _frames.extra("pyarrow.parquet")
    with _files.open_plain(path) as stream:
        try:
            yield parquet.ParquetFile(stream, page_checksum_verification=True)
        except (arrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} is damaged, or is not Parquet: {error}") from error


class _Part:
    """One file."""

    def __init__(self, path: str, file: Any, key: str, vector: str) -> None:
        self._path, self._file, self._key, self._vector = path, file, key, vector
        self._done = 0
        types, schema = _frames.extra("pyarrow").types, file.schema_arrow
        for argument, name in (("key", key), ("vector", vector)):
            if schema.names.count(name) != 1:
                raise ValueError(
                    f"{argument} is {name!r}, but {path} has the columns {schema.names}."
                )
        keys, vectors = schema.field(key).type, schema.field(vector).type
        keys = keys.value_type if types.is_dictionary(keys) else keys
        self.key_dtype = "int64" if types.is_integer(keys) else "string"
        if self.key_dtype == "string" and not re.fullmatch(r"\w*(string|binary).*|null", str(keys)):
            raise ValueError(f"{path}: {key!r} holds {keys}, but keys must be text or integers.")
        self._fixed_dim = getattr(vectors, "list_size", None)
        numbers = getattr(vectors, "value_type", None) if types.is_nested(vectors) else None
        holds_numbers = numbers and (types.is_floating(numbers) or types.is_integer(numbers))
        if not holds_numbers and file.metadata.num_rows:
            raise ValueError(f"{path}: {vector!r} holds {vectors}, but must hold lists of numbers.")
        self._has_counts = "count" in set(schema.names) - {key, vector}
        if self._has_counts and not types.is_integer(counts := schema.field("count").type):
            warnings.warn(f"{path}: ignored 'count', which holds {counts}.", stacklevel=4)
            self._has_counts = False

    def batches(self) -> Iterator[tuple[int, Any]]:
        """Yields each with the length of its first vector."""
        names = [self._key, self._vector, *["count"] * self._has_counts]
        if self._fixed_dim and not self._file.metadata.num_rows:
            yield self._fixed_dim, self._file.read(names)
        for batch in self._file.iter_batches(_ROWS_AT_ONCE, columns=names):
            for name in names:
                self._refuse(np.asarray(batch[name].is_null()), f"{name!r} is missing")
            dim = len(batch[self._vector][0])
            self._refuse([not 1 <= dim <= kernels.MAX_DIM], f"its vector has {dim} values")
            yield dim, batch

    def assign(self, batch: Any, table: "Table") -> tf.Tensor:
        """Returns the keys."""
        compute = _frames.extra("pyarrow.compute")
        if len(batch) == 0:
            return tf.constant([], table.key_dtype)
        if self.key_dtype != table.key_dtype:
            raise ValueError(
                f"{self._path} has {self.key_dtype} keys, but the table has {table.key_dtype} keys."
            )
        lengths = np.asarray(compute.list_value_length(batch[self._vector]))
        other = lengths[(lengths != table.dim).argmax()]
        self._refuse(lengths != table.dim, f"its vector has {other} values, not {table.dim}")
        flat = compute.list_flatten(batch[self._vector]).to_numpy(zero_copy_only=False)
        with np.errstate(over="ignore"):
            values = flat.astype(np.float32, copy=False).reshape(-1, table.dim)
        self._refuse(~np.isfinite(values).all(1), "a value is missing, or not finite in float32")
        keys = table._args.keys(self._key, batch[self._key].to_numpy(zero_copy_only=False))
        padding = table.padding_key
        self._refuse(keys == padding, f"the key {padding!r} is the table's padding key")
        counts = batch["count"].to_numpy().astype(np.int64) if self._has_counts else None
        self._refuse([] if counts is None else counts < 0, "its count is negative")
        table.assign(keys, values, counts=counts)
        self._done += len(batch)
        return keys

    def _refuse(self, faulty: Any, cause: str) -> None:
        for place in np.flatnonzero(faulty)[:1]:
            raise ValueError(f"{self._path}, row {self._done + place + 1}: {cause}.")

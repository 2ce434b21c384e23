"""Rows in pandas frames and in Parquet files."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from carls_lite import _checks, _frames, _progress
from carls_ops._backends.core import Core
from carls_ops._files import parquet_folders, streams
from carls_ops._files.parquet_part import Part, metadata_of

_FLOATS_AT_ONCE = 1 << 22


def _columns(table: Core, as_bytes: bool) -> dict[str, np.ndarray]:
    rows = table._backend.contents()
    keys, values = _frames.column(rows.keys.numpy(), as_bytes), np.asarray(rows.values)
    columns = {"key": keys, "count": rows.counts.numpy(), "vector": values[:, : table.dim]}
    return columns | ({"bias": values[:, -1]} if table._args.bias else {})


def to_pandas(table: Core, as_bytes: bool) -> Any:
    pandas, columns = _frames.extra("pandas"), _columns(table, as_bytes)
    vectors = np.fromiter(columns["vector"].copy(), object, len(columns["key"]))
    return pandas.DataFrame(columns | {"vector": vectors})


def write(table: Core, path: str, as_bytes: bool) -> None:
    arrow, parquet = _frames.extra("pyarrow"), _frames.extra("pyarrow.parquet")
    keys, counts, values, *biases = _columns(table, as_bytes).values()
    kind = "int64" if table.key_dtype == "int64" else "binary" if as_bytes else "string"
    vector = arrow.list_(arrow.float32(), table.dim)
    types = [("key", kind), ("count", "int64"), ("vector", vector), ("bias", "float32")]
    schema = arrow.schema(types[: 3 + len(biases)], metadata_of(table))
    size = max(1, _FLOATS_AT_ONCE // (table.dim + 32))
    with (
        streams.replacing(path) as sink,
        parquet.ParquetWriter(
            sink, schema, use_dictionary=False, write_page_checksum=True
        ) as writer,
        _progress.bar(f"Saving {path}", " rows", len(keys)) as bar,
    ):
        for start in range(0, len(keys), size):
            own = slice(start, start + size)
            rows = arrow.FixedSizeListArray.from_arrays(values[own].reshape(-1), table.dim)
            columns = [keys[own], counts[own], rows, *(column[own] for column in biases)]
            writer.write_table(arrow.table(columns, schema=schema))
            bar.update(len(rows))


def read(
    path: str, key: str, vector: str, make: Callable[..., Any], options: dict[str, Any]
) -> Any:
    """Returns a `Table` that `make` has made of the dim and the options, filled."""
    names = _checks.instance("key", key, str), _checks.instance("vector", vector, str)
    files = parquet_folders.parts_of(path)
    table: Any = None
    # A table on a server may have rows already, which a faulty file must not change.
    for assigns in (False, True) if options.get("service_address") else (True,):
        seen: list[tf.Tensor] = []
        with _progress.bar(f"{'Loading' if assigns else 'Checking'} {path}", " rows") as bar:
            for file in files:
                with _opened(file) as opened:
                    part = Part(file, opened, *names, options.get("bias", True))
                    for dim, batch in part.batches():
                        table = make(dim, **part.options | options) if table is None else table
                        if len(batch):
                            keys, values, counts, biases = part.rows(batch, table)
                            if assigns:
                                table.assign(keys, values, biases=biases, counts=counts)
                            seen.append(keys)
                            bar.update(len(batch))
        _refuse_repeats(path, seen)
    if table is None:
        raise ValueError(f"{path} holds no vector, so its dim is unknown.")
    return table


def _refuse_repeats(path: str, seen: list[tf.Tensor]) -> None:
    if seen:
        keys, _, counts = tf.unique_with_counts(tf.concat(seen, 0))
        for repeated in keys[counts > 1][:1].numpy().tolist():
            raise ValueError(f"{path} has the key {repeated!r} more than once.")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    arrow, parquet = _frames.extra("pyarrow"), _frames.extra("pyarrow.parquet")
    with streams.open_plain(path) as stream:
        try:
            yield parquet.ParquetFile(stream, page_checksum_verification=True)
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is damaged, or is not Parquet: {error}") from error

"""Reads the keys, vectors and counts of one Parquet file, in the types that others write."""

import contextlib
import json
import math
import operator
import re
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from carls_lite import _frames
from carls_ops._backends.core import Core
from carls_ops._base.native import kernels

_ROWS_AT_ONCE = 1 << 14
_FLOATS_AT_ONCE = 1 << 22
_SPARK_VECTOR = ["type", "size", "indices", "values"]
_OPTIONS = b"carls_ops"


def metadata_of(table: Core) -> dict[bytes, str]:
    """Returns what a file needs beside its columns, since a key may be another table's padding."""
    padding = table.padding_key
    stored = padding.hex() if isinstance(padding, bytes) else padding
    return {_OPTIONS: json.dumps({table.key_dtype: stored})}


class Part:
    """One file. Its `options` are those of a table for its keys."""

    def __init__(self, path: str, file: Any, key: str, vector: str, bias: bool) -> None:
        self._path, self._file, self._key, self._vector = path, file, key, vector
        self._done = 0
        types, schema = _frames.extra("pyarrow").types, file.schema_arrow
        with self._reading_metadata():
            self._range = None if key in schema.names else _range_index(file, key)
        for argument, name in (("key", key), ("vector", vector))[self._range is not None :]:
            if schema.names.count(name) != 1:
                raise ValueError(
                    f"{argument} is {name!r}, but {path} has the columns {schema.names}."
                )
        self._take_key_type()
        self._take_vector_type(schema.field(vector).type)
        # No checksum covers the footer, but it names each column twice.
        if "count" not in schema.names and file.num_row_groups:
            group = file.metadata.row_group(0)
            if any(group.column(i).path_in_schema == "count" for i in range(group.num_columns)):
                raise ValueError(f"{path} is damaged: its schema has lost the column 'count'.")
        self._has_counts = "count" in set(schema.names) - {key, vector}
        if self._has_counts and not types.is_integer(counts := schema.field("count").type):
            warnings.warn(f"{path}: ignored 'count', which holds {counts}.", stacklevel=4)
            self._has_counts = False
        self.options["bias"] = bias and "bias" in set(schema.names) - {key, vector}
        if self.options["bias"] and not types.is_floating(biases := schema.field("bias").type):
            warnings.warn(f"{path}: ignored 'bias', which holds {biases}.", stacklevel=4)
            self.options["bias"] = False

    @contextlib.contextmanager
    def _reading_metadata(self) -> Iterator[None]:
        """No checksum covers it."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"{self._path} has damaged metadata: {error!r}.") from error

    def _take_key_type(self) -> None:
        arrow, schema = _frames.extra("pyarrow"), self._file.schema_arrow
        keys = schema.field(self._key).type if self._range is None else arrow.int64()
        self._has_uuids = getattr(keys, "extension_name", "") == "arrow.uuid" or any(
            own.path == self._key and own.logical_type.type == "UUID" for own in self._file.schema
        )
        keys = keys.value_type if arrow.types.is_dictionary(keys) else _storage(keys)
        self._has_decimals = arrow.types.is_decimal(keys)
        key_dtype = "int64" if arrow.types.is_integer(keys) or self._has_decimals else "string"
        if key_dtype == "string" and not re.fullmatch(r"\w*(string|binary).*|null", str(keys)):
            raise ValueError(
                f"{self._path}: {self._key!r} holds {keys}, but keys must be text or integers."
            )
        self.options: dict[str, Any] = {"key_dtype": key_dtype}
        # Another program may have changed the keys' type, and kept the metadata.
        with self._reading_metadata():
            padding = json.loads((schema.metadata or {}).get(_OPTIONS, "{}")).get(key_dtype)
            if padding is not None:
                decode: Any = operator.index if key_dtype == "int64" else bytes.fromhex
                self.options["padding_key"] = decode(padding)

    def _take_vector_type(self, given: Any) -> None:
        types, vectors = _frames.extra("pyarrow").types, _storage(given)
        self._is_spark = types.is_struct(vectors) and [own.name for own in vectors] == _SPARK_VECTOR
        vectors = vectors.field("values").type if self._is_spark else vectors
        self._fixed_dim = getattr(vectors, "list_size", None)
        numbers = getattr(vectors, "value_type", None) if types.is_nested(vectors) else None
        kinds = types.is_floating, types.is_integer, types.is_decimal
        is_flat = math.prod(shape := getattr(given, "shape", [1])) == max(shape, default=1)
        holds_numbers = is_flat and numbers and any(is_kind(numbers) for is_kind in kinds)
        if not holds_numbers and self._file.metadata.num_rows:
            raise ValueError(
                f"{self._path}: {self._vector!r} holds {given}, but must hold lists of numbers."
            )

    def batches(self) -> Iterator[tuple[int, Any]]:
        """Yields each with the length of its first vector."""
        names = [self._key] * (self._range is None) + [self._vector] + ["count"] * self._has_counts
        names += ["bias"] * self.options["bias"]
        if self._fixed_dim and not self._file.metadata.num_rows:
            yield self._fixed_dim, []
        for batch in self._file.iter_batches(_ROWS_AT_ONCE, columns=names):
            for name in names:
                self._refuse(np.asarray(batch[name].is_null()), f"{name!r} is missing")
            dim = int(self._lengths(_storage(batch[self._vector])[:1])[0])
            self._refuse([not 1 <= dim <= kernels.MAX_DIM], f"its vector has {dim} values")
            # Sparse vectors may be far larger than the batch.
            for start in range(0, len(batch), size := _FLOATS_AT_ONCE // dim):
                yield dim, batch.slice(start, size)
        if self._done != (promised := self._file.metadata.num_rows):
            raise ValueError(f"{self._path} is damaged: it has {self._done} of {promised} rows.")

    def rows(self, batch: Any, table: Core) -> tuple[tf.Tensor, np.ndarray, Any, Any]:
        """Returns the keys, values, counts and biases of a batch that is not empty, checked."""
        if (key_dtype := self.options["key_dtype"]) != table.key_dtype:
            raise ValueError(
                f"{self._path} has {key_dtype} keys, but the table has {table.key_dtype} keys."
            )
        values = self._values(_storage(batch[self._vector]), table.dim)
        self._refuse(~np.isfinite(values).all(1), "a value is missing, or not finite in float32")
        keys = table._args.keys(self._key, self._keys(batch))
        cause = "is the table's padding key. Pass another as padding_key"
        self._refuse(keys == table.padding_key, f"the key {table.padding_key!r} {cause}")
        counts = batch["count"].to_numpy().astype(np.int64) if self._has_counts else None
        self._refuse([] if counts is None else counts < 0, "its count is negative")
        biases = batch["bias"].to_numpy().astype(np.float32) if self.options["bias"] else None
        self._refuse([] if biases is None else ~np.isfinite(biases), "its bias is not finite")
        self._done += len(batch)
        return keys, values, counts, biases

    def _keys(self, batch: Any) -> Any:
        if self._range is not None:
            return np.fromiter(self._range[self._done : self._done + len(batch)], np.int64)
        keys = _storage(batch[self._key]).to_numpy(zero_copy_only=False)
        if self._has_uuids:
            return [str(uuid.UUID(bytes=key)) for key in keys]
        if self._has_decimals:
            bad = [key != int(key) or not -(2**63) <= key < 2**64 for key in keys]
            cause = f"the key {keys[np.argmax(bad)]} is no integer of 64 bits. Store keys as text"
            self._refuse(bad, cause)
            return [int(key) for key in keys]
        return keys

    def _lengths(self, vectors: Any) -> np.ndarray:
        if not self._is_spark:
            return _list_lengths(vectors)
        sizes = np.asarray(vectors.field("size").fill_null(0))
        return np.where(_is_sparse(vectors), sizes, _list_lengths(vectors.field("values")))

    def _values(self, vectors: Any, dim: int) -> np.ndarray:
        lengths = self._lengths(vectors)
        other = lengths[(lengths != dim).argmax()]
        self._refuse(lengths != dim, f"its vector has {other} values, not {dim}")
        if not self._is_spark:
            return _floats(vectors).reshape(-1, dim)
        sparse, indices = _is_sparse(vectors), vectors.field("indices")
        given = _list_lengths(vectors.field("values"))
        cause = f"its indices must rise, be below {dim}, and be as many as its values"
        self._refuse(_list_lengths(indices) != given * sparse, cause)
        rows = np.repeat(np.arange(len(vectors)), given)
        columns = np.arange(len(rows)) - (np.cumsum(given) - given)[rows]
        columns[sparse[rows]] = np.asarray(indices.flatten().fill_null(-1))
        places = rows * dim + columns
        bad = (columns < 0) | (columns >= dim) | (np.diff(places, prepend=-1) <= 0)
        self._refuse(np.bincount(rows, bad), cause)
        values = np.zeros((len(vectors), dim), np.float32)
        values.flat[places] = _floats(vectors.field("values"))
        return values

    def _refuse(self, faulty: Any, cause: str) -> None:
        for place in np.flatnonzero(faulty)[:1]:
            raise ValueError(f"{self._path}, row {self._done + place + 1}: {cause}.")


def _range_index(file: Any, name: str) -> range | None:
    """pandas writes no column for an index of evenly spaced integers, but describes it."""
    for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and (index["name"] or "__index_level_0__") == name:
            keys = range(index["start"], index["stop"], index["step"])
            return keys if len(keys) == file.metadata.num_rows else None
    return None


def _storage(value: Any) -> Any:
    """Returns what lies under an extension of Arrow's, for a type or an array."""
    return getattr(value, "storage_type", getattr(value, "storage", value))


def _is_sparse(spark_vectors: Any) -> np.ndarray:
    return np.asarray(spark_vectors.field("type")) == 0


def _list_lengths(lists: Any) -> np.ndarray:
    return np.asarray(_frames.extra("pyarrow.compute").list_value_length(lists).fill_null(0))


def _floats(lists: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return lists.flatten().to_numpy(zero_copy_only=False).astype(np.float32, copy=False)

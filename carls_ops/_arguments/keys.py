"""Converts keys, however a user holds them, to a tensor of a table's dtype."""

import contextlib
import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from carls_lite import _checks
from carls_lite._arguments import is_missing, unpacked

_NARROW_INTEGERS = (tf.int8, tf.int16, tf.int32, tf.uint8, tf.uint16, tf.uint32)
_UNSIGNED_END = 2**64


@dataclasses.dataclass(frozen=True)
class Converter:
    """For one argument of one table."""

    argument: str
    table_name: str
    dtype: tf.DType
    padding_key: bytes | int
    noun: str = "keys"

    def convert(self, keys: Any) -> tf.Tensor | tf.RaggedTensor:
        if isinstance(keys, tf.RaggedTensor):
            return keys.with_flat_values(self.convert(keys.flat_values))
        if isinstance(keys, tf.SparseTensor):
            ordered = tf.sparse.reorder(keys.with_values(self.convert(keys.values)))
            return tf.ensure_shape(tf.sparse.to_dense(ordered, self.padding_key), keys.shape)
        if isinstance(keys, Mapping) or keys is None:
            raise _checks.wrong_type(self.argument, keys, "a tensor, an array, a column or a list")
        if tf.is_tensor(keys):
            return self._cast(tf.convert_to_tensor(keys))
        return self._from_python(keys)

    def _from_python(self, given: Any) -> tf.Tensor | tf.RaggedTensor:
        keys = _array_or_lists(given)
        tensor = _as_dense(keys)
        if tensor is not None and tensor.shape.num_elements() == 0:
            return self._typed_if_empty(tensor)
        # Floats may be missing values, or integers that share no narrower type.
        if tensor is not None and not tensor.dtype.is_floating:
            return self._cast(tensor)
        if tensor is not None and isinstance(keys, np.ndarray) and not np.isnan(keys).all():
            raise self._wrong_dtype(keys.dtype.name)
        # Plain lists of unequal lengths are common, and need no look at each key.
        is_nested = isinstance(keys, list) and set(map(type, keys)) == {list}
        flat = [key for own in keys for key in own] if is_nested else []
        if set(map(type, flat)) in ({bytes}, {str}, {int}) and len(set(map(len, keys))) > 1:
            splits = np.cumsum([0, *map(len, keys)])
            return tf.RaggedTensor.from_row_splits(self._from_python(flat), splits, validate=False)
        cleaned = self._clean(keys)
        try:
            tensor = _as_dense(cleaned)
            tensor = tf.ragged.constant(cleaned) if tensor is None else tensor
        except (ValueError, TypeError, OverflowError) as error:
            raise self._wrong_type(given) from error
        return self.convert(self._typed_if_empty(tensor))

    def _clean(self, keys: Any) -> Any:
        """Returns nested lists with padding for what is missing, and signed integers."""
        if isinstance(keys, str):  # A graph cannot convert a list of both text and bytes.
            with contextlib.suppress(UnicodeError):
                return keys.encode()
        if isinstance(keys, str | bytes):
            return keys
        if is_missing(keys):
            return self.padding_key
        if isinstance(keys, numbers.Integral) and not isinstance(keys, bool):
            return self._signed(int(keys))
        if isinstance(keys, bool | numbers.Real):
            raise self._wrong_dtype(type(keys).__name__)
        keys = _array_or_lists(keys)
        if isinstance(keys, np.ndarray):
            return self._clean(keys.tolist())
        if not isinstance(keys, list | tuple):
            return keys
        parts = [self._clean(part) for part in keys]
        if any(isinstance(part, list) for part in parts):  # What is missing is then a whole list.
            return [[] if is_missing(key) else part for key, part in zip(keys, parts, strict=True)]
        return parts

    def _signed(self, key: int) -> int:
        if not _checks.INT64_MIN <= key < _UNSIGNED_END:
            raise self._wrong_type(key)
        if key <= _checks.INT64_MAX:
            return key
        if key - _UNSIGNED_END == self.padding_key:
            raise ValueError(self._padding_clash())
        return key - _UNSIGNED_END

    def _cast(self, keys: tf.Tensor) -> tf.Tensor:
        if keys.dtype == self.dtype:
            return keys
        if self.dtype == tf.int64 and keys.dtype in _NARROW_INTEGERS:
            return tf.cast(keys, tf.int64)
        if self.dtype == tf.int64 and keys.dtype == tf.uint64:
            return self._same_bits(keys)
        raise self._wrong_dtype(keys.dtype.name)

    def _same_bits(self, unsigned: tf.Tensor) -> tf.Tensor:
        keys = tf.bitcast(unsigned, tf.int64)
        if int(self.padding_key) >= 0:
            return keys
        distinct = tf.reduce_all(tf.not_equal(keys, self.padding_key))
        if tf.executing_eagerly() and not distinct:
            raise ValueError(self._padding_clash())
        with tf.control_dependencies([tf.debugging.Assert(distinct, [self._padding_clash()])]):
            return tf.identity(keys)

    def _typed_if_empty(self, keys: tf.Tensor | tf.RaggedTensor) -> tf.Tensor | tf.RaggedTensor:
        """An empty list has no type of its own."""
        if isinstance(keys, tf.RaggedTensor):
            return keys.with_flat_values(self._typed_if_empty(keys.flat_values))
        return tf.zeros(keys.shape, self.dtype) if keys.shape.num_elements() == 0 else keys

    def _padding_clash(self) -> str:
        return (
            f"{self.argument} holds {int(self.padding_key) + _UNSIGNED_END}, whose bits are those "
            f'of {self.padding_key!r}, the padding key of table "{self.table_name}". Make the '
            "table with a padding key that is no id, such as padding_key=0. If this value is "
            "meant as padding, pass the keys as int64."
        )

    def _wrong_type(self, keys: Any) -> TypeError:
        kind = "strings" if self.dtype == tf.string else "integers that fit in 64 bits"
        return _checks.wrong_type(self.argument, keys, f"made of {kind}")

    def _wrong_dtype(self, dtype: str) -> TypeError:
        message = (
            f'{self.argument} has dtype {dtype}, but table "{self.table_name}" has '
            f"{self.dtype.name} {self.noun}."
        )
        if self.dtype == tf.int64 and dtype.startswith("float"):
            message += (
                " Floats round large ids. Where pandas makes floats of a column with missing "
                'values, read it with dtype="Int64".'
            )
        return TypeError(message)


def _array_or_lists(keys: Any) -> Any:
    """Unpacks a container, unless it is an array that TensorFlow can take as it is."""
    if isinstance(keys, list | tuple | str | bytes | Mapping | np.generic):
        return keys
    if isinstance(getattr(keys, "dtype", None), np.dtype) and keys.dtype.kind in "biufSU":
        return keys.tolist() if np.ma.is_masked(keys) else np.asarray(keys)
    if getattr(keys, "size", None) == 0:  # Lists would lose the shape of an empty array or frame.
        return np.zeros(np.shape(keys))
    return keys if tf.is_symbolic_tensor(keys) else unpacked(keys)


def _as_dense(keys: Any) -> tf.Tensor | None:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        tensor = tf.convert_to_tensor(keys)
        # TensorFlow takes any list whose first row is empty for an empty one.
        if (
            not isinstance(keys, list | tuple)
            or tensor.shape.num_elements() != 0
            or not tf.nest.flatten(keys)
        ):
            return tensor
    return None

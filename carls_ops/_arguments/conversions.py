"""Converts a table's arguments to tensors, and checks what is known of them before they run."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from carls_lite import _checks
from carls_ops._arguments.keys import Converter
from carls_ops._base.native import kernels

SIMILARITIES = ("dot", "cosine")
REDUCTIONS = ("mean", "sum", "none")

# What the arguments become.
Keys: TypeAlias = tf.Tensor | tf.RaggedTensor
Count: TypeAlias = int | tf.Tensor
Scalar: TypeAlias = float | tf.Tensor
# What users may pass.
KeysLike: TypeAlias = Keys | tf.SparseTensor | ArrayLike | Iterable[object]
NumbersLike: TypeAlias = tf.Tensor | tf.Variable | ArrayLike
PathLike: TypeAlias = str | bytes | os.PathLike[str] | tf.Tensor


class KeyLists(NamedTuple):
    """Keys for each row of some inputs. Without `splits`, the keys are padded and not ragged."""

    keys: tf.Tensor
    splits: tf.Tensor

    @classmethod
    def one(cls, keys: Keys) -> "KeyLists":
        """Returns all of `keys` as one list."""
        flat = tf.reshape(flat_values(keys), [-1])
        return cls(flat, tf.stack([0, tf.size(flat, tf.int64)]))

    @classmethod
    def padded(cls, keys: tf.Tensor) -> "KeyLists":
        return cls(keys, tf.constant([], tf.int64))


class Similarity(NamedTuple):
    """How an input and a row are scored, checked."""

    name: str = "dot"
    temperature: float | tf.Tensor = 1.0

    @classmethod
    def of(cls, name: str, temperature: NumbersLike) -> "Similarity":
        checked = number("temperature", temperature, kernels.check_positive)
        return cls(_checks.choice("similarity", name, SIMILARITIES), checked)


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The conversions for one table."""

    table_name: str
    dim: int
    key_dtype: tf.DType
    padding_key: bytes | int
    noun: str = "keys"
    bias: bool = False

    def for_tags(self) -> "Arguments":
        """Returns the conversions that take tags for keys."""
        return Arguments(self.table_name, self.dim, tf.string, b"", "tags")

    def for_other_type(self) -> "Arguments":
        """Returns the conversions for keys of the type that the table does not have."""
        dtype, padding_key = (tf.int64, -1) if self.key_dtype == tf.string else (tf.string, b"")
        return Arguments(self.table_name, self.dim, dtype, padding_key)

    def keys(self, name: str, keys: KeysLike) -> Keys:
        """Returns keys of the table's dtype, with the padding key for each that is missing.

        Lists of unequal lengths become ragged, and a sparse tensor becomes dense.
        """
        if isinstance(keys, tf.Tensor) and keys.dtype == self.key_dtype:
            return keys
        converter = Converter(name, self.table_name, self.key_dtype, self.padding_key, self.noun)
        return converter.convert(keys)

    def flat_keys(self, name: str, keys: KeysLike) -> tf.Tensor:
        """Returns keys whose arrangement does not matter."""
        if isinstance(keys, tf.SparseTensor):
            keys = tf.sparse.reorder(keys).values
        return flat_values(self.keys(name, keys))

    def rows(self, name: str, rows: NumbersLike) -> tf.Tensor:
        """Returns float32 rows of the table's dim, under any leading shape."""
        if isinstance(rows, tf.RaggedTensor | tf.SparseTensor) or rows is None:
            raise _checks.wrong_type(name, rows, "a dense tensor")
        tensor = floats(name, rows)
        self.check_rows(name, tensor.shape)
        return tensor

    def check_rows(self, name: str, shape: tf.TensorShape) -> None:
        if shape.rank == 0:
            raise ValueError(f"{name} is a scalar, but must have shape [..., {self.dim}].")
        if shape.rank is not None and shape[-1] not in (None, self.dim):
            raise ValueError(
                f'{name} has last dimension {shape[-1]}, but table "{self.table_name}" has dim '
                f"{self.dim}."
            )

    def keyed_rows(self, keys: KeysLike, values: NumbersLike) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns keys and a row for each. Ragged ones are flattened."""
        keys = self.keys("keys", keys)
        if isinstance(keys, tf.RaggedTensor):
            keys, values = keys.flat_values, flat_values(values)
        if keys.shape.num_elements() == 0 and not tf.is_tensor(values) and np.size(values) == 0:
            values = tf.zeros([*keys.shape, self.dim])
        values = self.rows("values", values)
        if not values.shape[:-1].is_compatible_with(keys.shape):
            raise ValueError(
                f"values has shape {values.shape}, but keys of shape {keys.shape} need "
                f"{keys.shape.concatenate([self.dim])}."
            )
        return keys, values

    def key_lists(
        self, name: str, keys: KeysLike, inputs: tf.Tensor, owner: str = "", advice: str = ""
    ) -> KeyLists:
        """Returns a list for each row of `inputs`. An error calls those `owner`."""
        keys = self.keys(name, keys)
        leading = inputs.shape[:-1]
        if not _fits(keys, leading):
            owner = f"{owner} of shape {leading}" if owner else f"inputs of shape {inputs.shape}"
            raise ValueError(
                f"{name} has shape {keys.shape}, but for {owner} it must have shape {leading}, "
                f"with or without one more axis.{advice}"
            )
        if isinstance(keys, tf.RaggedTensor):
            if keys.shape.rank == 2 and leading.rank == 1:
                return KeyLists(keys.flat_values, tf.cast(keys.row_splits, tf.int64))
            keys = self._padded(keys, inputs)
        return KeyLists.padded(keys)

    def broadcast_lists(
        self, name: str, keys: KeysLike, inputs: tf.Tensor, owner: str = "", advice: str = ""
    ) -> KeyLists:
        """As `key_lists`, but shape `[1, n]` is one list for all rows."""
        keys = self.keys(name, keys)
        if keys.shape.rank == 2 and keys.shape[0] == 1 and not _fits(keys, inputs.shape[:-1]):
            return KeyLists.one(keys)
        return self.key_lists(name, keys, inputs, owner, advice)

    def key_matrix(self, name: str, keys: KeysLike, inputs: tf.Tensor) -> tf.Tensor:
        """Returns the same keys as `key_lists`, padded to `[..., P]`."""
        flat, _ = self.key_lists(name, keys := self.keys(name, keys), inputs)
        if isinstance(keys, tf.RaggedTensor) and flat.shape.rank == 1:
            flat = self._padded(keys, inputs)
        return flat if flat.shape.rank == inputs.shape.rank else flat[..., None]

    def listed(
        self, lists: KeyLists, inputs: tf.Tensor, name: str = "positive_keys"
    ) -> tf.RaggedTensor:
        """Returns a result of `key_lists` as a list for each of the flattened rows of `inputs`."""
        leading = tf.shape(inputs, tf.int64)[:-1]
        count, flat = tf.reduce_prod(leading), tf.reshape(lists.keys, [-1])
        if lists.splits.shape == [0]:
            shape = tf.shape(lists.keys, tf.int64)[: tf.size(leading)]
            width = tf.size(flat, tf.int64) // tf.maximum(count, 1)
            splits = tf.range(count + 1) * width
        else:
            shape, splits = tf.size(lists.splits, tf.int64)[None] - 1, lists.splits
        message = [f"{name} has lists in the shape", shape, "but the inputs have", leading]
        check = tf.raw_ops.Assert(condition=tf.reduce_all(shape == leading), data=message)
        with tf.control_dependencies([check]):
            return tf.RaggedTensor.from_row_splits(tf.identity(flat), splits, validate=False)

    def _padded(self, keys: tf.RaggedTensor, inputs: tf.Tensor) -> tf.Tensor:
        """Pads every axis, up to the size that `inputs` has there if that is larger."""
        shape = keys.bounding_shape(out_type=tf.int64)
        least = tf.concat([tf.shape(inputs, tf.int64)[:-1], [0]], 0)[: keys.shape.rank]
        shape = tf.concat([shape[:1], tf.maximum(shape, least)[1:]], 0)
        return keys.to_tensor(self.padding_key, shape=shape)


def _fits(keys: Keys, leading: tf.TensorShape) -> bool:
    return any(leading.is_compatible_with(shape) for shape in (keys.shape, keys.shape[:-1]))


def flat_values(value: Any) -> Any:
    return value.flat_values if isinstance(value, tf.RaggedTensor) else value


def floats(name: str, value: NumbersLike) -> tf.Tensor:
    # The checks below would take as long as a quick search.
    if isinstance(value, tf.Tensor) and value.dtype is tf.float32:
        return value
    try:
        if not tf.is_tensor(value) and getattr(getattr(value, "dtype", None), "kind", "") == "O":
            value = np.array(np.asarray(value).tolist())  # A column that holds a row in each cell.
        tensor = tf.convert_to_tensor(value, dtype_hint=tf.float32)
    except (ValueError, TypeError) as error:
        raise _checks.wrong_type(name, value, "an array of numbers") from error
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        raise TypeError(f"{name} has dtype {tensor.dtype.name}, but must hold real numbers.")
    return tf.cast(tensor, tf.float32)


def scalar(name: str, tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape.rank not in (0, None):
        raise ValueError(f"{name} has shape {tensor.shape}, but must be a scalar.")
    return tensor


def number(name: str, value: NumbersLike, check: Callable[[str, float], None]) -> tf.Tensor:
    """Returns a float32 scalar. If its value is known, `check` gets it now; else the op checks."""
    tensor = scalar(name, floats(name, value))
    known = tf.get_static_value(tensor)
    if known is not None:
        check(name, float(known))
    return tensor


def share(name: str, value: Scalar) -> Scalar:
    """Returns a number above 0 and at most 1. A plain one stays plain, which is quicker."""
    if isinstance(value, int | float):
        kernels.check_share(name, _checks.number(name, value))
        return float(value)
    return number(name, value, kernels.check_share)


def factor(name: str, value: Scalar) -> tf.Tensor:
    """Returns a float64 scalar, so that 0.7 times 10 is 7."""
    if tf.is_tensor(value):
        given = tf.convert_to_tensor(value)
        return scalar(name, given if given.dtype == tf.float64 else _widened(floats(name, given)))
    if not 0 <= (known := _checks.number(name, value)) < np.inf:
        raise ValueError(f"{name} is {value}, but must be finite and at least 0.")
    return tf.constant(known, tf.float64)


def _widened(single: tf.Tensor) -> tf.Tensor:
    """Takes a float32 for the short decimal that it was written as."""
    text = tf.strings.as_string(single, precision=7, shortest=True)
    return tf.strings.to_number(text, tf.float64)


def count(name: str, value: Count) -> Count:
    """Returns `k` or `num_samples`."""
    return integer(name, value, 1, kernels.MAX_COUNT)


def integer(
    name: str, value: Count, low: int = _checks.INT64_MIN, high: int = _checks.INT64_MAX
) -> Count:
    """Returns an int where the value is known, so that shapes are too. Else the op checks it."""
    if not isinstance(value, int) and (tf.is_tensor(value) or hasattr(value, "__array__")):
        tensor = scalar(name, tf.convert_to_tensor(value))
        if not tensor.dtype.is_integer:
            raise TypeError(f"{name} has dtype {tensor.dtype.name}, but must be an integer.")
        value = tf.get_static_value(tensor)
        if value is None:
            return tf.cast(tensor, tf.int64)
        value = int(value)
    return _checks.integer(name, value, low, high)


def checked_count(name: str, value: Count) -> Count:
    """As `count`, for a value that no op of ours will check."""
    value = count(name, value)
    if isinstance(value, int):
        return value
    message = [f"{name} is", value, f"but must be between 1 and {kernels.MAX_COUNT}."]
    check = tf.debugging.Assert((value >= 1) & (value <= kernels.MAX_COUNT), message)
    with tf.control_dependencies([check]):
        return tf.identity(value)


class _EmptyPathError(tf.errors.InvalidArgumentError, ValueError):
    """A `ValueError`, which programs that catch a file's errors catch too."""


def path(name: str, value: PathLike) -> tf.Tensor:
    """Returns a scalar string."""
    if isinstance(value, str | bytes | os.PathLike):
        if not os.fspath(value):
            raise _EmptyPathError(None, None, f"{name} is {value!r}, but must be a path.")
        return tf.constant(os.fsencode(value))
    if tf.is_tensor(value) and value.dtype == tf.string:
        return tf.reshape(scalar(name, value), [])
    raise _checks.wrong_type(name, value, "a path")

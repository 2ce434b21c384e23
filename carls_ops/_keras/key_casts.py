"""Keeps Keras from changing keys when it casts a model's data to the dtypes of its inputs."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from carls_ops._base import internals
from carls_ops._keras import row_weights

Padding = bytes | int
# The padding key of each `keras.Input` that keys come from.
_paddings: "weakref.WeakKeyDictionary[keras.layers.InputLayer, Padding]" = (
    weakref.WeakKeyDictionary()
)
_searched: "weakref.WeakSet[keras.Model]" = weakref.WeakSet()


def mark(keys: Any, padding: Padding, overwrite: bool = True) -> None:
    """Call it with a layer's symbolic keys."""
    for part in filter(keras.backend.is_keras_tensor, keras.tree.flatten(keys)):
        for source in _inputs_behind(part):
            if overwrite or source not in _paddings:
                _paddings[source] = padding


def _inputs_behind(keys: keras.KerasTensor) -> Iterator[keras.layers.InputLayer]:
    """Follows casts, and steps that keep the dtype. Any other step makes keys of its own."""
    waiting, seen = [keys], set()
    while waiting:
        tensor = waiting.pop()
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        operation, parents = internals.origin_of(tensor)
        if isinstance(operation, keras.layers.InputLayer):
            yield operation
            continue
        is_cast = type(operation).__name__ == "Cast"
        waiting += [parent for parent in parents if is_cast or parent.dtype == tensor.dtype]


def paddings_of(model: keras.Model) -> list[Padding | None]:
    """Returns one for each input of a Functional model."""
    if model not in _searched:
        _searched.add(model)
        for operation, given in internals.calls_in(model):
            tables = row_weights.tables_of(operation) if isinstance(operation, keras.Layer) else []
            # What a user's layer does with its table is not known, but integers should stay exact.
            for table in (own for own in tables if own.key_dtype == "int64"):
                for keys in (own for own in given if own.dtype.startswith("int")):
                    mark(keys, table.padding_key, overwrite=False)
            if inner := internals.functional_of(operation):
                for keys, padding in zip(given, paddings_of(inner), strict=False):
                    if padding is not None:
                        mark(keys, padding)
    origins = (internals.origin_of(tensor)[0] for tensor in model.inputs)
    return [None if origin is None else _paddings.get(origin) for origin in origins]


@internals.around("inputs")
def _convert(proceed: Callable[..., Any], model: keras.Model, flat_inputs: list[Any]) -> Any:
    flat_inputs = [
        data if padding is None or data is None else _as_keys(data, wanted, padding)
        for data, wanted, padding in zip(
            flat_inputs, model.inputs, paddings_of(model), strict=False
        )
    ]
    return proceed(model, flat_inputs)


def _as_keys(data: Any, wanted: keras.KerasTensor, padding: Padding) -> Any:
    """Returns data that Keras's cast to `wanted` leaves as it is."""
    if isinstance(data, tf.SparseTensor):
        data = data.with_values(_as_keys(data.values, wanted, padding))
        if wanted.sparse:
            return data
        return tf.sparse.to_dense(tf.sparse.reorder(data), _filler(padding, data.dtype))
    if isinstance(data, tf.RaggedTensor):
        return data.with_flat_values(_as_keys(data.flat_values, wanted, padding))
    if wanted.dtype == "string" or keras.backend.is_keras_tensor(data):
        return data
    if not tf.is_tensor(data):
        if (array := np.asarray(data)).dtype.kind not in "iuf":
            return data
        data = tf.constant(array)
    target = tf.as_dtype(wanted.dtype)
    if data.dtype.is_floating:
        data = tf.where(tf.math.is_nan(data), _filler(padding, data.dtype), data)
    elif not data.dtype.is_integer or data.dtype == target or target in (tf.int64, tf.uint64):
        return data
    return _checked(data, target, wanted.name)


def _filler(padding: Padding, dtype: tf.DType) -> tf.Tensor:
    if dtype == tf.string:
        return tf.constant(padding if isinstance(padding, bytes) else b"")
    return tf.cast(tf.constant(-1 if isinstance(padding, bytes) else padding, tf.int64), dtype)


def _checked(data: tf.Tensor, target: tf.DType, name: str) -> tf.Tensor:
    exact = tf.cast(data, tf.float64)
    fits = tf.ones_like(data, tf.bool)
    for dtype in (data.dtype, target):
        if dtype.is_floating:  # From there on, a float may already be another id's.
            digits = 8 if dtype == tf.bfloat16 else np.finfo(dtype.as_numpy_dtype).nmant + 1
            fits &= tf.abs(exact) < 2.0**digits
    if target.is_integer:
        fits &= (exact == tf.floor(exact)) & (exact >= target.min) & (exact <= target.max)
    message = (
        f'Input "{name}" takes keys as {target.name} and got {data.dtype.name}, in which an id '
        'changes or may have changed. Give integers to a keras.Input(..., dtype="int64"). For a '
        'column with gaps, that is column.fillna(padding_key).astype("int64"). The id is'
    )
    wrong = tf.boolean_mask(tf.reshape(data, [-1]), ~tf.reshape(fits, [-1]))
    check = tf.debugging.Assert(tf.size(wrong) == 0, [message, wrong[:1]])
    with tf.control_dependencies([check]):
        return tf.cast(tf.identity(data), target)

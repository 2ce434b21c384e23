"""Warns where Keras changes keys before a layer sees them."""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from carls_ops._keras_calls import warn_once
from carls_ops._table import Table

_WHOLE_KEYS = {"string": ("string",), "int64": ("int64", "uint64")}
# What Keras may do to an input after it has converted it.
_RESHAPING_OPS = ("ExpandDims", "Identity", "Squeeze")


def check_inputs(layer: Any, table: Table, name: str, keys: Any, any_type: bool = False) -> None:
    """Looks at each `keras.Input` that symbolic keys come from: Keras casts data to its dtype."""
    for part in filter(keras.backend.is_keras_tensor, keras.tree.flatten(keys)):
        wanted, verb = table.key_dtype, "has"
        if any_type:
            wanted, verb = "string" if part.dtype == "string" else "int64", "takes"
        for source in _inputs_behind(part):
            if source.dtype not in _WHOLE_KEYS[wanted]:
                warn_once(
                    source,
                    "dtype",
                    f"{name} of layer {layer.name!r} comes from a keras.Input of dtype "
                    f'{source.dtype}, but table "{table.name}" {verb} {wanted} keys. Keras '
                    f"casts the data to {source.dtype}, which changes any key that does not fit. "
                    f'Use keras.Input(..., dtype="{wanted}").',
                )


def _inputs_behind(keys: keras.KerasTensor) -> Iterator[keras.layers.InputLayer]:
    """Follows casts, and steps that keep the dtype. Any other step makes keys of its own."""
    waiting, seen = [keys], set()
    while waiting:
        tensor = waiting.pop()
        if id(tensor) in seen or not hasattr(tensor, "_keras_history"):
            continue
        seen.add(id(tensor))
        operation, node, _ = tensor._keras_history
        if isinstance(operation, keras.layers.InputLayer):
            yield operation
            continue
        is_cast = type(operation).__name__ == "Cast"
        parents = operation._inbound_nodes[node].input_tensors
        waiting += [parent for parent in parents if is_cast or parent.dtype == tensor.dtype]


def check_data(layer: Any, table: Table, name: str, keys: Any) -> None:
    """Looks at what a traced step did to its batch to make these keys."""
    keys = keys.flat_values if isinstance(keys, tf.RaggedTensor) else keys
    if not tf.is_symbolic_tensor(keys) or keys.dtype != tf.int64:
        return
    op = keys.op
    while op.type in _RESHAPING_OPS:
        op = op.inputs[0].op
    if op.type == "Cast" and op.inputs[0].op.type == "Placeholder":
        if (dtype := op.inputs[0].dtype) in (tf.float16, tf.bfloat16, tf.float32):
            warn_once(
                layer,
                "floats",
                f"{name} of layer {layer.name!r} was cast from {dtype.name}, in which large ids "
                "fall together. fit makes float32 of any floats, such as a column with a missing "
                f'value. Pass integers: column.fillna({table.padding_key!r}).astype("int64").',
            )
    elif op.type == "SparseToDense":
        filler = tf.get_static_value(op.inputs[3])
        if filler is not None and filler == 0 != table.padding_key:
            warn_once(
                layer,
                "sparse",
                f"{name} of layer {layer.name!r} was sparse and has been filled up with the key 0, "
                f"but the padding key is {table.padding_key!r}. Use "
                "keras.Input(..., sparse=True).",
            )

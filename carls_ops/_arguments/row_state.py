"""Converts the biases, counts and slots that `Table.assign` is given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments import configs, conversions
from carls_ops._base.native import kernels
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig


def counts(given: Any, keys: tf.Tensor) -> tf.Tensor:
    """Returns a count for each key, or none."""
    if given is None or (keys.shape.num_elements() == 0 and not tf.is_tensor(given)):
        return tf.constant([], tf.int64)
    try:
        tensor = tf.convert_to_tensor(conversions.flat_values(given), dtype_hint=tf.int64)
    except (ValueError, TypeError, OverflowError) as error:
        raise _checks.wrong_type("counts", given, "made of integers that fit in int64") from error
    if not tensor.dtype.is_integer:
        raise TypeError(f"counts has dtype {tensor.dtype.name}, but must hold integers.")
    if (known := tf.get_static_value(tensor)) is not None and np.size(known):
        for extreme in (np.min(known), np.max(known)):
            _checks.integer("One of counts", extreme, 0, kernels.LARGEST_ROW_COUNT)
    return _for_each("counts", tf.cast(tensor, tf.int64), keys, [])


def biases(given: Any, keys: tf.Tensor) -> tf.Tensor:
    """Returns a bias for each key."""
    tensor = conversions.floats("biases", conversions.flat_values(given))
    if (known := tf.get_static_value(tensor)) is not None:
        _checks.finite("biases", known)
    return _for_each("biases", tensor, keys, [])


def slots(
    given: Mapping[str, Any] | None, keys: tf.Tensor, config: DynamicEmbeddingConfig
) -> tuple[tf.Tensor, int]:
    """Returns a run of each key's optimizer state, or none, and where in that state it starts."""
    if not isinstance(given, Mapping | None):
        raise _checks.wrong_type("slots", given, "a dict by name")
    layout = configs.slots(config)
    for name in given or {}:
        if name not in layout:
            raise ValueError(f"slots has {name!r}, but the optimizer's are {list(layout)}.")
    if not given or keys.shape.num_elements() == 0:
        return tf.constant([], tf.float32), 0
    # No optimizer has more than two slots, so any choice of them is one run.
    names = sorted(given, key=lambda name: layout[name].start)
    parts = [_slot(name, given[name], keys, len(layout[name])) for name in names]
    return tf.concat(parts, -1), layout[names[0]].start


def _slot(name: str, value: Any, keys: tf.Tensor, width: int) -> tf.Tensor:
    label = f"slots[{name!r}]"
    tensor = conversions.floats(label, conversions.flat_values(value))
    if (known := tf.get_static_value(tensor)) is not None:
        signed = name in ("m", "linear")
        if np.any(bad := ~np.isfinite(known) | ((known < 0) & (not signed))):
            rule = "finite" if signed else "finite and not negative"
            raise ValueError(f"{label} holds {np.extract(bad, known)[0]}, but must be {rule}.")
    if width == 1 and tensor.shape.rank and tensor.shape.rank == keys.shape.rank:
        tensor = tensor[..., None]
    return _for_each(label, tensor, keys, [width])


def _for_each(name: str, tensor: tf.Tensor, keys: tf.Tensor, trailing: list[int]) -> tf.Tensor:
    if tensor.shape.rank == 0:
        return tf.fill(tf.concat([tf.shape(keys), tf.constant(trailing, tf.int32)], 0), tensor)
    needed = keys.shape.concatenate(trailing)
    if not tensor.shape.is_compatible_with(needed):
        raise ValueError(
            f"{name} has shape {tensor.shape}, but keys of shape {keys.shape} need {needed}."
        )
    return tf.ensure_shape(tensor, needed)

"""Reads and writes the table that a config and a name refer to, as CARLS does."""

import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments.conversions import KeysLike, NumbersLike
from carls_ops._carls import registry
from carls_ops._carls.lookup import DynamicEmbeddingLookup, lookup_and_add
from carls_ops._training.forward import BY_NAME
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

__all__ = ["DynamicEmbeddingLookup", "dynamic_embedding_lookup", "dynamic_embedding_update"]


def dynamic_embedding_lookup(
    keys: KeysLike,
    config: DynamicEmbeddingConfig,
    var_name: str,
    service_address: str = "",
    skip_gradient_update: bool = False,
    timeout_ms: int = -1,
) -> tf.Tensor | tf.RaggedTensor:
    """Returns a row for each key. Unlike `Table.lookup`, it adds unknown keys at once.

    With `skip_gradient_update`, it adds and trains nothing.
    """
    training = not _checks.flag("skip_gradient_update", skip_gradient_update)
    table = registry.get_table(var_name, config, service_address, timeout_ms)
    return lookup_and_add(table, keys, BY_NAME if training else None)


def dynamic_embedding_update(
    keys: KeysLike,
    values: NumbersLike,
    config: DynamicEmbeddingConfig,
    var_name: str,
    service_address: str = "",
    timeout_ms: int = -1,
) -> tf.Tensor:
    """Creates or overwrites rows, and returns `values` with zeros for the padding key.

    `keys` has the shape of `values` less its last axis, or with that axis of size 1.
    """
    table = registry.get_table(var_name, config, service_address, timeout_ms)
    keys = table._args.keys("keys", keys)
    values = table._args.rows("values", values)
    if isinstance(keys, tf.RaggedTensor):
        raise _checks.wrong_type("keys", keys, "a dense tensor")
    if keys.shape.rank is None or values.shape.rank is None:
        column = tf.equal(tf.rank(keys), tf.rank(values))
        keys = tf.reshape(keys, tf.shape(keys)[: tf.rank(keys) - tf.cast(column, tf.int32)])
    elif keys.shape.rank == values.shape.rank and keys.shape[-1] in (1, None):
        keys = tf.squeeze(keys, -1)
    table.assign(keys, values)
    return tf.where(tf.equal(keys, table.padding_key)[..., None], 0.0, values)

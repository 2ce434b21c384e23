"""Reads and writes the table that a config and a name refer to, as CARLS does."""

from typing import Any

import keras
import tensorflow as tf

from carls_lite import _checks
from carls_ops import context
from carls_ops._arguments import configs
from carls_ops._arguments.conversions import KeysLike, NumbersLike
from carls_ops._backends.backend import UNTRAINED, Reading
from carls_ops._keras import key_casts
from carls_ops._keras.base import LookupLayer, register
from carls_ops._table import keras_saving, pooling
from carls_ops._table.table import Table
from carls_ops._training import tickets
from carls_ops._training.forward import BY_NAME, Trainee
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
    table = context.get_table(var_name, config, service_address, timeout_ms)
    return _lookup_and_add(table, keys, BY_NAME if training else None)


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
    table = context.get_table(var_name, config, service_address, timeout_ms)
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


@register
class DynamicEmbeddingLookup(LookupLayer):
    """`dynamic_embedding_lookup` as a layer. With `training=False` it adds and trains nothing.

    A saved model keeps no address: loading it overwrites the table of that name in this process.

    >>> config = carls.DynamicEmbeddingConfig(embedding_dimension=4)
    >>> layer = carls.DynamicEmbeddingLookup(config, "words")
    >>> layer(tf.constant(["tea", "jam"])).shape, len(layer.table)
    (TensorShape([2, 4]), 2)
    """

    def __init__(
        self,
        config: DynamicEmbeddingConfig,
        var_name: str,
        service_address: str = "",
        timeout_ms: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(context.get_table(var_name, config, service_address, timeout_ms), **kwargs)
        # CARLS's layer has no mask, and layers after it need not take one.
        self.supports_masking = False
        self._config = configs.to_text(config)

    def call(self, keys: KeysLike, training: bool | None = None) -> tf.Tensor | tf.RaggedTensor:
        trainee = self._trainee(self._mode(training))
        rows = _lookup_and_add(self.table, keys, trainee if self.trainable else None)
        return tf.cast(rows, self.compute_dtype)

    def compute_output_spec(self, keys: keras.KerasTensor, training: bool | None = None) -> Any:
        key_casts.mark(keys, self.table.padding_key)
        shape = (*keys.shape, self.table.dim)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=keys.ragged)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["table"]
        return {
            **config,
            "config": self._config,
            "var_name": self.table.name,
            **keras_saving.place_of(self.table),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DynamicEmbeddingLookup":
        proto = configs.from_text(DynamicEmbeddingConfig, config["config"])
        options = {**config, "config": proto}
        given = keras_saving.attached_table(config["var_name"], proto, options.pop("remote", False))
        if given is None:
            return cls(**options)
        layer = cls(**options, service_address=given._address)
        keras_saving.attached.add(layer.table)
        return layer


def _lookup_and_add(table: Table, keys: KeysLike, trainee: Trainee | None) -> Any:
    """A lookup that may train, which it does with a `trainee`, adds its unknown keys at once."""
    keys = table._args.keys("keys", keys)
    training = UNTRAINED if trainee is None else trainee.of([table])
    # An unknown key reads as the row that it then gets, so a failed lookup adds nothing.
    rows = pooling.read(table, keys, Reading(training, initial_values=trainee is not None))
    if training.ticket is not None and not tf.executing_eagerly():
        flat = tf.reshape(table._args.flat_keys("keys", keys), [-1])
        table.add(flat[: tf.where(tickets.has(training.ticket, tickets.FROZEN), 0, tf.size(flat))])
    elif trainee is not None and table.trainable and table._backend.is_live:
        table.add(keys)
    return rows

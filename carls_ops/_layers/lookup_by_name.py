"""CARLS's layer."""

from typing import Any

import keras
import tensorflow as tf

from carls_ops import _config, _keras_saving, context
from carls_ops._arguments import KeysLike
from carls_ops._layers import key_casts, unreached
from carls_ops._layers.base import LookupLayer, register
from carls_ops._table import Table
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig


def lookup_and_add(
    table: Table, keys: KeysLike, anchor: tf.Tensor | None
) -> tuple[Any, tf.Tensor | None]:
    """As `Table._lookup`, but a lookup that trains adds its unknown keys at once."""
    keys = table._args.keys("keys", keys)
    # An unknown key reads as the row that it then gets, so a failed lookup adds nothing.
    rows, probe = table._lookup(keys, anchor is not None, anchor)
    if probe is not None:  # It is None in an export too.
        table.add(keys)
    return rows, probe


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
        self._config = _config.to_text(config)

    def call(self, keys: KeysLike, training: bool | None = None) -> tf.Tensor | tf.RaggedTensor:
        unreached.check_xla(self)
        anchor = self._anchor(training)
        rows, probe = lookup_and_add(self.table, self._keys("keys", keys), anchor)
        if probe is not None:
            self._add_probe(probe)
        return tf.cast(rows, self.compute_dtype)

    def compute_output_spec(self, keys: keras.KerasTensor, training: bool | None = None) -> Any:
        key_casts.check_inputs(self, self.table, "keys", keys)
        shape = (*keys.shape, self.table.dim)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=keys.ragged)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["table"]
        return {
            **config,
            "config": self._config,
            "var_name": self.table.name,
            **_keras_saving.place_of(self.table),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DynamicEmbeddingLookup":
        proto = _config.from_text(DynamicEmbeddingConfig, config["config"])
        options = {**config, "config": proto}
        given = _keras_saving.attached_table(
            config["var_name"], proto, options.pop("remote", False)
        )
        if given is None:
            return cls(**options)
        layer = cls(**options, service_address=given._address)
        _keras_saving.keep_rows(layer.table)
        return layer

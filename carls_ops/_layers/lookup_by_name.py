"""CARLS's layer."""

from typing import Any

import keras
import tensorflow as tf

from carls_ops import _config, context
from carls_ops._layers.base import TrainingLayer, register
from carls_ops._table import Table
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig


def lookup_and_add(
    table: Table, keys: Any, anchor: tf.Tensor | None
) -> tuple[Any, tf.Tensor | None]:
    """As `Table._lookup`, but a lookup that trains adds its unknown keys at once."""
    keys = table._args.keys("keys", keys)
    # An unknown key reads as the row that it then gets, so a failed lookup adds nothing.
    rows, probe = table._lookup(keys, anchor is not None, anchor)
    if probe is not None:  # It is None in an export too.
        table.add(keys)
    return rows, probe


@register
class DynamicEmbeddingLookup(TrainingLayer):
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

    def call(self, keys: Any, training: bool | None = None) -> tf.Tensor | tf.RaggedTensor:
        anchor = self._anchor(training)
        rows, probe = lookup_and_add(self.table, keys, anchor)
        if probe is not None:
            self._add_probe(probe)
        return tf.cast(rows, self.compute_dtype)

    def compute_output_spec(self, keys: keras.KerasTensor, training: bool | None = None) -> Any:
        shape = (*keys.shape, self.table.dim)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=keys.ragged)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["table"]
        return {
            **config,
            "config": self._config,
            "var_name": self.table.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DynamicEmbeddingLookup":
        proto = _config.from_text(DynamicEmbeddingConfig, config["config"])
        return cls(**{**config, "config": proto})

"""CARLS's layer."""

import base64
from typing import Any

import keras
import tensorflow as tf

from carls_ops import _stock, context
from carls_ops._layers.base import TrainingLayer, register
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig


@register
class DynamicEmbeddingLookup(TrainingLayer):
    """`dynamic_embedding_lookup` as a layer. With `training=False` it adds and trains nothing.

    Its table is the one of that name in this process, so loading a saved model overwrites it.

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
        self._config = config.SerializeToString()

    def call(self, keys: Any, training: bool | None = None) -> tf.Tensor | tf.RaggedTensor:
        anchor = self._anchor(training)
        rows, probe = self.table._lookup(keys, anchor is not None, anchor)
        if anchor is not None and not _stock.is_exporting():
            self.table.add(keys)
            self.add_loss(probe)
        return tf.cast(rows, self.compute_dtype)

    def compute_output_spec(self, keys: keras.KerasTensor, training: bool | None = None) -> Any:
        shape = (*keys.shape, self.table.dim)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=keys.ragged)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["table"]
        return {
            **config,
            "config": base64.b64encode(self._config).decode(),
            "var_name": self.table.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DynamicEmbeddingLookup":
        proto = DynamicEmbeddingConfig.FromString(base64.b64decode(config["config"]))
        return cls(**{**config, "config": proto})

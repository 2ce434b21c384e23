"""The mask over padding, as a step in the graph of a Functional model."""

from typing import Any

import keras
import tensorflow as tf

from carls_ops._arguments.conversions import Arguments, KeysLike
from carls_ops._keras.base import register


def padding_mask(keys: tf.Tensor, padding_key: bytes | int, pooled: bool) -> tf.Tensor:
    present = tf.not_equal(keys, padding_key)
    return tf.reduce_any(present, -1) if pooled else present


def mask_of(table: Arguments, name: str, keys: KeysLike, pooled: bool) -> Any:
    """Returns the mask that goes with the rows of these keys, or `None`."""
    is_symbolic = keras.backend.is_keras_tensor(keys)
    given: Any = keys
    if not is_symbolic and not (
        pooled and isinstance(keys, tf.SparseTensor) and keys.shape.rank < 3
    ):
        given = table.keys(name, keys)
    if pooled and len(given.shape) < 3:
        return None  # An example with no keys is still an example.
    if isinstance(given, tf.RaggedTensor) or (is_symbolic and given.ragged):
        return None
    if is_symbolic:
        key = table.padding_key  # A config is JSON, which has no bytes.
        return PaddingMask(key.hex() if isinstance(key, bytes) else key, pooled)(given)
    return padding_mask(given, table.padding_key, pooled)


@register
class PaddingMask(keras.Operation):
    """Before 3.16, Keras records a mask as an input of the next layer, so it needs an origin.

    Saved models name this class. It holds no table, which Keras would save a second time.
    """

    def __init__(self, padding: str | int, pooled: bool, name: str | None = None) -> None:
        super().__init__(name=name)
        self.padding, self.pooled = padding, pooled

    def call(self, keys: KeysLike) -> tf.Tensor | None:
        key = bytes.fromhex(self.padding) if isinstance(self.padding, str) else self.padding
        dtype = tf.string if isinstance(key, bytes) else tf.int64
        keys = Arguments(self.name, 0, dtype, key).keys("keys", keys)
        # Keras lets ragged data into an Input that is not declared so.
        return None if isinstance(keys, tf.RaggedTensor) else padding_mask(keys, key, self.pooled)

    def compute_output_spec(self, keys: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(keys.shape[:-1] if self.pooled else keys.shape, "bool")

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "padding": self.padding, "pooled": self.pooled}

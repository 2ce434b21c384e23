"""The layer that reads rows."""

from typing import Any

import keras
import tensorflow as tf

from carls_ops import _checks
from carls_ops._layers.base import TrainingLayer, register
from carls_ops._table import Table


@register
class DynamicEmbedding(TrainingLayer):
    """Turns keys into their rows, and masks the padding key.

    >>> embed = carls.layers.DynamicEmbedding(carls.Table(8), combiner="mean")
    >>> embed(tf.constant([["tea", "jam"], ["oil", ""]])).shape
    TensorShape([2, 8])

    Args:
        table: The rows. Several layers may share one.
        combiner: `None`, or how to reduce the last axis of the keys: `"sum"`, `"mean"`, or
            `"sqrtn"`, the sum over the root of their number. Unknown keys count; padding does not.
    """

    def __init__(self, table: Table, *, combiner: str | None = None, **kwargs: Any) -> None:
        super().__init__(table, **kwargs)
        if combiner is not None:
            _checks.choice("combiner", combiner, ("sum", "mean", "sqrtn"))
        self.combiner = combiner

    def call(self, keys: Any, training: bool | None = None) -> tf.Tensor | tf.RaggedTensor:
        keys = self.table._args.keys("keys", keys)
        self._check_rank(keys.shape.rank)
        rows, probe = self.table._lookup(keys, bool(training), self._anchor(training))
        if probe is not None:
            self._add_probe(probe)
        if self.combiner is not None:
            rows = tf.reduce_sum(rows, -2)
        if self.combiner in ("mean", "sqrtn"):
            present = tf.cast(tf.not_equal(keys, self.table.padding_key), tf.float32)
            number = tf.maximum(tf.expand_dims(tf.reduce_sum(present, -1), -1), 1.0)
            # A product has a cheaper gradient than a quotient.
            rows *= tf.math.reciprocal(number) if self.combiner == "mean" else tf.math.rsqrt(number)
        return tf.cast(rows, self.compute_dtype)

    def compute_mask(self, keys: Any, previous_mask: Any = None) -> Any:
        if not keras.backend.is_keras_tensor(keys):
            keys = self.table._args.keys("keys", keys)
        if self.combiner is not None and len(keys.shape) < 3:
            return None  # An example with no keys is still an example.
        if isinstance(keys, tf.RaggedTensor) or getattr(keys, "ragged", False):
            return None
        if keras.backend.is_keras_tensor(keys):
            return keras.KerasTensor(self.compute_output_shape(keys.shape)[:-1], "bool")
        present = tf.not_equal(keys, self.table.padding_key)
        return present if self.combiner is None else tf.reduce_any(present, -1)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        self._check_rank(len(input_shape))
        return (*(input_shape if self.combiner is None else input_shape[:-1]), self.table.dim)

    def compute_output_spec(self, keys: keras.KerasTensor, training: bool | None = None) -> Any:
        shape = self.compute_output_shape(keys.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=keys.ragged and len(shape) > 2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "combiner": self.combiner}

    def _check_rank(self, rank: int | None) -> None:
        if rank == 0 and self.combiner is not None:
            raise ValueError(f"keys is a scalar, but combiner {self.combiner!r} needs an axis.")

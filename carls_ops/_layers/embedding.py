"""The layer that reads rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from carls_ops import _checks
from carls_ops._arguments import KeysLike
from carls_ops._layers import key_casts, unreached
from carls_ops._layers.base import LookupLayer, register
from carls_ops._layers.padding_mask import PaddingMask, padding_mask
from carls_ops._table import Table


@register
class DynamicEmbedding(LookupLayer):
    """Turns keys into their rows, and masks the padding key. A dict of keys gives a dict.

    >>> embed = carls.layers.DynamicEmbedding(carls.Table(8), combiner="mean")
    >>> embed(tf.constant([["tea", "jam"], ["oil", ""]])).shape
    TensorShape([2, 8])

    Args:
        table: The rows. Several layers may share one.
        combiner: `None`, or how to reduce the last axis of the keys: `"sum"`, `"mean"`, or
            `"sqrtn"`, the sum over the root of their number. Unknown keys count; padding does not.
            The keys then need a batch axis before that one.
    """

    def __init__(self, table: Table, *, combiner: str | None = None, **kwargs: Any) -> None:
        super().__init__(table, **kwargs)
        if combiner is not None:
            _checks.choice("combiner", combiner, ("sum", "mean", "sqrtn"))
        self.combiner = combiner

    def call(self, keys: KeysLike, training: bool | None = None) -> Any:
        unreached.check_xla(self)
        return _map_keys(lambda name, part: self._rows(name, part, training), keys)

    def _rows(
        self, name: str, keys: KeysLike, training: bool | None
    ) -> tf.Tensor | tf.RaggedTensor:
        keys = self._keys(name, keys)
        self._check_shape(name, keys.shape)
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

    def compute_mask(self, keys: KeysLike, previous_mask: Any = None) -> Any:
        return _map_keys(self._mask, keys)

    def _mask(self, name: str, keys: tf.Tensor | keras.KerasTensor) -> Any:
        is_symbolic = keras.backend.is_keras_tensor(keys)
        if not is_symbolic:
            keys = self.table._args.keys(name, keys)
        pooled = self.combiner is not None
        if pooled and len(keys.shape) < 3:
            return None  # An example with no keys is still an example.
        if isinstance(keys, tf.RaggedTensor) or (is_symbolic and keys.ragged):
            return None
        if is_symbolic:
            return PaddingMask.of(self.table, pooled)(keys)
        return padding_mask(keys, self.table.padding_key, pooled)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return _map_keys(self._output_shape, input_shape)

    def _output_shape(self, name: str, shape: Sequence[int | None]) -> tuple[int | None, ...]:
        self._check_shape(name, tf.TensorShape(shape))
        return (*(shape if self.combiner is None else shape[:-1]), self.table.dim)

    def compute_output_spec(self, keys: KeysLike, training: bool | None = None) -> Any:
        return _map_keys(self._output_spec, keys)

    def _output_spec(self, name: str, keys: keras.KerasTensor) -> keras.KerasTensor:
        key_casts.check_inputs(self, name, keys)
        shape = self._output_shape(name, keys.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=keys.ragged and len(shape) > 2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "combiner": self.combiner}

    def _check_shape(self, name: str, shape: tf.TensorShape) -> None:
        if self.combiner is not None and shape.rank in (0, 1):
            raise ValueError(
                f"{name} has shape {shape}, but combiner {self.combiner!r} needs [batch, ..., "
                "keys], or it would pool the whole batch. For one key an example, leave it out."
            )


def _map_keys(function: Callable[[str, Any], Any], keys: KeysLike, name: str = "keys") -> Any:
    """Calls `function` on the keys and their name, or on each part of a dict."""
    if isinstance(keys, Mapping):
        return {key: _map_keys(function, part, f"{name}[{key!r}]") for key, part in keys.items()}
    return function(name, keys)

"""The layer that reads rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments import bagging
from carls_ops._arguments.conversions import KeysLike
from carls_ops._base import internals
from carls_ops._keras import key_casts
from carls_ops._keras.base import LookupLayer, register
from carls_ops._keras.padding_mask import mask_of
from carls_ops._table import pooling
from carls_ops._table.table import Table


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
            The keys then need a batch axis before that one, and the layer's second argument may
            be `weights`, as in `Table.lookup`.
    """

    def __init__(self, table: Table, *, combiner: str | None = None, **kwargs: Any) -> None:
        super().__init__(table, **kwargs)
        if combiner is not None:
            _checks.choice("combiner", combiner, bagging.COMBINERS)
        self.combiner = combiner

    def call(self, keys: KeysLike, weights: Any = None, training: bool | None = None) -> Any:
        reading = self._reading(training)
        rows = pooling.look_up_nested(self.table, keys, self.combiner, weights, reading)
        return _map_keys(lambda _, part: tf.cast(part, self.compute_dtype), rows)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A file from before there were weights may hold `training` in their place.
        if args[1:] and isinstance(args[1], int) and internals.loaded_objects() is not None:
            args, kwargs = args[:1], kwargs | {"training": args[1]}
        return super().__call__(*args, **kwargs)

    def compute_mask(self, keys: KeysLike, previous_mask: Any = None) -> Any:
        pooled = self.combiner is not None
        return _map_keys(lambda name, part: mask_of(self.table._args, name, part, pooled), keys)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return _map_keys(self._output_shape, input_shape)

    def _output_shape(self, name: str, shape: Sequence[int | None]) -> tuple[int | None, ...]:
        bagging.check_pooled_shape(name, tf.TensorShape(shape), self.combiner)
        return (*(shape if self.combiner is None else shape[:-1]), self.table.dim)

    def compute_output_spec(
        self, keys: KeysLike, weights: Any = None, training: bool | None = None
    ) -> Any:
        if weights is not None:
            bagging.check_weighted(self.combiner, "weights")
        return _map_keys(self._output_spec, keys)

    def _output_spec(self, name: str, keys: keras.KerasTensor) -> keras.KerasTensor:
        key_casts.mark(keys, self.table.padding_key)
        shape = self._output_shape(name, keys.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=keys.ragged and len(shape) > 2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "combiner": self.combiner}


def _map_keys(function: Callable[[str, Any], Any], keys: KeysLike, name: str = "keys") -> Any:
    """Calls `function` on the keys and their name, or on each part of a dict."""
    if isinstance(keys, Mapping):
        return {key: _map_keys(function, part, f"{name}[{key!r}]") for key, part in keys.items()}
    return function(name, keys)

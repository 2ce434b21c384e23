"""The reading of rows that a gradient may train."""

from typing import Any

import tensorflow as tf

from carls_lite import _checks
from carls_ops import (
    _pooling,
    _stock,
)
from carls_ops._arguments import (
    KeysLike,
)
from carls_ops._feature_ops import Reading
from carls_ops._methods.core import Core


class Lookups(Core):
    def lookup(
        self,
        keys: KeysLike,
        training: bool | None = True,
        *,
        count: bool = True,
        combiner: str | None = None,
        weights: Any = None,
    ) -> Any:
        """Returns a row for each key, `[..., dim]`, ragged if `keys` is. It adds no row.

        >>> table = carls.Table(2)
        >>> table.assign(["tea", "jam"], [[1, 0], [0, 1]])
        >>> keys, weights = [["tea", "jam"], []], [[3, 1], []]
        >>> table.lookup(keys, combiner="mean", weights=weights).numpy().tolist()
        [[0.75, 0.25], [0.0, 0.0]]

        Args:
            keys: A tensor of any rank, a ragged or sparse tensor, an array, a list, a set or a
                pandas column; or a dict of any of these, which gives a dict of rows. A missing
                value is padding, and so is a gap in a sparse tensor, whose rows come back dense.
            training: With `True`, an unknown key reads as its initial value and gets a row when its
                gradient arrives. With `False` it reads as the initializer's mean, and there is no
                gradient. `None` reads as `False` does and trains as `True` does.
            count: With `False`, the keys train as negatives do: none is counted or gets a row.
            combiner: Pools the last axis of the keys, which then need a batch axis before it:
                `"sum"` of the weighted rows, `"mean"`, that over the sum of the weights, or
                `"sqrtn"`, that over the root of the sum of their squares. Unknown keys count and
                padding does not. An empty list gives zeros.
            weights: For a combiner, a number for each key, arranged as the keys are. By default
                each is 1. They get their gradient, whether or not the rows train.
        """
        trains = training is None or _checks.flag("training", training)
        anchor = self._anchor_value if trains else None
        count = _checks.flag("count", count)
        reading = Reading(0.0 if anchor is None else anchor, bool(training), count)
        return _pooling.look_up_nested(self, keys, combiner, weights, reading)[0]

    def _lookup(
        self, keys: KeysLike, initial_values: bool, anchor: tf.Tensor | None, count: bool = True
    ) -> tuple[tf.Tensor | tf.RaggedTensor, tf.Tensor | None]:
        """Returns the rows, and the op's probe if it trains, which it does with an `anchor`."""
        keys = self._args.keys("keys", keys)
        if isinstance(keys, tf.RaggedTensor):
            values, probe = self._lookup(keys.flat_values, initial_values, anchor, count)
            return keys.with_flat_values(values), probe
        if frozen := _stock.frozen(self):
            return frozen.lookup(keys, initial_values), None
        anchor = anchor if self.trainable else None
        values, probe = self._backend.lookup(
            keys, 0.0 if anchor is None else anchor, initial_values, count
        )
        return (tf.stop_gradient(values), None) if anchor is None else (values, probe)

"""The reading of rows that a gradient may train."""

from typing import Any, Literal

from carls_lite import _checks
from carls_ops._arguments.conversions import KeysLike
from carls_ops._backends.backend import UNTRAINED, Reading
from carls_ops._backends.core import Core
from carls_ops._table import pooling
from carls_ops._training import tickets
from carls_ops._training.forward import BARE


class Lookups(Core):
    def lookup(
        self,
        keys: KeysLike,
        training: bool | Literal["auto"] | None = "auto",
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
                gradient. `None` reads as `False` does and trains as `True` does. `"auto"` is
                `True` while a tape records, and else reads as `False` does.
            count: With `False`, the keys train as negatives do: none is counted or gets a row.
            combiner: Pools the last axis of the keys, which then need a batch axis before it:
                `"sum"` of the weighted rows, `"mean"`, that over the sum of the weights, or
                `"sqrtn"`, that over the root of the sum of their squares. Unknown keys count and
                padding does not. An empty list gives zeros.
            weights: For a combiner, a number for each key, arranged as the keys are. By default
                each is 1. They get their gradient, whether or not the rows train.
        """
        is_auto = isinstance(training, str) and training == "auto"
        trains = is_auto or training is None or _checks.flag("training", training)
        own = BARE.of([self]) if trains else UNTRAINED
        initial_values: bool | None = bool(training)
        if is_auto and not tickets.is_recorded():
            initial_values = None if own.ticket is not None else False
        reading = Reading(own, initial_values, _checks.flag("count", count))
        return pooling.look_up_nested(self, keys, combiner, weights, reading)

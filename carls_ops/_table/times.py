"""The clock, and the removal of rows by age or count."""

import tensorflow as tf

from carls_ops._arguments import conversions
from carls_ops._arguments.conversions import Count, KeysLike, Scalar
from carls_ops._backends.core import Core
from carls_ops._base.native import kernels


class Times(Core):
    @property
    def clock(self) -> tf.Tensor:
        """The table's time, as a scalar tensor. It is the step until `set_clock` is called."""
        return self._backend.stats().clock

    def set_clock(self, value: Count) -> None:
        """Sets the time by which rows are dated: Unix seconds, a day's number, or the like.

        It is below 2**32, and cannot fall. The first call dates all rows with its value, since
        their steps say nothing of this time.

        >>> table = carls.Table(2)
        >>> for day, keys in enumerate([["tea", "soap"], ["tea"], ["milk"]]):
        ...     table.set_clock(day)
        ...     table.add(keys)
        >>> table.last_seen(["tea", "soap", "rice"]).numpy().tolist()
        [1, 0, -1]
        >>> int(table.expire(before=1))
        1
        """
        self._backend.set_clock(conversions.integer("value", value, 0, kernels.MAX_CLOCK))

    def last_seen(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns the clock when each key was last counted, added or assigned; -1 without a row."""
        return self._map_keys(self._backend.last_seen, keys)

    def expire(self, before: Count) -> tf.Tensor:
        """Removes the rows that were last seen before this time. Returns how many.

        A time beyond `clock + 1` is refused, since it is most likely in other units.
        """
        return self._backend.prune(conversions.integer("before", before), 0)

    def prune(self, min_count: Count) -> tf.Tensor:
        """Removes the rows that were counted less often than this. Returns how many."""
        return self._backend.prune(0, conversions.integer("min_count", min_count, 0))

    def scale_counts(self, factor: Scalar) -> None:
        """Multiplies all counts and rounds them down, so that recent ones weigh more.

        That includes the counts of keys that have yet to reach `min_count`.
        """
        self._backend.scale_counts(conversions.factor("factor", factor))

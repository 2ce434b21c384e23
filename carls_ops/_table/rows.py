"""Reads and writes of rows, and their counts, times and tags."""

from collections.abc import Mapping
from typing import Any, Literal

import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments import conversions, filtering, row_state
from carls_ops._arguments.conversions import Count, KeysLike, NumbersLike, Scalar
from carls_ops._backends.backend import UNTRAINED, Assignment, Reading
from carls_ops._backends.core import Core
from carls_ops._base.native import kernels, ops
from carls_ops._base.results import MostCommon
from carls_ops._table import pooling
from carls_ops._training import forward, tickets


class Rows(Core):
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
        own = forward.BARE.of([self]) if trains else UNTRAINED
        initial_values: bool | None = bool(training)
        if is_auto and not tickets.is_recorded():
            initial_values = None if own.ticket is not None else False
        reading = Reading(own, initial_values, _checks.flag("count", count))
        return pooling.look_up_nested(self, keys, combiner, weights, reading)

    def size(self) -> tf.Tensor:
        """Returns the number of rows, as a scalar tensor."""
        return self._backend.size()

    def __len__(self) -> int:
        _require_eager("len(table)", "size()")
        return int(self.size())

    def __contains__(self, key: KeysLike) -> bool:
        _require_eager("`key in table`", "contains")
        if (found := self.contains(key)).shape.rank != 0:
            raise _checks.wrong_type("key", key, "one key")
        return bool(found)

    def __getitem__(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        _require_eager("table[key]", "lookup")
        given = self._args.keys("key", keys)
        flat = given.flat_values if isinstance(given, tf.RaggedTensor) else given
        rows = self._backend.stored_rows(flat)
        missing = tf.math.is_nan(rows[..., 0])
        if not isinstance(keys, tf.SparseTensor):
            missing |= flat == self.padding_key
        if tf.reduce_any(missing):
            first = tf.reshape(flat, [-1])[tf.reshape(missing, [-1])].numpy().tolist()[0]
            raise KeyError(keys if isinstance(keys, str | int) else first)
        message = "table[keys] has no gradient. To train these rows, use table.lookup(keys)."
        rows = forward.without_gradient(self, rows, message)
        return rows if flat is given else given.with_flat_values(rows)

    __iter__ = None  # Python would else ask for the keys 0, 1 and so on.

    def add(self, keys: KeysLike) -> None:
        """Gives each key that has no row one with its initial value."""
        self._backend.add(self._args.flat_keys("keys", keys))

    def assign(
        self,
        keys: KeysLike,
        values: NumbersLike,
        *,
        biases: NumbersLike | None = None,
        counts: NumbersLike | None = None,
        slots: Mapping[str, NumbersLike] | None = None,
    ) -> None:
        """Creates or overwrites rows. Of duplicates the last wins.

        An existing row keeps its bias, its count and its optimizer state, unless they are given.

        Args:
            keys: Of any shape, or ragged.
            values: A finite row for each key.
            biases: For a table with `bias=True`, a finite number for each key, or one for all.
            counts: An integer for each key, or one for all.
            slots: For some of `slot_names`, what `slot` would return, or one number for all.
        """
        keys, values = self._args.keyed_rows(keys, values)
        counted = row_state.counts(counts, keys)
        state, first = row_state.slots(slots, keys, self._config)
        if biases is not None:
            _checks.has_biases(self.name, self._args.bias)
            values = tf.concat([values, row_state.biases(biases, keys)[..., None]], -1)
        self._backend.assign(Assignment(keys, values, counted, state, first, biases is not None))

    def biases(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns each key's bias, or 0 without a row. It has no gradient.

        >>> table = carls.Table(2, bias=True)
        >>> table.assign(["tea", "jam"], [[1, 0], [2, 0]], biases=[3, 0])
        >>> table.biases(["tea", "soap"]).numpy().tolist(), table.top_k([1, 0], 2).scores.numpy()
        ([3.0, 0.0], array([4., 2.], dtype=float32))
        """
        _checks.has_biases(self.name, self._args.bias)
        return self._map_keys(self._backend.biases, keys)

    def remove(self, keys: KeysLike) -> None:
        """Removes these keys' rows, with their counts and optimizer state. Ignores unknown keys."""
        self._backend.remove(self._args.flat_keys("keys", keys))

    def contains(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns whether each key has a row."""
        return self._map_keys(self._backend.contains, keys)

    def counts(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns how often each key was trained as a lookup or a positive; 0 without a row."""
        return self._map_keys(lambda flat: self._backend.by_key(ops.carls_counts, flat)[0], keys)

    def most_common(self, n: Count) -> MostCommon:
        """Returns the `n` most counted keys and their counts, or all if the table has fewer.

        Of equal counts the smaller key is first. `n` is at most 2**20.
        """
        keys, counts = self._backend.most_common(conversions.count("n", n))
        found = tf.math.count_nonzero(counts >= 0)
        return MostCommon(keys[:found], counts[:found])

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
        value = conversions.integer("value", value, 0, kernels.MAX_CLOCK)
        self._backend.on_each(ops.carls_set_clock, value)

    def last_seen(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns the clock when each key was last counted, added or assigned; -1 without a row."""
        return self._map_keys(self._backend.last_seen, keys)

    def expire(self, before: Count) -> tf.Tensor:
        """Removes the rows that were last seen before this time. Returns how many.

        A time beyond `clock + 1` is refused, since it is most likely in other units.
        """
        before = conversions.integer("before", before)
        return tf.add_n(self._backend.on_each(ops.carls_prune, before, 0))

    def prune(self, min_count: Count) -> tf.Tensor:
        """Removes the rows that were counted less often than this. Returns how many."""
        min_count = conversions.integer("min_count", min_count, 0)
        return tf.add_n(self._backend.on_each(ops.carls_prune, 0, min_count))

    def scale_counts(self, factor: Scalar) -> None:
        """Multiplies all counts and rounds them down, so that recent ones weigh more.

        That includes the counts of keys that have yet to reach `min_count`.
        """
        self._backend.on_each(ops.carls_scale_counts, conversions.factor("factor", factor))

    def tag(self, keys: KeysLike, tags: KeysLike) -> tf.Tensor:
        """Adds tags to rows, for `top_k` to filter by. Returns how many keys it skipped.

        It skips the keys that have no row, and does not count as a use of the others.

        >>> table = carls.Table(2)
        >>> table.add(["tea", "milk"])
        >>> int(table.tag(["tea", "milk", "soap"], "drink"))
        1
        >>> _ = table.tag(["tea", "milk"], [["hot", "dry"], []])
        >>> table.tags(["tea", "milk", "soap"]).to_list()
        [[b'drink', b'dry', b'hot'], [b'drink'], []]

        Args:
            keys: Of any shape, or ragged.
            tags: Strings of up to 64 KiB: one for all keys, one for each key, or a padded or ragged
                list for each. Shape `[1, n]` is one list for all. `""` is padding.
        """
        keys, lists = filtering.tagged(self._args, keys, tags)
        # Every shard gets all keys, so that bad input changes none of them.
        found = self._backend.on_each(ops.carls_change_tags, keys, *lists, change="add", reports=1)
        return tf.add_n([skipped for (skipped,) in found])

    def untag(self, keys: KeysLike, tags: KeysLike | None = None) -> None:
        """Takes these tags off the keys' rows, or all of their tags. See `tag`."""
        keys, lists = filtering.tagged(self._args, keys, "" if tags is None else tags)
        change = "clear" if tags is None else "remove"
        self._backend.on_each(ops.carls_change_tags, keys, *lists, change=change)

    def tags(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns each key's tags, ragged and sorted. A single key gets a plain list."""
        return self._map_keys(
            lambda flat: filtering.in_shape_of(flat, self._backend.tags(flat)), keys
        )

    def to_tensors(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns all keys and their rows, in the order added until a row is removed.

        Keys are int64, so unsigned ids from 2**63 on are negative. `tf.bitcast(keys, tf.uint64)`
        turns them back, here and in every other result.
        """
        return self._backend.to_tensors()


def _require_eager(what: str, instead: str) -> None:
    if not tf.executing_eagerly():
        raise TypeError(f"{what} has no value while a graph is traced. Use table.{instead}.")

"""Reads, writes and steps, on shards."""

from collections.abc import Sequence

import tensorflow as tf

from carls_ops._arguments.bagging import Bags, Column, Flat
from carls_ops._arguments.conversions import Count
from carls_ops._backends import feature_ops
from carls_ops._backends.backend import Assignment, Reading, Stats, StepReport
from carls_ops._backends.feature_ops import Source
from carls_ops._backends.sharded.shards import Shards, shaped_as
from carls_ops._base.native import ops


class Rows(Shards):
    def stats(self) -> Stats:
        shards = Stats(*zip(*self._each(ops.carls_stats_v2), strict=True))
        summed = ("rows", "bytes", "admissions", "evictions", "index_bytes", "turned_away")
        return Stats(
            step=tf.reduce_max(tf.stack(shards.step)),
            seed=shards.seed[0],
            learning_rate=shards.learning_rate[0],
            search_recall=tf.reduce_mean(tf.stack(shards.search_recall)),
            clock=tf.reduce_max(tf.stack(shards.clock)),
            disk_error=shards.disk_error[0],
            shard_rows=tf.stack(shards.rows),
            **{name: tf.add_n(getattr(shards, name)) for name in summed},
        )

    def lookup(self, keys: tf.Tensor, reading: Reading) -> tf.Tensor:
        parts, places = self._route(keys)
        return self._stitch(keys, self._read(parts, reading), places, self._dim)

    def _read(self, parts: list[tf.Tensor], reading: Reading) -> list[tf.Tensor]:
        """Returns each shard's rows."""
        found = []
        for shard, keys in zip(self.shards, parts, strict=True):
            own = {"keys": keys, "dim": self._dim, "table_id": shard.id}
            found.append(ops.carls_lookup(shard.resource_handle, **own, **reading.op_arguments))
        return [own.values for own in found]

    def pool(self, flat: Flat, weights: tf.Tensor, reading: Reading) -> tf.Tensor:
        """Returns the weighted sum of each bag. Each shard sums its own rows."""
        parts = []
        for shard, keys, places in zip(self.shards, *self._route(flat.keys), strict=True):
            splits = tf.searchsorted(tf.cast(places, tf.int64), flat.splits, out_type=tf.int64)
            column = Column(keys, splits, self._padding)
            bags = Bags("keys", [column], "sum", weights=tf.gather(weights, places))
            sources = [Source(shard, reading.training.ticket is not None)]
            parts += feature_ops.look_up(sources, [bags], [0], reading)
        shape = len(parts), tf.size(flat.splits) - 1
        places = tf.reshape(tf.range(shape[0] * shape[1]), shape)
        return tf.reduce_sum(
            self._stitch(places, parts, tf.unstack(places, len(parts)), self._dim), 0
        )

    def _stitch(
        self, keys: tf.Tensor, parts: list[tf.Tensor], places: list[tf.Tensor], width: int
    ) -> tf.Tensor:
        inputs = tf.size(keys, tf.int64), parts, places, [0.0] * len(parts)
        rows = self._here(ops.carls_stitch, *inputs, width=width).rows
        rows.set_shape([None, width])
        return shaped_as(rows, keys)

    def counts(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        parts, places = self._route(keys)
        counts, stored = zip(*self._map(ops.carls_counts, parts), strict=True)
        flags = [tf.cast(part, tf.int32) for part in stored]
        return _unroute(keys, counts, places), _unroute(keys, flags, places) > 0

    def slots(self, keys: tf.Tensor) -> tf.Tensor:
        parts, places = self._route(keys)
        return _unroute(keys, self._map(ops.carls_slots, parts), places)

    def weigh(self, keys: tf.Tensor, sampler: bytes) -> tuple[tf.Tensor, tf.Tensor]:
        parts, places = self._route(keys)
        weights, totals = zip(*self._map(ops.carls_weigh, parts, sampler=sampler), strict=True)
        return _unroute(keys, weights, places), tf.add_n(totals)

    def to_tensors(self) -> tuple[tf.Tensor, tf.Tensor]:
        attributes = {"key_type": self._key_dtype, "dim": self._dim, "most_bytes": self._most_bytes}
        keys, values = zip(*self._each(ops.carls_to_tensors, **attributes), strict=True)
        return tf.concat(keys, 0), tf.concat(values, 0)

    def add(self, keys: tf.Tensor) -> None:
        self._map(ops.carls_add, self._route(keys)[0])

    def remove(self, keys: tf.Tensor) -> None:
        self._map(ops.carls_remove, self._route(keys)[0])

    def assign(self, assignment: Assignment) -> None:
        keys, values, counts, state, first_state = assignment
        check = self._here(ops.carls_check_assignment, *assignment)
        with tf.control_dependencies([check]):
            parts, places = self._route(keys)
            divided = (
                _divide(values, keys, places, self._dim),
                _divide(counts, keys, places),
                _divide(state, keys, places, state.shape[-1]),
            )
            floats = tf.reduce_max([tf.size(part, tf.int64) for part in (*divided[0], *divided[2])])
            with self._unless_too_large("A shard's part", 4 * floats, "Assign in batches."):
                self._map(ops.carls_assign, parts, *divided, first_slot=first_state)

    def last_seen(self, keys: tf.Tensor) -> tf.Tensor:
        parts, places = self._route(keys)
        times = self._map(ops.carls_last_seen, parts)
        return _unroute(keys, [own + 1 for own in times], places) - 1

    def set_clock(self, value: Count) -> None:
        self._each(ops.carls_set_clock, value)

    def prune(self, before: Count, min_count: Count) -> tf.Tensor:
        return tf.add_n(self._each(ops.carls_prune, before, min_count))

    def scale_counts(self, factor: tf.Tensor) -> None:
        self._each(ops.carls_scale_counts, factor)

    def flush(self) -> None:
        self._each(ops.carls_flush)

    def apply_gradients(self, scale: tf.Tensor) -> None:
        self._each(ops.carls_apply_gradients, scale)

    def rate_factor(self) -> tf.Tensor:
        return ops.carls_rate_factor(self.handles[0])

    def set_learning_rate(self, rate: tf.Tensor) -> None:
        self._each(ops.carls_set_learning_rate, rate)

    def gradient_norm(self) -> tf.Tensor:
        norms = tf.stack(self._each(ops.carls_gradient_norm))
        return tf.cast(tf.norm(tf.cast(norms, tf.float64)), tf.float32)

    def take_report(self, want_next: bool) -> StepReport:
        reports = self._each(ops.carls_exchange_report, want_next)
        return StepReport._make(tf.concat(parts, 0) for parts in zip(*reports, strict=True))


def _divide(
    given: tf.Tensor, keys: tf.Tensor, places: list[tf.Tensor], *width: int
) -> list[tf.Tensor]:
    """Returns each shard's part of what is given for `keys`, which may be nothing."""
    if given.shape == [0]:
        return [given] * len(places)
    flat = tf.reshape(given, [tf.size(keys), *width])
    return [tf.gather(flat, own) for own in places]


def _unroute(keys: tf.Tensor, parts: Sequence[tf.Tensor], places: list[tf.Tensor]) -> tf.Tensor:
    """Returns the shards' answers in the shape of `keys`, with zeros for padding."""
    answers = tf.concat(parts, 0)
    shape = tf.concat([[tf.size(keys)], tf.shape(answers)[1:]], 0)
    flat = tf.scatter_nd(tf.concat(places, 0)[:, None], answers, shape)
    flat.set_shape([None, *answers.shape[1:]])
    return shaped_as(flat, keys)

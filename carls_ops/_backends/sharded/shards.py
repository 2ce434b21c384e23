"""Calls a table's shards, and routes reads, writes and steps to them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from carls_ops._arguments.bagging import Bags, Column, Flat
from carls_ops._arguments.conversions import Arguments
from carls_ops._backends.backend import Assignment, Backend, Reading, Stats, pool_together
from carls_ops._backends.resource import LocalResource
from carls_ops._base.native import ops
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

T = TypeVar("T")
# TensorFlow sends a tensor between tasks as one protocol buffer, which ends at 2 GiB.
MOST_BYTES_SENT = 2**31 - 2**20


class Shards(Backend):
    def __init__(
        self,
        arguments: Arguments,
        config: DynamicEmbeddingConfig,
        shards: Sequence[LocalResource],
        devices: Sequence[str],
    ) -> None:
        super().__init__(arguments, shards)
        self.devices = devices
        self._options = {"config": config.SerializeToString(), "table_name": arguments.table_name}
        self._most_bytes = MOST_BYTES_SENT if "/job:" in devices[0] else -1

    def on_each(self, op: Callable[..., T], *inputs: Any, **attributes: Any) -> list[T]:
        return [op(handle, *inputs, **attributes) for handle in self.handles]

    def _map(self, op: Callable[..., T], *parts: Iterable[Any], **attributes: Any) -> list[T]:
        """As `on_each`, with inputs of each shard's own."""
        return [op(*inputs, **attributes) for inputs in zip(self.handles, *parts, strict=True)]

    def _here(self, op: Callable[..., T], *inputs: Any, **attributes: Any) -> T:
        """Runs an op that needs no shard, on the caller's CPU."""
        with tf.device("/CPU:0"):
            return op(*inputs, **self._options, **attributes)

    def _unless_too_large(
        self, what: str, size: tf.Tensor, remedy: str
    ) -> contextlib.AbstractContextManager[None]:
        """Returns a block whose ops run only if `size` bytes can be sent to a shard."""
        if self._most_bytes < 0:
            return contextlib.nullcontext()
        limit = f"bytes, but TensorFlow can send {self._most_bytes} between tasks. {remedy}"
        with tf.device("/CPU:0"):
            fits = size <= self._most_bytes
            check = tf.raw_ops.Assert(condition=fits, data=[f"{what} has", size, limit])
        return tf.control_dependencies([check])

    def _route(self, keys: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns each shard's keys, and their places in the flattened `keys`."""
        return self._here(ops.carls_route, keys, shards=len(self.devices))

    def by_key(self, op: Callable[..., T], keys: tf.Tensor, **attributes: Any) -> T:
        parts, places = self._route(keys)
        found = self._map(op, parts, **attributes)
        return tf.nest.map_structure(lambda *answers: _unroute(keys, answers, places), *found)

    def stats(self) -> Stats:
        shards = Stats(*zip(*(found := self.on_each(ops.carls_stats_v2)), strict=True))
        summed = ("rows", "bytes", "admissions", "evictions", "index_bytes", "turned_away")
        return Stats(*found[0])._replace(
            step=tf.reduce_max(tf.stack(shards.step)),
            search_recall=tf.reduce_mean(tf.stack(shards.search_recall)),
            clock=tf.reduce_max(tf.stack(shards.clock)),
            shard_rows=tf.stack(shards.rows),
            **{name: tf.add_n(getattr(shards, name)) for name in summed},
        )

    def lookup(self, keys: tf.Tensor, reading: Reading) -> tf.Tensor:
        parts, places = self._route(keys)
        found = self._read(parts, reading)
        return self._stitch(keys, found, places, self._dim + len(reading.biased))

    def _read(self, parts: list[tf.Tensor], reading: Reading) -> list[tf.Tensor]:
        """Returns each shard's rows."""
        arguments = self._of_lookup(reading)
        return [
            ops.carls_lookup(own.resource_handle, keys=keys, table_id=own.id, **arguments).values
            for own, keys in zip(self.resources, parts, strict=True)
        ]

    def _add_up(
        self, flat: Flat, reading: Reading, weights: tf.Tensor, owners: tf.Tensor
    ) -> tf.Tensor:
        """Each shard sums its own rows."""
        parts = []
        for shard, keys, places in zip(self.resources, *self._route(flat.keys), strict=True):
            splits = tf.searchsorted(tf.cast(places, tf.int64), flat.splits, out_type=tf.int64)
            column = Column(keys, splits, self._padding)
            bags = Bags("keys", [column], "sum", weights=tf.gather(weights, places))
            trains = reading.training.ticket is not None
            parts += pool_together([shard], [trains], [bags], [0], reading)
        return tf.reduce_sum(tf.stack(parts), 0)

    def _stitch(
        self, keys: tf.Tensor, parts: list[tf.Tensor], places: list[tf.Tensor], width: int
    ) -> tf.Tensor:
        inputs = tf.size(keys, tf.int64), parts, places, [0.0] * len(parts)
        rows = self._here(ops.carls_stitch, *inputs, width=width).rows
        rows.set_shape([None, width])
        return shaped_as(rows, keys)

    def weigh(self, keys: tf.Tensor, sampler: bytes) -> tuple[tf.Tensor, tf.Tensor]:
        parts, places = self._route(keys)
        weights, totals = zip(*self._map(ops.carls_weigh, parts, sampler=sampler), strict=True)
        return _unroute(keys, weights, places), tf.add_n(totals)

    def add(self, keys: tf.Tensor) -> None:
        self._map(ops.carls_add, self._route(keys)[0])

    def remove(self, keys: tf.Tensor) -> None:
        self._map(ops.carls_remove, self._route(keys)[0])

    def assign(self, assignment: Assignment) -> None:
        keys, values, counts, state, first_state, biased = assignment
        check = self._here(ops.carls_check_assignment, *assignment[:-1], biased=biased)
        with tf.control_dependencies([check]):
            parts, places = self._route(keys)
            divided = (
                _divide(values, keys, places, self._dim + biased),
                _divide(counts, keys, places),
                _divide(state, keys, places, state.shape[-1]),
            )
            floats = tf.reduce_max([tf.size(part, tf.int64) for part in (*divided[0], *divided[2])])
            with self._unless_too_large("A shard's part", 4 * floats, "Assign in batches."):
                self._map(ops.carls_assign, parts, *divided, first_slot=first_state, biased=biased)

    def gradient_norm(self) -> tf.Tensor:
        norms = tf.stack(self.on_each(ops.carls_gradient_norm))
        return tf.cast(tf.norm(tf.cast(norms, tf.float64)), tf.float32)


def _divide(
    given: tf.Tensor, keys: tf.Tensor, places: list[tf.Tensor], *width: int
) -> list[tf.Tensor]:
    """Returns each shard's part of what is given for `keys`, which may be nothing."""
    if given.shape == [0]:
        return [given] * len(places)
    flat = tf.reshape(given, [tf.size(keys), *width])
    return [tf.gather(flat, own) for own in places]


def in_parallel(function: Callable[..., T]) -> Callable[..., T]:
    """Runs a long call as a graph, since eager ops would visit the shards one at a time."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> T:
        if not tf.executing_eagerly():
            return function(*arguments, **keywords)
        return tf.function(lambda: function(*arguments, **keywords), autograph=False)()

    return call


def shaped_as(rows: tf.Tensor, leading: tf.Tensor, last: bool = False) -> tf.Tensor:
    """Gives the first axis of `rows` the shape of `leading`, less its last axis with `last`."""
    outer, known = tf.shape(leading), leading.shape
    if last:
        outer, known = outer[:-1], known[:-1]
    result = tf.reshape(rows, tf.concat([outer, tf.shape(rows)[1:]], 0))
    result.set_shape(known.concatenate(rows.shape[1:]))
    return result


def _unroute(keys: tf.Tensor, parts: Sequence[tf.Tensor], places: list[tf.Tensor]) -> tf.Tensor:
    """Returns the shards' answers in the shape of `keys`, with zeros for padding."""
    answers = tf.concat(parts, 0)
    shape = tf.concat([[tf.size(keys)], tf.shape(answers)[1:]], 0)
    flat = tf.scatter_nd(tf.concat(places, 0)[:, None], answers, shape)
    flat.set_shape([None, *answers.shape[1:]])
    return shaped_as(flat, keys)

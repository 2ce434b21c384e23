"""Calls a table's shards."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from carls_ops._arguments.conversions import Arguments
from carls_ops._backends.backend import Backend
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
        super().__init__(arguments)
        self._resources = shards
        self.devices = devices
        self._options = {"config": config.SerializeToString(), "table_name": arguments.table_name}
        self._most_bytes = MOST_BYTES_SENT if "/job:" in devices[0] else -1

    def _map(self, op: Callable[..., T], *parts: Iterable[Any], **attributes: Any) -> list[T]:
        """As `_each`, with inputs of each shard's own."""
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

    def _by_key(
        self, op: Callable[..., tf.Tensor], keys: tf.Tensor, **attributes: Any
    ) -> tf.Tensor:
        """Returns each key's answer from its own shard."""
        parts, places = self._route(keys)
        return unroute(keys, self._map(op, parts, **attributes), places)


def in_parallel(function: Callable[..., T]) -> Callable[..., T]:
    """Runs a long call as a graph, since eager ops would visit the shards one at a time."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> T:
        bound = functools.partial(function, *arguments, **keywords)
        return (
            tf.function(lambda: bound(), autograph=False)() if tf.executing_eagerly() else bound()
        )

    return call


def shaped_as(rows: tf.Tensor, leading: tf.Tensor, last: bool = False) -> tf.Tensor:
    """Gives the first axis of `rows` the shape of `leading`, less its last axis with `last`."""
    outer, known = tf.shape(leading), leading.shape
    if last:
        outer, known = outer[:-1], known[:-1]
    result = tf.reshape(rows, tf.concat([outer, tf.shape(rows)[1:]], 0))
    result.set_shape(known.concatenate(rows.shape[1:]))
    return result


def unroute(keys: tf.Tensor, parts: Sequence[tf.Tensor], places: list[tf.Tensor]) -> tf.Tensor:
    """Returns the shards' answers in the shape of `keys`, with zeros for padding."""
    answers = tf.concat(parts, 0)
    shape = tf.concat([[tf.size(keys)], tf.shape(answers)[1:]], 0)
    flat = tf.scatter_nd(tf.concat(places, 0)[:, None], answers, shape)
    flat.set_shape([None, *answers.shape[1:]])
    return shaped_as(flat, keys)

"""Recall, NDCG and reciprocal rank, from each example's best keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from carls_lite import _checks
from carls_ops._base.native import kernels

MEASURES = ("recall", "ndcg", "mrr")


def cutoffs(name: str, values: Any) -> tuple[int, ...]:
    """Returns distinct values of k."""
    if not isinstance(values, Sequence):
        raise _checks.wrong_type(name, values, "a list of integers")
    checked = [_checks.integer(f"One of {name}", k, 1, kernels.MAX_COUNT) for k in values]
    return tuple(dict.fromkeys(checked))


def depth(k: int, spare: tf.Tensor) -> tf.Tensor:
    """Returns how many keys to find for a cutoff. As many `spare` as positives settle any tie."""
    return tf.minimum(k + spare, kernels.MAX_COUNT)


class Hits(NamedTuple):
    """For each example, which of its best keys are positives, and how many it has."""

    found: tf.Tensor
    positives: tf.Tensor

    def measure(self, name: str, k: int) -> tf.Tensor:
        """Returns one of `MEASURES` for each example. Without positives it is 0."""
        found, positives = self.found[:, :k], tf.maximum(self.positives, 1)
        ranks = tf.range(1, k + 1, dtype=tf.float32)
        if name == "recall":
            return tf.reduce_sum(found, 1) / tf.cast(positives, tf.float32)
        if name == "mrr":
            return tf.reduce_max(found / ranks, 1)
        gains = 1 / tf.math.log1p(ranks)
        ideal = tf.gather(tf.cumsum(gains), tf.minimum(positives, k) - 1)
        return tf.reduce_sum(found * gains, 1) / ideal

    def is_open(self, scores: tf.Tensor, k: int) -> tf.Tensor:
        """Returns where a hit is in the last tie, to which a deeper search may add other keys."""
        in_last_tie = (self.found[:, :k] > 0) & (scores[:, :k] == scores[:, -1:])
        return tf.reduce_any(in_last_tie, 1) & (tf.shape(scores)[1] < kernels.MAX_COUNT)


def hits(
    best: tf.Tensor, scores: tf.Tensor, positives: tf.RaggedTensor, padding_key: bytes | int
) -> Hits:
    """`best` and their `scores` are `[examples, depth]`.

    The time is linear in the keys, however long one list is.
    """
    found, counts = found_in(positives, tf.RaggedTensor.from_tensor(best), padding_key)
    return Hits(_behind_ties(tf.reshape(found, tf.shape(best)), scores), counts)


def found_in(
    lists: tf.RaggedTensor, keys: tf.RaggedTensor, padding_key: bytes | int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns whether each of the flat `keys` is in its list, and each list's distinct keys."""
    real = tf.not_equal(lists.values, padding_key)
    own = tf.boolean_mask(lists.values, real)
    distinct_keys, ids = tf.unique(tf.concat([own, keys.values], 0), tf.int64)
    owners = tf.boolean_mask(lists.value_rowids(), real), keys.value_rowids()
    # One number stands for a list and a key. Those of `lists` get the first places.
    base = tf.size(distinct_keys, tf.int64) + 1
    pairs, places = tf.unique(tf.concat(owners, 0) * base + ids)
    distinct = tf.reduce_max(tf.concat([[-1], places[: tf.size(own)]], 0)) + 1
    counts = tf.math.unsorted_segment_sum(
        tf.ones([distinct], tf.int32), pairs[:distinct] // base, keys.nrows()
    )
    return places[tf.size(own) :] < distinct, counts


def _behind_ties(found: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """Moves each positive behind the other keys of its score.

    A search orders ties by key, and ids often follow popularity, which the model never learned.
    """
    falls = tf.cast(scores[:, 1:] != scores[:, :-1], tf.int32)
    groups = tf.cumsum(tf.pad(falls, [[0, 0], [1, 0]]), 1)
    return tf.cast(tf.sort(2 * groups + tf.cast(found, tf.int32), 1) % 2, tf.float32)

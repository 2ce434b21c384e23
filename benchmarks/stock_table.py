"""A table of stock TensorFlow ops, on which an example's model runs unchanged."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls


class StockTable(tf.Module):
    """Takes row numbers, and knows each row's count ahead. Its optimizer is that of `like`."""

    def __init__(self, like: carls.Table, counts: np.ndarray, power: float = 0.5) -> None:
        rule = like.config.gradient_descent_config
        self.decay = rule.weight_decay
        self.rate = tf.Variable(rule.learning_rate, trainable=False)
        self.rows = tf.Variable(like.lookup(tf.strings.as_string(tf.range(len(counts))), True))
        self.accumulators = tf.Variable(tf.fill(self.rows.shape, 1e-12), trainable=False)
        self.row_counts = tf.constant(counts)
        weights = (counts > 0) * counts**power
        self.log_chances = tf.constant(
            np.log(np.maximum(weights / weights.sum(), 1e-30)), tf.float32
        )
        self.cumulative = tf.constant(np.cumsum(weights / weights.sum()))

    def set_learning_rate(self, rate: tf.Tensor) -> None:
        self.rate.assign(rate)

    def lookup(self, ids: Any, training: bool, combiner: str = "", count: bool = True) -> tf.Tensor:
        if not combiner:
            return tf.gather(self.rows, _numbers(ids))
        distinct, places = tf.unique(_numbers(ids.values))
        rows = tf.gather(self.rows, distinct)
        return tf.sparse.segment_mean(rows, places, ids.value_rowids(), ids.nrows())

    def sampled_softmax_loss(
        self, ids: Any, inputs: tf.Tensor, slots: Any, *, temperature: float, **options: Any
    ) -> tf.Tensor:
        """Under a cosine, with shared negatives. To spare a mask, a positive may be one of them."""
        queries = tf.math.l2_normalize(inputs, 1) / temperature
        several = isinstance(ids, tf.RaggedTensor)
        drawn = slots - (tf.reduce_max(ids.row_lengths()) if several else 1)
        chances = tf.random.uniform([drawn], 0, self.cumulative[-1], tf.float64)
        negatives = tf.searchsorted(self.cumulative, chances, out_type=tf.int64)
        log_counts = tf.gather(self.log_chances, negatives) + tf.math.log(
            tf.cast(drawn, tf.float32)
        )
        # A cosine is bounded, so the sum needs no shift, and the corrections can follow the exp.
        powers = tf.exp(tf.matmul(queries, self._unit_rows(negatives), transpose_b=True))
        sums = tf.linalg.matvec(powers, tf.exp(-log_counts))
        if not several:
            scores = tf.reduce_sum(queries * self._unit_rows(ids), 1)
            own = tf.exp(scores - tf.gather(self.log_chances, ids)) / tf.cast(drawn, tf.float32)
            return tf.reduce_mean(tf.math.log1p(sums / own))
        owners = ids.value_rowids()
        scores = tf.reduce_sum(tf.gather(queries, owners) * self._unit_rows(ids.values), 1)
        return tf.math.log(sums) - tf.math.segment_mean(scores, owners)

    def _unit_rows(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.math.l2_normalize(tf.gather(self.rows, ids), 1)

    def apply(self, gradient: tf.IndexedSlices) -> None:
        touched, places = tf.unique(gradient.indices)
        shrinking = tf.fill([tf.size(touched), self.rows.shape[1]], 1 - self.rate * self.decay)
        self.rows.scatter_mul(tf.IndexedSlices(shrinking, touched))
        tf.raw_ops.ResourceSparseApplyAdagrad(
            var=self.rows.handle,
            accum=self.accumulators.handle,
            lr=self.rate,
            grad=tf.math.unsorted_segment_sum(gradient.values, places, tf.size(touched)),
            indices=touched,
        )

    # For evaluation, which is not timed.

    def to_tensors(self) -> tuple[tf.Tensor, tf.Tensor]:
        ids = tf.where(self.row_counts > 0)[:, 0]
        return tf.strings.as_string(ids), tf.gather(self.rows, ids)

    def counts(self, keys: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.row_counts, _numbers(keys))


def numbered(*files: dict[str, list[str]]) -> Sequence[dict[str, list[str]]]:
    """Returns the same lists with users and items named by numbers from 0."""
    users: dict[str, str] = {}
    items: dict[str, str] = {}
    return [
        {
            users.setdefault(user, str(len(users))): [
                items.setdefault(item, str(len(items))) for item in own
            ]
            for user, own in lists.items()
        }
        for lists in files
    ]


def _numbers(keys: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_number(keys, tf.int64) if keys.dtype == tf.string else keys

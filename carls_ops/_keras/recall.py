"""The ranking metrics of the loss layers."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from carls_ops._arguments.conversions import KeyLists, KeysLike
from carls_ops._base.results import TopKResult
from carls_ops._models import ranks
from carls_ops._table.table import Table


class Ranking(keras.metrics.Mean):
    """The weighted mean of one of `_ranks.MEASURES` over an example's best `k` keys.

    It is computed at inference alone, and elsewhere reports nothing in place of a zero.
    """

    def __init__(self, measure: str, k: int) -> None:
        self.measure, self.k = measure, k
        super().__init__(name=self.plain_name, dtype="float32")
        # Whether the step that is being traced updates it.
        self.traced = False

    @property
    def plain_name(self) -> str:
        return f"{self.measure}_at_{self.k}"

    def result(self) -> Any:
        measured = bool(self.count.value != 0) if tf.executing_eagerly() else self.traced
        return super().result() if measured else {}


def search(
    metrics: Sequence[Ranking],
    table: Table,
    inputs: tf.Tensor,
    positives: tf.Tensor,
    positive_counts: tf.Tensor,
    similarity: str,
    exclude: KeysLike,
) -> TopKResult:
    """Returns enough of the best keys for all metrics."""
    # The inputs of a masked example may be anything.
    queries = tf.where(positive_counts[..., None] > 0, inputs, 0.0)
    most = ranks.depth(max(metric.k for metric in metrics), tf.shape(positives)[-1])
    return table.top_k(queries, most, similarity=similarity, exclude=exclude, fallback=None)


def update(
    metrics: Sequence[Ranking],
    best: TopKResult,
    table: Table,
    positives: tf.Tensor,
    positive_counts: tf.Tensor,
    weights: tf.Tensor,
) -> None:
    """`positives` is `[..., P]`."""
    lists = table._args.listed(KeyLists.padded(positives), best.keys)
    keys, scores = (tf.reshape(part, [-1, tf.shape(part)[-1]]) for part in best)
    hits = ranks.hits(keys, scores, lists, table.padding_key)
    weights = tf.reshape(tf.where(positive_counts > 0, weights, 0.0), [-1])
    for metric in metrics:
        metric.update_state(hits.measure(metric.measure, metric.k), weights)

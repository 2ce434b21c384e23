"""The recall metrics of the loss layers."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from carls_ops import _keras_calls
from carls_ops._arguments import KeysLike
from carls_ops._table import Table


class Recall(keras.metrics.Mean):
    """The weighted mean share of an example's positives among its best `k` keys.

    It is computed at inference alone, and elsewhere reports nothing in place of a zero.
    """

    def __init__(self, k: int) -> None:
        super().__init__(name=f"recall_at_{k}", dtype="float32")
        self.k = k
        # Whether the step that is being traced updates it.
        self.traced = False

    def result(self) -> Any:
        measured = bool(self.count.value != 0) if tf.executing_eagerly() else self.traced
        return super().result() if measured else {}


def name_apart(layer: Any) -> None:
    """Names a loss layer's metrics for the model that is listing them. It may be in several."""
    owners = _keras_calls.running("metrics")
    if not owners:
        return
    layers = owners[-1]["self"]._flatten_layers()
    for metric in layer._recalls:
        rivals = [other for other in layers if _measures(other, metric.k)]
        # Layers of different inner models may have one name.
        namesakes = [other for other in rivals if other.name == layer.name]
        prefix = f"{layer.name}_" if len(rivals) > 1 else ""
        if len(namesakes) > 1:
            prefix += f"{namesakes.index(layer) + 1}_"
        metric.name = f"{prefix}recall_at_{metric.k}"


def _measures(layer: keras.layers.Layer, k: int) -> bool:
    return any(isinstance(metric, Recall) and metric.k == k for metric in layer._metrics)


def search(
    metrics: Sequence[Recall],
    table: Table,
    inputs: tf.Tensor,
    positive_counts: tf.Tensor,
    similarity: str,
    exclude: KeysLike,
) -> tf.Tensor:
    """Returns enough of the best keys for all metrics."""
    # The inputs of a masked example may be anything.
    queries = tf.where(positive_counts[..., None] > 0, inputs, 0.0)
    most = max(metric.k for metric in metrics)
    return table.top_k(queries, most, similarity=similarity, exclude=exclude).keys


def update(
    metrics: Sequence[Recall],
    best: tf.Tensor,
    table: Table,
    positives: tf.Tensor,
    positive_counts: tf.Tensor,
    weights: tf.Tensor,
) -> None:
    """`positives` is `[..., P]`."""
    unmasked = positive_counts > 0
    found = tf.reduce_any(best[..., None] == positives[..., None, :], -1)
    hits = tf.cast(found & tf.not_equal(best, table.padding_key), tf.float32)
    for metric in metrics:
        shares = tf.reduce_sum(hits[..., : metric.k], -1) / tf.maximum(positive_counts, 1.0)
        metric.update_state(
            tf.reshape(shares, [-1]), tf.reshape(tf.where(unmasked, weights, 0.0), [-1])
        )

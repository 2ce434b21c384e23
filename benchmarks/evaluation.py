"""Exact evaluation over all rows."""

from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness


def race(*, recall: bool, rows: int = 2**20, dim: int = 128, batch: int = 256) -> harness.Race:
    random = np.random.default_rng(0)
    values = harness.gaussian(random, rows, dim, deviation=0.2)
    matrix = tf.Variable(values)
    layer = carls.layers.SampledSoftmax(harness.table_of(values), 1, recall_at=[20] * recall)
    ids = [random.integers(rows, size=batch) for _ in range(harness.BATCHES)]
    inputs = [harness.gaussian(random, batch, dim) + 2 * values[part] for part in ids]

    def our_evaluation(keys: tf.Tensor, queries: tf.Tensor) -> Any:
        return [
            layer(queries, keys, training=False),
            *(metric.result() for metric in layer.metrics),
        ]

    def peer_evaluation(labels: tf.Tensor, queries: tf.Tensor) -> Any:
        logits = tf.matmul(queries, matrix, transpose_b=True)
        results = [tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)]
        if recall:
            results.append(
                tf.reduce_mean(tf.cast(tf.math.in_top_k(labels, logits, 20), tf.float32))
            )
        return results

    ours = harness.on_batches(
        our_evaluation, list(zip(map(harness.keys_of, ids), inputs, strict=True))
    )
    stock = harness.on_batches(peer_evaluation, list(zip(ids, inputs, strict=True)))
    for result, expected in zip(ours(0), stock(0), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-3)
    return harness.Race(ours, {"matmul, cross entropy" + ", in_top_k" * recall: stock})

"""The exact top k of a table."""

import functools
from typing import Any

import faiss
import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness


@functools.lru_cache(maxsize=1)
def _contenders(rows: int, dim: int) -> tuple[carls.Table, tf.Variable, Any]:
    values = harness.gaussian(np.random.default_rng(0), rows, dim)
    index = faiss.IndexFlatIP(dim)
    index.add(values)
    return harness.table_of(values), tf.Variable(values), index


def race(*, queries: int, rows: int = 2**20, dim: int = 128, k: int = 100) -> harness.Race:
    table, matrix, index = _contenders(rows, dim)
    random = np.random.default_rng(1)
    batches = [[harness.gaussian(random, queries, dim)] for _ in range(harness.BATCHES)]

    ours = harness.on_batches(lambda inputs: table.top_k(inputs, k), batches)
    stock = harness.on_batches(
        lambda inputs: tf.math.top_k(tf.matmul(inputs, matrix, transpose_b=True), k), batches
    )

    def flat_index(number: int) -> Any:
        return index.search(batches[number % len(batches)][0], k)

    keys, scores = ours(0)
    # Near ties may swap, so compare the scores, and check that each key has its score.
    for expected in (stock(0).values, flat_index(0)[0]):
        np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-4)
    found = tf.gather(matrix, harness.ids_of(keys))
    np.testing.assert_allclose(scores, tf.linalg.matvec(found, batches[0][0]), rtol=1e-4, atol=1e-4)
    return harness.Race(ours, {"matmul + top_k": stock, "Faiss IndexFlatIP": flat_index})

"""The exact top k of a table."""

import functools
from typing import Any

import faiss
import numpy as np
import tensorflow as tf

from benchmarks import harness


@functools.lru_cache(maxsize=1)
def _contenders(rows: int, dim: int, cosine: bool, key_dtype: str) -> tuple[Any, tf.Variable, Any]:
    values = harness.gaussian(np.random.default_rng(0), rows, dim)
    table = harness.table_of(values, key_dtype)
    if cosine:  # The peers get rows that are normalised ahead.
        faiss.normalize_L2(values)
    index = faiss.IndexFlatIP(dim)
    index.add(values)
    return table, tf.Variable(values), index


def race(
    *,
    queries: int,
    rows: int = 2**20,
    dim: int = 128,
    k: int = 100,
    similarity: str = "dot",
    excluded: int = 0,
    key_dtype: str = "string",
) -> harness.Race:
    """Each query excludes its `excluded` best rows. For that the peers only search further."""
    table, matrix, index = _contenders(rows, dim, similarity == "cosine", key_dtype)
    random = np.random.default_rng(1)
    inputs = [harness.gaussian(random, queries, dim) for _ in range(harness.BATCHES)]
    for batch in inputs:
        faiss.normalize_L2(batch)
    stock = harness.on_batches(
        lambda batch: tf.math.top_k(tf.matmul(batch, matrix, transpose_b=True), k + excluded),
        [[batch] for batch in inputs],
    )

    def flat_index(number: int) -> Any:
        return index.search(inputs[number % len(inputs)], k + excluded)

    ours = harness.on_batches(
        lambda batch, exclude=None: table.top_k(batch, k, similarity=similarity, exclude=exclude),
        [
            [batch, harness.keys_of(flat_index(number)[1][:, :excluded], key_dtype)]
            if excluded
            else [batch]
            for number, batch in enumerate(inputs)
        ],
    )
    keys, scores = ours(0)
    # Near ties may swap, so compare the scores, and check that each key has its score.
    own_scores = tf.linalg.matvec(tf.gather(matrix, harness.ids_of(keys)), inputs[0])
    for expected in (stock(0).values[:, excluded:], flat_index(0)[0][:, excluded:], own_scores):
        np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-5)
    peers = {"matmul + top_k": stock, "Faiss IndexFlatIP": flat_index}
    if (
        rows * dim <= 2**20
    ):  # Here the call of a tf.function, which Faiss is spared, is what counts.
        peers["Faiss inside tf.function"] = harness.on_batches(
            lambda batch: tf.numpy_function(
                lambda x: index.search(x, k), [batch], [tf.float32, tf.int64]
            ),
            [[batch] for batch in inputs],
        )
    return harness.Race(ours, peers)


def release() -> None:
    """Frees the table that races of one size share."""
    _contenders.cache_clear()

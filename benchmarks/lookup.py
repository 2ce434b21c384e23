"""Reading the rows of uniformly drawn keys."""

import numpy as np
import tensorflow as tf

from benchmarks import harness


def race(
    *,
    keys: int = 65536,
    rows: int = 2**20,
    dim: int = 64,
    key_dtype: str = "string",
) -> harness.Race:
    random = np.random.default_rng(0)
    values = harness.gaussian(random, rows, dim)
    batches = [
        [harness.keys_of(random.integers(rows, size=keys), key_dtype)]
        for _ in range(harness.BATCHES)
    ]
    table = harness.table_of(values, key_dtype)
    matrix = tf.Variable(values)
    ids = np.arange(rows)
    vocabulary = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(harness.keys_of(ids, key_dtype), ids), 0
    )

    ours = harness.on_batches(lambda wanted: table.lookup(wanted), batches)
    stock = harness.on_batches(lambda wanted: tf.gather(matrix, vocabulary.lookup(wanted)), batches)
    np.testing.assert_array_equal(ours(0), stock(0))
    return harness.Race(ours, {"StaticHashTable + gather": stock})

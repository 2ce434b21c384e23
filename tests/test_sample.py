"""Table.sample on every store. kernels/search/softmax_sample_test.cc has more of its statistics."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gaussian, names, state_of, table_of, train


def numbered(values):
    return table_of(values, np.arange(len(values)), key_dtype="int64")


def assert_drawn_from(counts, probabilities):
    """Pearson's statistic is within five deviations of its mean."""
    expected = counts.sum() * np.asarray(probabilities)
    freedom = len(expected) - 1
    assert np.sum((counts - expected) ** 2 / expected) < freedom + 5 * np.sqrt(2 * freedom)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def test_ordered_pairs_are_drawn_without_replacement():
    scores, temperature = np.array([0.3, -0.5, 1, 0, 0.8]), 0.5
    drawn = numbered(scores[:, None]).sample(
        np.ones((20_000, 1)), 2, temperature=temperature, exclude=[4] * 20_000
    )
    p = np.exp(log_softmax(scores[:4] / temperature))
    pairs = list(itertools.permutations(range(4), 2))
    counts = np.array([(drawn.keys.numpy() == pair).all(1).sum() for pair in pairs])
    assert counts.sum() == 20_000
    assert_drawn_from(counts, [p[a] * p[b] / (1 - p[a]) for a, b in pairs])


@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_log_probs_are_the_softmax_over_the_keys_not_excluded(similarity):
    values, queries = gaussian(3000, 21), gaussian(140, 21, seed=1)
    values[7] = queries[3] = 0
    exclude = tf.ragged.constant([list(range(q % 9)) + [10**9] * (q % 2) for q in range(140)])
    keys, log_probs = numbered(values).sample(
        queries, 30, similarity=similarity, temperature=2, exclude=exclude
    )
    if similarity == "cosine":
        values, queries = (
            x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-9)
            for x in (values, queries)
        )
    logits = queries.astype(float) @ values.T / 2
    logits[np.arange(3000) < np.arange(140)[:, None] % 9] = -np.inf
    assert_close(log_probs, np.take_along_axis(log_softmax(logits), keys.numpy(), 1))
    assert np.isfinite(log_probs).all()
    assert all(len(set(row)) == 30 for row in keys.numpy())


def test_a_cold_draw_is_the_top_k():
    table, queries = numbered(gaussian(2000, 8)), gaussian(3, 4, 8, seed=1)
    draw = tf.function(lambda n, temperature: table.sample(queries, n, temperature=temperature))
    np.testing.assert_array_equal(
        draw(tf.constant(5), tf.constant(1e-7)).keys, table.top_k(queries, 5).keys
    )


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_short_results_end_in_padding(rows):
    keys, log_probs = table_of(np.ones((rows, 2))).sample([1, 1], 4, exclude=["k0"])
    left = names(rows)[1:]
    assert sorted(keys.numpy()[: len(left)]) + list(keys.numpy()[len(left) :]) == left + [b""] * (
        4 - len(left)
    )
    np.testing.assert_allclose(np.exp(log_probs), [0.5] * len(left) + [0] * (4 - len(left)), 1e-6)


def test_draws_follow_the_seed_and_leave_training_alone():
    tables = [table_of(gaussian(500, 2)) for _ in range(3)]
    draws = [
        [table.sample([0, 0], 9).keys.numpy().tolist() for _ in range(2)] for table in tables[:2]
    ]
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]
    for table in tables:
        train(table, lambda t=table: t.sampled_softmax_loss(["k0"], [[1.0, 2.0]], 9))
    assert state_of(tables[0]) == state_of(tables[2])


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda sample: sample([1], 1, temperature=0), ValueError, "temperature is 0"),
        (lambda sample: sample([1], 0), ValueError, "n is 0"),
        (lambda sample: sample([1], 1, similarity="l2"), ValueError, "similarity is 'l2'"),
        (lambda sample: sample([np.nan], 1), tf.errors.InvalidArgumentError, "inputs holds nan"),
        (
            lambda sample: sample([1e30], 1, temperature=1e-30),
            tf.errors.InvalidArgumentError,
            "too large for float32",
        ),
        (
            lambda sample: tf.function(sample)([1], 1, temperature=tf.constant(-1.0)),
            tf.errors.InvalidArgumentError,
            "temperature is -1",
        ),
    ],
)
def test_a_bad_value_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call(table_of([[1], [2]]).sample)

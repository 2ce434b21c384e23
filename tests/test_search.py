"""top_k against brute force in float64. kernels/scan/exact_test.cc has the hard cases."""

import numpy as np
import pytest
import tensorflow as tf
from support import gaussian, names, table_of, train

import carls_ops as carls
from carls_ops._base.native import ops

both_similarities = pytest.mark.parametrize("similarity", ["dot", "cosine"])


def numbered(values, **options):
    return table_of(values, np.arange(len(values)), key_dtype="int64", **options)


def check(table, queries, k, similarity="dot", exclude=None, allow=None):
    """Checks the result on a table of int64 keys, up to float32's rounding of each score."""
    found, scores = (
        part.numpy()
        for part in table.top_k(queries, k, similarity=similarity, exclude=exclude, allow=allow)
    )
    keys, values = (part.numpy() for part in table.to_tensors())
    order = np.argsort(keys)
    keys, values, queries = keys[order], values[order].astype(float), np.asarray(queries, float)
    if similarity == "cosine":
        values, queries = (
            x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)
            for x in (values, queries)
        )
    exact = queries @ values.T
    rounding = 2e-6 * np.abs(queries) @ np.abs(values).T + 1e-43
    for q in range(len(queries)):
        eligible = np.ones(len(keys), bool) if allow is None else np.isin(keys, allow)
        eligible &= ~np.isin(keys, [] if exclude is None else exclude[q])
        count = min(k, eligible.sum())
        assert (found[q, count:] == -1).all()
        assert (scores[q, count:] == -np.inf).all()
        best = np.searchsorted(keys, found[q, :count])
        assert (keys[best] == found[q, :count]).all()
        assert len(set(best)) == count
        assert eligible[best].all()
        assert (np.abs(scores[q, :count] - exact[q, best]) <= rounding[q, best]).all()
        ranks = list(zip(-scores[q, :count], found[q, :count], strict=True))
        assert ranks == sorted(ranks)
        eligible[best] = False
        if count:
            assert ((exact[q] - rounding[q])[eligible] <= scores[q, count - 1]).all()


@both_similarities
@pytest.mark.usefixtures("instruction_set")
def test_every_instruction_set_finds_the_best(similarity):
    table = numbered(gaussian(3001, 67))
    check(table, gaussian(15, 67, seed=1), 10, similarity)
    check(table, gaussian(37, 67, seed=1), 10, similarity, allow=np.arange(0, 3001, 3))


def test_many_queries_get_long_answers():
    check(numbered(gaussian(20_001, 50)), gaussian(70, 50, seed=1), 5000)


@both_similarities
def test_denormals_count_although_tensorflows_threads_flush_them(similarity):
    check(numbered(gaussian(5000, 72) * 1e-40), gaussian(11, 72, seed=1), 20, similarity)


@both_similarities
@pytest.mark.parametrize("queries", [1, 40])
def test_equal_scores_put_the_smaller_key_first(similarity, queries):
    random = np.random.default_rng(0)
    rows = np.tile(gaussian(19), (30_000, 1))
    integers = random.permutation(30_000) - 15_000
    strings = [bytes([key % 256, key // 256]) for key in random.permutation(30_000).tolist()]
    for keys, options in [(integers.tolist(), {"key_dtype": "int64"}), (strings, {})]:
        found = table_of(rows, keys, **options).top_k(
            gaussian(queries, 19), 300, similarity=similarity
        )
        assert found.keys.numpy().tolist() == [sorted(keys)[:300]] * queries


@both_similarities
def test_a_zero_vector_scores_zero(similarity):
    table = table_of([[-1, 0], [0, 0], [1, 0]])
    keys, scores = table.top_k([[0, 0], [1, 0]], 3, similarity=similarity)
    assert keys.numpy().tolist() == [names(3), names(3)[::-1]]
    assert scores.numpy().tolist() == [[0, 0, 0], [1, 0, -1]]


def test_a_zero_query_gets_the_smallest_keys_that_it_may_have():
    table = table_of(gaussian(900, 2), np.random.default_rng(0).permutation(900), key_dtype="int64")
    found = table.top_k(np.zeros((2, 2)), 3, exclude=[[0, 2], []], allow=np.arange(900)[::-2] - 1)
    assert found.keys.numpy().tolist() == [[4, 6, 8], [0, 2, 4]]


@pytest.mark.parametrize("rows", [0, 3])
def test_short_results_end_in_padding(rows):
    keys, scores = table_of(np.ones((rows, 2))).top_k([1, 1], 5)
    assert keys.numpy().tolist() == names(rows) + [b""] * (5 - rows)
    assert scores.numpy().tolist() == [2] * rows + [-np.inf] * (5 - rows)


@both_similarities
@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.parametrize("allow", [None, [], [5, 5, -1, 10**9, 7], list(range(0, 4000, 2)) * 2])
def test_exclude_and_allow(similarity, count, allow):
    table, queries = numbered(gaussian(4000, 12)), gaussian(count, 12, seed=1)
    queries[1::4] = 0
    best = table.top_k(queries, 300, similarity=similarity).keys.numpy().tolist()
    exclude = [[10**9, -1, 5] * q + own[: 37 * q : 2] for q, own in enumerate(best)]
    check(table, queries, 25, similarity, exclude, allow)
    check(table, queries, 25, similarity, tf.ragged.constant(exclude).to_tensor(-1).numpy(), allow)


def test_leading_axes_and_a_tensor_for_k():
    table, queries = table_of(gaussian(50, 3)), gaussian(2, 4, 3, seed=1)
    exclude = table.top_k(queries, 1).keys[..., 0]
    search = tf.function(lambda k: table.top_k(queries, k, exclude=exclude).keys)
    for k in (2, 5):
        np.testing.assert_array_equal(
            search(tf.constant(k)), table.top_k(queries, k + 1).keys[..., 1:]
        )
    assert table.top_k(tf.zeros([0, 3]), 2).keys.shape == (0, 2)


def test_a_search_sees_every_kind_of_change():
    random = np.random.default_rng(0)
    table = numbered(
        gaussian(500, 8),
        optimizer=carls.optimizers.sgd(30),
        initializer=carls.initializers.normal(0, 2),
    )
    queries = gaussian(30, 8, seed=1)
    own = carls.samplers.uniform(shared=False)
    changes = [
        lambda keys: table.assign(keys, 3 * random.standard_normal((30, 8))),
        table.add,
        table.remove,
        lambda keys: table.remove(table.top_k(queries, 2).keys),
        lambda keys: train(table, lambda: -0.02 * table.lookup(keys) * queries),
        lambda keys: train(table, lambda: -table.sampled_softmax_loss(keys, queries, 9)),
        lambda keys: train(
            table, lambda: -table.sampled_softmax_loss(keys, queries, 9, sampler=own)
        ),
    ]
    for _ in range(60):
        for change in random.choice(changes, random.integers(1, 4)):
            change(random.integers(900, size=30))
        check(table, queries, 5)


@pytest.mark.one_store
def test_the_op_in_older_graphs_still_searches():
    table = table_of([[1], [2], [3], [4]])
    handle = table._backend.handles[0]
    options = {"similarity": "dot", "has_exclude": True, "has_allow": True}
    found = ops.carls_top_k(handle, [[1.0]], 2, [["k2"]], [], ["k0", "k1", "k2"], **options)
    assert found.keys.numpy().tolist() == [[b"k1", b"k0"]]

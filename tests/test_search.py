"""top_k against brute force in float64."""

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
@pytest.mark.parametrize("dim", [1, 2, 7, 64, 67, 130, 1001])
@pytest.mark.usefixtures("instruction_set")
def test_every_instruction_set_searches_any_dim(similarity, dim):
    table = numbered(gaussian(3001, dim))
    check(table, gaussian(15, dim, seed=1), 10, similarity)
    check(table, gaussian(37, dim, seed=1), 10, similarity, allow=np.arange(0, 3001, 3))


@pytest.mark.parametrize("queries", [1, 3, 16, 70, 300])
@pytest.mark.parametrize("k", [1, 100, 5000])
def test_any_number_of_queries_and_k(queries, k):
    check(numbered(gaussian(70_001, 50)), gaussian(queries, 50, seed=1), k)


def test_the_largest_dim():
    check(numbered(gaussian(200, 16384)), gaussian(5, 16384, seed=1), 3)


def hard_rows(kind, count, dim, seed):
    random = np.random.default_rng(seed)
    values = gaussian(count, dim, seed=seed)
    return {
        "heavy tails": lambda: random.standard_cauchy((count, dim)) ** 3,
        "near twins": lambda: gaussian(dim) + 1e-4 * values,
        "one dominant column": lambda: values + 1e4 * (np.arange(dim) == 3),
        "mostly zero rows": lambda: values * (random.random((count, 1)) < 0.002 + 3 / count),
        "sparse": lambda: values * (random.random((count, dim)) < 0.03),
        "denormals": lambda: values * (1e-40 if count > 100 else 1),
        "all sizes": lambda: (
            values * 10.0 ** random.uniform(-40 if count > 100 else -8, 15, (count, 1))
        ),
        "one sign": lambda: np.full((count, dim), (-1.0) ** seed) + 0.01 * values,
        "signs": lambda: np.sign(values),
        "rising": lambda: np.abs(values) * 0.01 + np.linspace(0, 1, count)[:, None],
    }[kind]().astype(np.float32)


@both_similarities
@pytest.mark.parametrize(
    "kind",
    [
        "heavy tails",
        "near twins",
        "one dominant column",
        "mostly zero rows",
        "sparse",
        "denormals",
        "all sizes",
        "one sign",
        "signs",
        "rising",
    ],
)
@pytest.mark.usefixtures("instruction_set")
def test_data_that_hurts_quantising(similarity, kind):
    table = numbered(hard_rows(kind, 5000, 72, 0))
    queries = np.concatenate(
        [hard_rows(kind, 6, 72, 1), hard_rows(kind, 2, 72, 2), gaussian(3, 72, seed=3)]
    )
    check(table, queries, 20, similarity)
    check(table, queries[:1], 20, similarity)


@both_similarities
def test_rows_near_the_end_of_float32(similarity):
    values = np.clip(gaussian(500, 40), -3, 3) * np.float32(1e38)
    check(numbered(values), gaussian(5, 40, seed=1) * 1e-10, 7, similarity)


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
    handle = table._backend._resource.resource_handle
    options = {"similarity": "dot", "has_exclude": True, "has_allow": True}
    found = ops.carls_top_k(handle, [[1.0]], 2, [["k2"]], [], ["k0", "k1", "k2"], **options)
    assert found.keys.numpy().tolist() == [[b"k1", b"k0"]]


@both_similarities
@pytest.mark.one_store
def test_rows_that_gain_an_offset_or_change_their_norms_stay_exact(similarity):
    table, queries = numbered(gaussian(9000, 16)), gaussian(9, 16, seed=1)
    sizes = np.random.default_rng(0).lognormal(0, 2, (9000, 1))
    for turn, change in enumerate([lambda x: x + 50, lambda x: x * sizes, lambda x: x**9, abs]):
        rows = change(gaussian(9000, 16, seed=turn))
        for keys in np.split(np.arange(9000), [30, 4000]):
            table.assign(keys, rows[keys])
            check(table, queries, 10, similarity)

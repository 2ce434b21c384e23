"""A search for less than full recall keeps its promise, and changes nothing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support import gaussian, saved_bytes, table_of, train
from test_search import both_similarities, check, hard_rows

import carls_ops as carls

DIM = 24
ROWS = 60_000
TOLERANCE = 0.01


def clustered(count, seed, topics=0):
    """Rows near a curved surface of few dimensions, with norms that differ, as trained ones are."""
    random = np.random.default_rng(seed)
    hidden = random.standard_normal((count, 5))
    rows = np.sin(hidden @ gaussian(5, DIM, seed=topics) / 2) + 0.1 * gaussian(
        count, DIM, seed=seed
    )
    return np.float32(rows * random.lognormal(0, 0.15, (count, 1)))


def trained_like(**options):
    return table_of(clustered(ROWS, 1), np.arange(ROWS), key_dtype="int64", **options)


def delivered(table, queries, k, recall, batch=None, **options):
    """Returns the recall, once it has checked that the keys are distinct and have their scores."""
    batch = batch or len(queries)
    parts = [
        table.top_k(queries[start : start + batch], k, recall=recall, **options)
        for start in range(0, len(queries), batch)
    ]
    keys, scores = (np.concatenate(part) for part in zip(*parts, strict=True))
    similarity = options.get("similarity", "dot")
    np.testing.assert_array_equal(table.score(queries, keys, similarity=similarity), scores)
    assert (scores[:, :-1] >= scores[:, 1:]).all()
    exact = table.top_k(queries, k, **options).keys.numpy()
    assert ((keys == -1) == (exact == -1)).all()
    assert all(len(set(own) - {-1}) == np.sum(own != -1) for own in keys)
    return np.mean([np.isin(own, found).mean() for own, found in zip(exact, keys, strict=True)])


def settle(table, k=20, recall=0.9, **options):
    """Searches until the table has audits enough to leave rows out."""
    for seed in range(100, 103):
        table.top_k(clustered(700, seed), k, recall=recall, **options)
    assert recall <= table.stats()["search_recall"] < 1


@both_similarities
@pytest.mark.parametrize("k", [1, 10, 200])
def test_the_recall_is_delivered_and_estimated(similarity, k):
    table = trained_like()
    for recall in (0.5, 0.8, 0.95, 0.99):
        table.top_k(clustered(1500, 3), k, recall=recall, similarity=similarity)
        found = delivered(table, clustered(1500, 2), k, recall, similarity=similarity)
        assert found >= recall - TOLERANCE
        assert recall <= table.stats()["search_recall"] <= found + 0.04
        assert found < 1 or recall > 0.8, "It did not leave anything out."


@both_similarities
@pytest.mark.one_store
@pytest.mark.parametrize("batch", [1, 600])
def test_queries_of_a_new_kind_get_their_recall_at_once(similarity, batch):
    table = trained_like()
    settle(table, similarity=similarity)
    for queries in (
        gaussian(600, DIM),
        clustered(600, 2, topics=1),
        np.abs(clustered(600, 3)),
        -clustered(600, 4),
    ):
        assert delivered(table, queries, 20, 0.9, batch, similarity=similarity) >= 0.9 - TOLERANCE


@both_similarities
def test_filters_get_their_recall_and_pass_no_other_key(similarity):
    table, queries, keys = trained_like(), clustered(800, 2), np.arange(ROWS)
    settle(table, similarity=similarity)
    rows = clustered(ROWS, 1)
    sides = {"half": keys % 2 == 0, "tenth": keys % 10 == 1, "rare": keys % 5000 == 0}
    sides |= {"one side": rows[:, 0] > 0, "a corner": (rows[:, :2] > 0.3).all(1)}
    for tag, passes in sides.items():
        table.tag(keys[passes], tag)
        options = {"similarity": similarity, "with_tags": tag}
        for _ in range(2):
            assert delivered(table, queries, 20, 0.9, **options) >= 0.9 - TOLERANCE, tag
        found = table.top_k(queries, 20, recall=0.9, **options).keys.numpy()
        assert passes[found[found != -1]].all()
    best = table.top_k(queries, 150, similarity=similarity).keys
    for _ in range(2):
        assert (
            delivered(table, queries, 20, 0.9, similarity=similarity, exclude=best)
            >= 0.9 - TOLERANCE
        )


@both_similarities
@pytest.mark.one_store
def test_the_recall_holds_while_the_rows_drift(similarity):
    table = trained_like(optimizer=carls.optimizers.sgd(0.25))
    settle(table, similarity=similarity)
    goals = tf.constant(
        clustered(ROWS, 5, topics=1) * np.linspace(0.3, 3, ROWS, dtype="f")[:, None]
    )

    @tf.function
    def drift(steps):
        for step in steps:
            keys = tf.random.stateless_uniform([64], [step, 0], 0, ROWS, tf.int64)
            train(table, lambda keys=keys: tf.square(table.lookup(keys) - tf.gather(goals, keys)))

    for start in range(0, 10_000, 250):
        drift(tf.range(start, start + 250))
        queries = clustered(600, start, topics=start // 5000)
        table.top_k(queries[:16], 20, similarity=similarity, recall=0.9)
        if start % 1000 == 750:
            assert delivered(table, queries, 20, 0.9, similarity=similarity) >= 0.9 - TOLERANCE
    check(table, queries[:8], 20, similarity)


@both_similarities
def test_the_recall_holds_after_growth_eviction_and_a_restore(similarity):
    table, queries = trained_like(max_size=ROWS + 9000), clustered(900, 2)
    settle(table, similarity=similarity)
    snapshot = table.snapshot()

    def replace_half():
        for start in range(ROWS, ROWS + 40_000, 5000):
            table.assign(np.arange(start, start + 5000), clustered(5000, start, topics=1))
            table.top_k(queries[:4], 20, similarity=similarity, recall=0.9)

    for change in (
        replace_half,
        lambda: table.remove(np.arange(0, 2 * ROWS, 2)),
        lambda: table.restore(snapshot),
    ):
        change()
        for _ in range(2):
            assert delivered(table, queries, 20, 0.9, similarity=similarity) >= 0.9 - TOLERANCE
        check(table, queries[:8], 20, similarity)
        stats = table.stats()
        assert DIM < stats["index_bytes"] / stats["rows"] < DIM + 24 + 300_000 / stats["rows"]


@pytest.mark.parametrize("first_key", [0, ROWS], ids=["changed", "added"])
def test_a_row_is_found_a_moment_after_it_is_written(first_key):
    table, keys, rows = trained_like(), first_key + np.arange(3000), clustered(3000, 7)
    settle(table, similarity="cosine")
    table.assign(keys, rows)

    def share_found(own):
        found = table.top_k(table.lookup(own), 20, similarity="cosine", recall=0.9).keys.numpy()
        return np.mean(found[:, 0] == own)

    assert share_found(keys) >= max(0.9, share_found(np.arange(5000, 15_000)) - 0.02)


@pytest.mark.one_store
@pytest.mark.parametrize(
    "kind",
    [
        "heavy tails",
        "near twins",
        "one dominant column",
        "mostly zero rows",
        "denormals",
        "all sizes",
        "signs",
    ],
)
@both_similarities
def test_awkward_rows_get_their_recall_and_stay_exact_beside_an_index(kind, similarity):
    table = table_of(hard_rows(kind, 20_000, 12, 0), np.arange(20_000), key_dtype="int64")
    for seed in range(1, 4):
        queries = np.concatenate([hard_rows(kind, 99, 12, seed), gaussian(500, 12, seed=seed)])
        assert delivered(table, queries, 10, 0.9, similarity=similarity) >= 0.9 - TOLERANCE
        table.assign(np.arange(0, 20_000, 4), hard_rows(kind, 5000, 12, 9 + seed))
    check(table, queries[90:110], 10, similarity)


@pytest.mark.one_store
def test_rows_whose_rounding_errors_all_point_away_from_the_queries_are_found():
    # The coarse codes round the small values, which decide the order, down to zero.
    random, dim = np.random.default_rng(0), 128
    rows = random.uniform(0, 0.06, (20_000, 1)) * random.uniform(0.9, 1, (20_000, dim))
    rows[np.arange(20_000), random.integers(8, size=20_000)] = 1
    table = table_of(np.float32(rows), np.arange(20_000), key_dtype="int64")
    for seed in range(3):
        queries = 1 + 0.3 * gaussian(200, dim, seed=seed)
        assert delivered(table, queries, 10, 0.9, batch=1) >= 0.9 - TOLERANCE
    check(table, queries[:1], 10)


@pytest.mark.one_store
@pytest.mark.usefixtures("instruction_set")
def test_every_instruction_set_builds_an_index():
    table = trained_like()
    settle(table)
    assert 0.9 - TOLERANCE <= delivered(table, clustered(800, 2), 20, 0.9) < 1


def test_an_index_changes_no_bit_of_training_and_is_not_saved():
    plain, indexed = trained_like(), trained_like()
    assert indexed.stats()["index_bytes"] == 0
    indexed.build_index()
    assert indexed.stats()["index_bytes"] > DIM * ROWS
    for step in range(5):
        queries = clustered(64, step)
        for table in (plain, indexed):
            train(table, lambda t=table, x=queries: t.sampled_softmax_loss(np.arange(64), x, 32))
        indexed.top_k(queries, 5, recall=0.7)
    states = [
        [*table.to_tensors(), table.slot("accumulator", np.arange(ROWS))]
        for table in (plain, indexed)
    ]
    for ours, theirs in zip(*states, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert len(saved_bytes(indexed)) == pytest.approx(len(saved_bytes(plain)), abs=9)


def test_a_small_table_is_searched_exactly():
    table = table_of(clustered(3000, 1), np.arange(3000), key_dtype="int64")
    assert delivered(table, clustered(900, 2), 10, 0.1) == 1 == table.stats()["search_recall"]


def test_threads_search_while_the_index_is_built_and_the_rows_change():
    table, queries = trained_like(), clustered(50, 2)

    def work(thread):
        for turn in range(12):
            table.assign(ROWS + 300 * thread + np.arange(300), clustered(300, turn))
            found = table.top_k(queries, 5, recall=[1, 0.9][(thread + turn) % 2]).keys
            assert np.all(table.contains(found))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    check(table, queries, 5)


@pytest.mark.one_store
def test_clients_with_a_short_deadline_get_the_index_built_in_the_end():
    with carls.Server() as server:
        place = {"key_dtype": "int64", "name": "t", "service_address": server.address}
        carls.Table(DIM, **place).assign(np.arange(600_000), clustered(600_000, 1))
        hasty, late = carls.Table(DIM, timeout_ms=300, **place), 0
        while True:
            try:
                hasty.build_index()
                break
            except tf.errors.DeadlineExceededError:
                assert (late := late + 1) < 400
        check(carls.Table(DIM, **place), clustered(2, 2), 5)

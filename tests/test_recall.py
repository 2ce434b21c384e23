"""A search for less than full recall keeps its promise on every store, and changes nothing.

kernels/search/approximate_test.cc holds the promise under all that makes it hard to keep.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support import gaussian, saved_bytes, table_of, train
from test_search import check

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


def delivered(table, queries, k, recall, **options):
    """Returns the recall, once it has checked that the keys are distinct and have their scores."""
    keys, scores = (part.numpy() for part in table.top_k(queries, k, recall=recall, **options))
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


def test_the_recall_is_delivered_and_estimated():
    table = trained_like()
    settle(table, 10, 0.8)
    found = delivered(table, clustered(1500, 2), 10, 0.8)
    assert 0.8 - TOLERANCE <= found < 1
    assert 0.8 <= table.stats()["search_recall"] <= found + 0.04


@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_the_recall_holds_under_a_filter_and_after_a_restore(similarity):
    table, queries = trained_like(), clustered(900, 2)
    table.tag(np.arange(0, ROWS, 2), "even")
    snapshot = table.snapshot()
    table.assign(np.arange(40_000), clustered(40_000, 3, topics=1))
    settle(table, similarity=similarity)
    table.restore(snapshot)
    for options in ({}, {}, {"with_tags": "even"}):
        found = delivered(table, queries, 20, 0.9, similarity=similarity, **options)
        assert found >= 0.9 - TOLERANCE
    check(table, queries[:8], 20, similarity)
    assert DIM < table.stats()["index_bytes"] / ROWS < DIM + 24 + 300_000 / ROWS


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

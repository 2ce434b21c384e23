"""min_count and max_size."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_close,
    count,
    gaussian,
    names,
    plain_table,
    rows_of,
    saved_bytes,
    train,
    unsharded,
)

import carls_ops as carls


def test_every_occurrence_in_a_step_counts_but_no_negative():
    table = plain_table(1, min_count=3)

    def loss():
        rows = table.lookup(["a", "a", "b", "b", "c", "c", "c"]) + table.lookup("b", count=False)
        return rows + 0 * table.sampled_softmax_loss([["a", "d", "d", "d"]], [[1.0]], 4)

    train(table, loss)
    assert rows_of(table) == {b"a": [-2], b"c": [-3], b"d": [0]}
    assert table.counts(["a", "b", "c", "d"]).numpy().tolist() == [3, 0, 3, 3]


@unsharded("each shard has a share of max_size")
def test_a_step_that_is_discarded_counts_and_evicts_nothing():
    table = plain_table(1, min_count=2, max_size=1, optimizer=carls.optimizers.sgd(1e30))
    table.add(["old"])
    before = saved_bytes(table)
    with pytest.raises(tf.errors.InvalidArgumentError, match="would overflow"):
        train(table, lambda: 1e30 * table.lookup(["a", "a", "b"]))
    assert saved_bytes(table) == before


@unsharded("each shard has a share of max_size")
def test_the_rows_used_longest_ago_go_first_and_search_follows():
    random = np.random.default_rng(0)
    table = carls.Table(4, key_dtype="int64", max_size=50, seed=0)
    recent, queries, evictions = collections.OrderedDict(), gaussian(12, 4), 0
    uses = [
        table.add,
        lambda keys: table.assign(keys, random.standard_normal((12, 4))),
        lambda keys: train(table, lambda: table.lookup(keys)),
        lambda keys: train(table, lambda: table.sampled_softmax_loss(keys, queries, 30)),
    ]
    for _ in range(150):
        keys = random.integers(150, size=12)
        random.choice(uses)(keys)
        for key in keys.tolist():
            recent[key] = recent.pop(key, None)
        while len(recent) > 50:
            recent.popitem(last=False)
            evictions += 1
        others = random.integers(150, size=2)
        train(table, lambda others=others: table.lookup(others + 1, count=False))
        table.remove(others)
        for key in others.tolist():
            recent.pop(key, None)

        stored, values = (part.numpy() for part in table.to_tensors())
        assert set(stored) == set(recent)
        assert_close(table.top_k(queries, 3).scores, -np.sort(-queries @ values.T)[:, :3])
    assert table.stats()["evictions"] == evictions > 500


def test_draws_after_evictions_equal_those_of_a_table_that_was_loaded_so():
    sampler = carls.samplers.frequency()
    table = carls.Table(2, key_dtype="int64", max_size=100, seed=0)
    for step in range(20):
        keys = np.random.default_rng(step).zipf(1.1, 60) % 10_000
        train(
            table, lambda k=keys: table.sampled_softmax_loss(k, gaussian(60, 2), 9, sampler=sampler)
        )
    fresh = carls.Table(2, key_dtype="int64")
    fresh.restore(table.snapshot())
    draws = [
        own.sampled_logits([1, 2], gaussian(2, 2), 50, sampler=sampler) for own in (table, fresh)
    ]
    for ours, expected in zip(*draws, strict=True):
        np.testing.assert_array_equal(ours, expected)


@unsharded("each shard has a share of max_size")
def test_the_gradient_of_an_evicted_negative_is_dropped():
    table = plain_table(1, max_size=2, auto_apply=False)
    table.add(["negative", "positive"])
    train(
        table,
        lambda: table.sampled_softmax_loss(
            ["positive"], [[1.0]], 2, sampler=carls.samplers.uniform(unique=True, shared=False)
        ),
    )
    table.add(["heir"])
    table.apply_gradients()
    assert rows_of(table) == {b"heir": [0], b"positive": [0.5]}


@unsharded("each shard has a share of max_size")
def test_stats():
    table = carls.Table(100, max_size=1000)
    table.add(names(400))
    before = table.stats()
    count(table, names(1400)[400:])
    after = table.stats()
    assert after == {
        "rows": 1000,
        "bytes": after["bytes"],
        "step": 1,
        "admissions": 1000,
        "evictions": 400,
        "index_bytes": 0,
        "search_recall": 1,
    }
    assert 800 < (after["bytes"] - before["bytes"]) / 600 < 900
    assert tf.function(table.stats)() == after


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"max_size": 0}, ValueError, "max_size is 0"),
        ({"max_size": 1e6}, TypeError, "max_size is 1000000.0"),
        ({"min_count": 0}, ValueError, "min_count is 0"),
        ({"min_count": 70_000}, ValueError, "min_count is 70000, but must be between 1 and 65535"),
        ({"auto_apply": "no"}, TypeError, "auto_apply is 'no'"),
    ],
)
def test_a_bad_value_is_named(options, error, text):
    with pytest.raises(error, match=text):
        carls.Table(1, **options)


@pytest.mark.parametrize("through_checkpoint", [False, True])
def test_a_restore_into_a_small_table_keeps_the_most_counted_keys(through_checkpoint, tmp_path):
    source, target = plain_table(), plain_table(max_size=300)
    source.assign(names(5000), gaussian(5000, 2), counts=np.arange(5000)[::-1])
    if through_checkpoint:
        path = tf.train.Checkpoint(table=source).write(str(tmp_path / "t"))
        tf.train.Checkpoint(table=target).read(path)
    else:
        target.restore(source.snapshot())
    assert (len(target), target.stats()["evictions"]) == (300, 4700)
    assert np.all(target.contains(names(200)))

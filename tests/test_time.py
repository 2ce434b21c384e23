"""The clock, and the ways in which a table forgets."""

import numpy as np
import pytest
import tensorflow as tf
from support import count, eager_and_traced, gaussian, plain_table, table_of, train, unsharded

import carls_ops as carls


def seen(table, *keys):
    return table.last_seen(keys).numpy().tolist()


def test_the_clock_is_the_step_until_it_is_set():
    table = plain_table()
    table.add(["added"])
    for keys in (["a", "b"], ["b"], ["c"]):
        count(table, keys)
    assert int(table.clock) == 3
    assert seen(table, "added", "a", "b", "c", "unknown", "") == [0, 1, 2, 3, -1, -1]
    table.set_clock(2**32 - 1)
    count(table, ["a"])
    assert (int(table.clock), int(table.step)) == (2**32 - 1, 4)
    assert seen(table, "a", "b") == [2**32 - 1] * 2
    assert table.last_seen(tf.ragged.constant([["b"], []])).to_list() == [[2**32 - 1], []]


def test_only_counting_adding_and_assigning_date_a_row():
    keys = ["positive", "added", "assigned", "tagged", "uncounted", "read", "untagged"]
    table = table_of(gaussian(len(keys), 2), keys)
    table.set_clock(0)
    table.set_clock(7)
    train(table, lambda: table.sampled_softmax_loss(["positive"], gaussian(1, 2), 32))
    table.add(["added"])
    table.assign(["assigned"], [[1, 2]])
    table.tag(["tagged"], "new")
    train(table, lambda: table.lookup(["uncounted"], count=False))
    table.lookup(["read"])
    table.untag(["untagged"])
    assert seen(table, *keys) == [7, 7, 7, 0, 0, 0, 0]


def test_only_the_first_clock_may_be_below_the_step():
    table = plain_table()
    for key in "abc":
        count(table, [key])
    table.set_clock(2)
    assert seen(table, *"abc") == [2, 2, 2]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"value is 1, .* is at 2"):
        table.set_clock(1)
    assert int(table.clock) == 2


@eager_and_traced
def test_expire_and_prune_remove_what_falls_short_and_say_how_much(wrap):
    table = plain_table(key_dtype="int64")
    for day in range(5):
        wrap(table.set_clock)(tf.constant(day))
        table.assign(10 * day + np.arange(10), gaussian(10, 2), counts=np.arange(10))
    table.tag([49], "kept")
    assert [int(wrap(table.expire)(tf.constant(day))) for day in (-1, 2, 2)] == [0, 20, 0]
    assert int(wrap(table.prune)(tf.constant(9))) == 27
    assert sorted(table.to_tensors()[0].numpy()) == [29, 39, 49]
    assert seen(table, 29, 39, 49, 0) == [2, 3, 4, -1]
    assert table.top_k([1, 1], 2, with_tags="kept").keys.numpy().tolist() == [49, -1]
    assert int(table.expire(5)) == 3


def test_an_older_gradient_does_not_bring_an_expired_key_back():
    table = plain_table(auto_apply=False)
    table.add(["old"])
    count(table, ["old", "new"])
    table.expire(1)
    table.apply_gradients()
    assert table.to_tensors()[0].numpy().tolist() == [b"new"]


@eager_and_traced
@pytest.mark.parametrize("factor", [0.7, tf.constant(0.7)], ids=["float", "float32"])
def test_counts_are_scaled_and_rounded_down(wrap, factor):
    table = plain_table()
    table.assign(list("abcd"), gaussian(4, 2), counts=[1, 10, 100, 10**12])
    wrap(table.scale_counts)(factor)
    assert table.counts(list("abcd")).numpy().tolist() == [0, 7, 70, 7 * 10**11]


def test_draws_and_popular_keys_follow_scaled_counts():
    table = plain_table(seed=1)
    table.assign(["old", "new"], gaussian(2, 2), counts=[10**6, 0])

    def share_of_old():
        drawn = table.sample_negatives(2000, sampler=carls.samplers.frequency(power=1.0))
        return np.mean(drawn.keys.numpy() == b"old")

    assert share_of_old() > 0.99
    assert table.most_common(1).keys == [b"old"]
    table.scale_counts(1e-5)
    count(table, ["new"] * 1000)
    assert share_of_old() < 0.05
    table.scale_counts(1000)
    assert table.most_common(2).counts.numpy().tolist() == [10**6, 10**4]


@unsharded
@pytest.mark.parametrize(
    ("method", "value", "error", "message"),
    [
        ("set_clock", -1, ValueError, "value is -1"),
        ("set_clock", 2**32, ValueError, "value is 4294967296"),
        ("set_clock", 1.5, TypeError, "value is 1.5"),
        ("expire", "monday", TypeError, "before is 'monday'"),
        ("prune", -2, ValueError, "min_count is -2"),
        ("scale_counts", -1, ValueError, "factor is -1"),
        ("scale_counts", float("nan"), ValueError, "factor is nan"),
        ("scale_counts", tf.constant(np.inf), tf.errors.InvalidArgumentError, "factor is inf"),
    ],
)
def test_bad_arguments_are_named(method, value, error, message):
    with pytest.raises(error, match=message):
        getattr(plain_table(), method)(value)

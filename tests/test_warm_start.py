"""Assigning counts and slots with the rows."""

import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_close,
    count,
    eager_and_traced,
    gaussian,
    names,
    state_of,
    table_of,
    train,
)

import carls_ops as carls

KEYS = names(4)
VALUES = gaussian(4, 3)


def adam_table():
    table = table_of(VALUES, optimizer=carls.optimizers.adam())
    train(table, lambda: table.lookup(KEYS) ** 2)
    return table


@pytest.mark.parametrize("rule", [carls.optimizers.adagrad(), carls.optimizers.rowwise_adagrad()])
def test_a_table_that_is_given_the_state_trains_on_as_the_first(rule):
    def step(table, seed):
        train(table, lambda: table.lookup(KEYS + KEYS[:1]) * gaussian(5, 3, seed=seed))

    first, second = table_of(VALUES, optimizer=rule), carls.Table(3, optimizer=rule)
    step(first, 1)
    keys, values = first.to_tensors()
    slots = {"accumulator": first.slot("accumulator", keys)}
    second.assign(keys, values, counts=first.counts(keys), slots=slots)
    for table in (first, second):
        step(table, 2)
    assert state_of(second)[:3] == state_of(first)[:3]


@eager_and_traced
@pytest.mark.parametrize(("given", "kept"), [("m", "v"), ("v", "m")])
def test_what_is_not_given_is_kept(wrap, given, kept):
    table = adam_table()
    before = table.slot(kept, KEYS)
    wrap(lambda keys, slot: table.assign(keys, VALUES, slots={given: slot}))(
        tf.constant(KEYS), tf.abs(VALUES)
    )
    assert_close(table.slot(given, KEYS), np.abs(VALUES), 0)
    assert_close(table.slot(kept, KEYS), before, 0)
    assert table.counts(KEYS).numpy().tolist() == [1] * 4


def test_scalars_serve_all_keys_and_the_last_duplicate_wins():
    table = adam_table()
    table.assign(["a", "", "a"], VALUES[:3], counts=[1, 2, 3], slots={"v": 2, "m": VALUES[:3]})
    assert table.counts(["a", ""]).numpy().tolist() == [3, 0]
    assert_close(table.slot("m", "a"), VALUES[2], 0)
    assert_close(table.slot("v", "a"), [2, 2, 2], 0)
    table.assign(KEYS, VALUES, counts=7)
    count(table, KEYS[:1])
    assert table.counts(KEYS).numpy().tolist() == [8, 7, 7, 7]
    table.assign([], [], counts=[], slots={"m": []})


def test_ragged_keys_and_a_rowwise_slot_without_its_axis():
    table = carls.Table(3, optimizer=carls.optimizers.rowwise_adagrad())
    keys = tf.RaggedTensor.from_row_lengths(KEYS, [1, 3])
    numbers = keys.with_values([1, 2, 3, 4])
    table.assign(keys, keys.with_values(VALUES), counts=numbers, slots={"accumulator": numbers})
    assert table.counts(keys).to_list() == numbers.to_list()
    assert_close(table.slot("accumulator", KEYS), [[1], [2], [3], [4]])


def test_assigned_counts_steer_the_sampler_at_once():
    table, sampler = table_of(VALUES), carls.samplers.frequency(power=1)
    table.sample_negatives(1, sampler=sampler)
    table.assign(KEYS, VALUES, counts=[0, 1, 2, 3])
    assert_close(np.exp(table.log_expected_counts(KEYS, 10, sampler=sampler)), [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"counts": [1, 2]}, ValueError, r"counts has shape \(2,\)"),
        ({"counts": [1, 2, -3, 4]}, ValueError, "counts is -3"),
        ({"counts": 2**63 - 1}, ValueError, "counts is 9223372036854775807"),
        ({"counts": [0.5] * 4}, TypeError, "counts has dtype float32"),
        ({"slots": {"accumulator": 1}}, ValueError, r"'accumulator'.*\['m', 'v'\]"),
        ({"slots": {"m": np.ones([4, 2])}}, ValueError, r"slots\['m'\] has shape \(4, 2\)"),
        ({"slots": {"m": np.nan}}, ValueError, r"slots\['m'\] holds nan"),
        ({"slots": {"v": -(VALUES**2)}}, ValueError, r"slots\['v'\] holds -"),
        ({"slots": VALUES}, TypeError, "slots is .* a dict"),
    ],
)
def test_bad_state_is_named_and_changes_nothing(options, error, message):
    table = adam_table()
    before = state_of(table)
    with pytest.raises(error, match=message):
        table.assign(["new", *KEYS[1:]], VALUES, **options)
    assert state_of(table) == before


@pytest.mark.parametrize(
    ("counts", "slot", "message"),
    [
        (-1, 1.0, "counts is -1"),
        (1, -1.0, "slots holds -1 in row 3"),
        (1, np.inf, "slots holds inf in row 3"),
    ],
)
def test_the_op_refuses_what_python_could_not_see(counts, slot, message):
    table = adam_table()
    before = state_of(table)
    assign = tf.function(
        lambda counts, v: table.assign(KEYS, VALUES, counts=counts, slots={"v": v})
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        assign(tf.constant([1, 1, 1, counts]), tf.constant([[1.0] * 3] * 3 + [[slot] * 3]))
    assert state_of(table) == before

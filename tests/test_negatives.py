"""Negatives and corrections for item towers."""

import numpy as np
import pytest
import tensorflow as tf
from support import (
    SAMPLERS,
    assert_close,
    count,
    gaussian,
    names,
    repeated,
    state_of,
    table_of,
)

import carls_ops as carls

ROWS = 12
WITH_REPLACEMENT = {name: sampler for name, sampler in SAMPLERS.items() if "unique" not in name}
with_replacement = pytest.mark.parametrize(
    "sampler", WITH_REPLACEMENT.values(), ids=WITH_REPLACEMENT
)


def counted_table():
    table = table_of(gaussian(ROWS, 1))
    count(table, names(3) * 9 + names(1) * 30)
    return table


def test_each_keys_corrected_count_has_mean_one_without_replacement_too():
    table, draws, sampler = counted_table(), 1500, SAMPLERS["frequency-own-unique"]

    def totals(_):
        keys, log_counts = table.sample_negatives(5, sampler=sampler)
        return tf.reduce_sum(
            tf.where(keys == tf.constant(names(ROWS))[:, None], tf.exp(-log_counts), 0), 1
        )

    found = repeated(totals, draws).numpy()
    assert np.all(np.abs(found.mean(0) - 1) < 4.5 * found.std(0) / draws**0.5)


@with_replacement
def test_expected_counts_are_those_of_a_draw_and_sum_to_n(sampler):
    table = counted_table()
    keys, log_counts = table.sample_negatives(50, sampler=sampler)
    assert_close(table.log_expected_counts(keys, 50, sampler=sampler), log_counts)
    assert_close(np.exp(table.log_expected_counts(names(ROWS), 7, sampler=sampler)).sum(), 7)


def test_unknown_keys_weigh_as_new_rows_and_padding_gives_zero():
    table = table_of(gaussian(2, 1))
    count(table, ["k0"] * 2)
    keys = tf.ragged.constant([["k0", "new"], [""]])
    found = table.log_expected_counts(keys, 8, sampler=carls.samplers.frequency(power=1))
    assert found.row_lengths().numpy().tolist() == [2, 1]
    assert_close(np.exp(found.values), [6, 2, 1])


def test_a_short_draw_is_padded():
    table = carls.Table(1, key_dtype="int64")
    assert np.array(table.sample_negatives(2)).tolist() == [[-1, -1], [0, 0]]
    assert table.log_expected_counts([4], 2).numpy().tolist() == [0]
    table.add([4, 5])
    keys, log_counts = table.sample_negatives(3, sampler=carls.samplers.uniform(unique=True))
    assert (sorted(keys.numpy()[:2]), keys[2]) == ([4, 5], -1)
    assert not np.any(log_counts)


def test_draws_are_those_of_training_and_change_no_row():
    table, twin = counted_table(), counted_table()
    before = state_of(table)
    table.log_expected_counts(names(3), 4)
    table.sample([1.0], 2)
    first = table.sample_negatives(40).keys.numpy().tolist()
    assert first == twin.sample_negatives(40).keys.numpy().tolist()
    assert first != table.sample_negatives(40).keys.numpy().tolist()
    assert state_of(table) == before


def test_shapes_are_inferred_and_n_may_be_a_tensor():
    table = counted_table()

    @tf.function(input_signature=[tf.TensorSpec([None, 2], tf.string)])
    def run(keys):
        assert [part.shape for part in table.sample_negatives(3)] == [[3], [3]]
        found = table.log_expected_counts(keys, tf.size(keys))
        assert found.shape.as_list() == [None, 2]
        return found, table.sample_negatives(tf.size(keys)).keys

    found, keys = run([["k0", "k5"]])
    assert_close(found[0], table.log_expected_counts(["k0", "k5"], 2))
    assert len(keys) == 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="n is"):
        tf.function(lambda n: table.log_expected_counts("k0", n))(tf.constant(0))


def test_bad_arguments_are_named():
    table = counted_table()
    with pytest.raises(ValueError, match="unique=True"):
        table.log_expected_counts(["k0"], 3, sampler=carls.samplers.uniform(unique=True))
    with pytest.raises(ValueError, match="n is 0"):
        table.log_expected_counts(["k0"], 0)
    with pytest.raises(ValueError, match="n is 1048577"):
        table.sample_negatives(2**20 + 1)

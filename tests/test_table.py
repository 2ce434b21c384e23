"""Keys, rows and options."""

import gc
import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    by_shard,
    gaussian,
    names,
    plain_table,
    rows_of,
    run_python,
    state_of,
    table_of,
    train,
    trained_gradient,
)

import carls_ops as carls

ODD_STRINGS = [b"007", b"7", b"\xff\xfe", b"\0", b"a\0", b"a", b"a\0b", "é".encode(), b" "]
ODD_STRINGS += [b"x" * length for length in (14, 15, 16, 17, 65536)]
ODD_INTEGERS = [-(2**63), 2**63 - 1, 2**53, 2**53 + 1, 0, -2, 2**32]


@pytest.mark.parametrize(("dtype", "keys"), [("string", ODD_STRINGS), ("int64", ODD_INTEGERS)])
@pytest.mark.parametrize("form", [list, tf.constant, lambda keys: np.array(keys, object)])
def test_odd_keys_stay_distinct_and_unchanged(dtype, keys, form):
    values = np.arange(len(keys), dtype=np.float32)[:, None]
    table = table_of(values, form(keys), key_dtype=dtype)
    assert list(rows_of(table)) == by_shard(table, keys)
    np.testing.assert_array_equal(tf.function(lambda: table.lookup(form(keys)))(), values)
    assert table.top_k([-1.0], len(keys)).keys.numpy().tolist() == keys


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_narrow_integers_are_widened(dtype):
    limits = np.iinfo(dtype)
    table = table_of([[1], [2]], [limits.min, limits.max], key_dtype="int64")
    keys = np.array([limits.max, limits.min], dtype)
    assert (
        table.lookup(keys).numpy().tolist()
        == table.lookup(tf.constant(keys)).numpy().tolist()
        == [[2], [1]]
    )


@pytest.mark.parametrize(
    ("dtype", "padding", "ordinary"),
    [("int64", 0, -1), ("string", b"<pad>", b""), ("int64", None, 0)],
)
def test_the_padding_key_is_never_stored_or_returned(dtype, padding, ordinary):
    table = carls.Table(
        2, key_dtype=dtype, padding_key=padding, initializer=carls.initializers.constant([1, 2])
    )
    padding = table.padding_key
    table.add([padding])
    table.assign([padding], [[5, 5]])
    train(
        table,
        lambda: table.sampled_softmax_loss([padding, ordinary], table.lookup([padding] * 2), 3),
    )
    assert rows_of(table) == {ordinary: [1, 2]}
    assert table.lookup([padding, ordinary], training=False).numpy().tolist() == [[0, 0], [1, 2]]
    assert table.top_k([1, 1], 2).keys.numpy().tolist() == [ordinary, padding]
    assert table.contains([padding, ordinary]).numpy().tolist() == [False, True]


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 3, 2)])
def test_results_take_the_shape_of_the_keys(shape):
    table = table_of([[1, 2]])
    keys = np.full(shape, "k0")
    np.testing.assert_array_equal(table.lookup(keys), np.broadcast_to([1, 2], (*shape, 2)))
    assert table.contains(keys).shape == table.counts(keys).shape == shape


def test_ragged_keys_give_ragged_results_and_train():
    table = plain_table(1)
    keys = tf.ragged.constant([[["a"], []], [["b", "a"]]])
    train(table, lambda: table.lookup(keys).flat_values)
    assert table.lookup(keys).to_list() == [[[[-2]], []], [[[-1], [-2]]]]
    assert table.counts([["a"], ["b", "c"]]).to_list() == [[2], [1, 0]]
    table.assign(keys, table.lookup(keys) * 2)
    assert rows_of(table) == {b"a": [-4], b"b": [-2]}


@pytest.mark.parametrize("dtype", ["string", "int64"])
def test_empty_lists_are_keys_of_any_type(dtype):
    table = carls.Table(2, key_dtype=dtype)
    table.add([])
    table.remove([])
    table.assign([], [])
    assert table.lookup([]).shape == (0, 2)
    assert table.top_k([[1, 1]], 1, exclude=[[]], allow=[]).scores == [[-np.inf]]
    assert table
    assert len(table) == 0


def test_of_duplicates_the_last_assignment_wins():
    keys = np.random.default_rng(0).integers(3000, size=50_000)
    table = table_of(np.arange(50_000)[:, None], keys, key_dtype="int64")
    assert rows_of(table) == {key: [place] for place, key in enumerate(keys.tolist())}
    assert list(rows_of(table)) == by_shard(table, list(dict.fromkeys(keys.tolist())))


def test_a_large_table_keeps_every_key_through_growth_and_removal():
    keys = np.random.default_rng(0).permutation(3_000_000)[:1_500_000]
    table = carls.Table(3, key_dtype="int64")
    for part in np.split(keys, 5):
        table.assign(part, np.repeat(part[:, None], 3, 1))
    table.remove(keys[::3])
    kept = np.zeros(3_000_000, bool)
    kept[keys[1::3]] = kept[keys[2::3]] = True
    assert len(table) == 1_000_000
    found = table.lookup(np.arange(3_000_000), training=False)[:, 2]
    np.testing.assert_array_equal(found, np.arange(3_000_000) * kept)


def test_initial_values_depend_on_the_seed_and_the_key_alone():
    table, other = carls.Table(7, seed=3), carls.Table(7, seed=3)
    expected = table.lookup(["a", "b"], True).numpy()
    other.add(["c", "b", "a"])
    np.testing.assert_array_equal(other.lookup(["a", "b"], training=False), expected)
    assert (carls.Table(7, seed=4).lookup(["a", "b"], True).numpy() != expected).all()
    assert (expected[0] != expected[1]).all()
    code = """
        import carls_ops as carls
        print(carls.Table(7, seed=3).lookup(["a", "b"], True).numpy().tolist())
    """
    assert json.loads(run_python(code=code).stdout) == expected.tolist()


@pytest.mark.parametrize(
    ("initializer", "mean", "stddev", "kurtosis"),
    [
        (carls.initializers.uniform(1, 4), 2.5, 0.75**0.5, 1.8),
        (carls.initializers.normal(-1, 2), -1, 2, 3),
    ],
)
def test_random_initializers_have_their_moments(initializer, mean, stddev, kurtosis):
    table = carls.Table(5, initializer=initializer, seed=0)
    standard = (table.lookup(names(100_000), True).numpy().astype(float) - mean) / stddev
    np.testing.assert_allclose(standard.mean(0), 0, atol=0.015)
    np.testing.assert_allclose(np.cov(standard.T), np.eye(5), atol=0.02)
    np.testing.assert_allclose((standard**4).mean(0), kurtosis, rtol=0.05)
    assert table.lookup("a", training=False).numpy().tolist() == [mean] * 5
    assert len(table) == 0


def test_set_random_seed_makes_the_drawn_seed_repeatable():
    seeds = []
    for _ in range(2):
        keras.utils.set_random_seed(5)
        seeds.append([carls.Table(2).config.seed for _ in range(2)])
    assert seeds[0] == seeds[1]
    assert seeds[0][0] != seeds[0][1]


@pytest.mark.parametrize("name", [None, "same"])
def test_two_tables_never_share_rows(name):
    first, second = carls.Table(2, name=name, seed=0), carls.Table(2, name=name, seed=0)
    first.add(["a"])
    assert (len(first), len(second)) == (1, 0)


def test_config_has_every_default_and_makes_an_equal_table():
    table = carls.Table(3, key_dtype=tf.int64)
    config = table.config
    assert config.gradient_descent_config == carls.optimizers.adagrad()
    assert config.knowledge_bank_config.initializer == carls.initializers.uniform()
    assert config.int64_padding_key == -1
    copy = carls.Table.from_proto(config, name="copy")
    assert (copy.name, copy.dim, copy.key_dtype, copy.config) == ("copy", 3, "int64", config)
    np.testing.assert_array_equal(copy.lookup([1]), table.lookup([1]))
    config.embedding_dimension = 9
    assert table.config.embedding_dimension == 3


@pytest.mark.one_store
def test_a_dropped_table_frees_its_memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    table = carls.Table(1024, key_dtype="int64")
    table.add(np.arange(50_000))
    tf.function(table.lookup)([1])
    full = resident()
    del table
    gc.collect()
    assert full - resident() > 0.9 * 50_000 * 1024 * 8


def test_static_shapes_are_inferred_for_an_unknown_batch():
    table = table_of(gaussian(9, 4))

    def everything(keys, k):
        rows = table.lookup(keys)
        slots = table.sampled_logits(keys, rows, 7)
        return {
            (None, 3, 4): [rows],
            (None, 3, 7): [slots.logits, slots.labels, slots.keys, slots.log_expected_counts],
            (None, 3): [
                *(slots.mask, table.contains(keys), table.counts(keys)),
                table.sampled_sigmoid_loss(keys, rows, 7, reduction="none"),
                table.softmax_loss(keys, rows, reduction="none"),
            ],
            (None, 3, 2): list(table.top_k(rows, 2)),
            (None, 3, None): list(table.top_k(rows, k)),
            (None, 4): [table.to_tensors()[1]],
            (): [table.size(), table.step, table.sampled_softmax_loss(keys, rows, k)],
        }.items()

    shapes = []

    @tf.function(input_signature=[tf.TensorSpec([None, 3], tf.string), tf.TensorSpec([], tf.int32)])
    def traced(keys, k):
        shapes.extend((shape, t.shape) for shape, tensors in everything(keys, k) for t in tensors)

    traced([["k0", "k1", ""]] * 5, 4)
    assert len(shapes) == 18
    assert all(tuple(found) == shape for shape, found in shapes)


def test_tensors_of_unknown_rank_work():
    table = table_of(gaussian(9, 4))
    specs = [tf.TensorSpec(None, tf.string), tf.TensorSpec(None, tf.float32)]
    loss = tf.function(table.softmax_loss, input_signature=specs)
    inputs = gaussian(2, 4)
    assert (
        loss(["k0", "k1"], inputs)
        == loss([["k0"], ["k1"]], inputs)
        == table.softmax_loss(["k0", "k1"], inputs)
    )


def test_tables_work_in_dataset_maps_that_outlive_them():
    def dataset():
        table = table_of([[1, 0], [0, 1]])

        def nearest(key):
            table.add(key)
            return table.top_k(table.lookup(key), 1).keys[0], table.contains(key)

        return tf.data.Dataset.from_tensor_slices(["k1", "k0"]).map(nearest, num_parallel_calls=2)

    keys = dataset()
    gc.collect()
    assert list(keys.as_numpy_iterator()) == [(b"k1", True), (b"k0", True)]


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64])
def test_inputs_of_other_float_types_are_cast(dtype):
    table, twin = table_of(gaussian(9, 2)), table_of(gaussian(9, 2))
    inputs = tf.Variable([[1, 0.5]], dtype=dtype)
    with tf.GradientTape() as tape:
        loss = table.sampled_softmax_loss(["k0"], inputs, 4)
    assert trained_gradient(table, tape, loss, inputs).dtype == dtype
    train(twin, lambda: twin.sampled_softmax_loss(["k0"], [[1, 0.5]], 4))
    assert state_of(table) == state_of(twin)

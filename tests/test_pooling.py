"""`lookup` with a combiner, against `tf.nn.embedding_lookup_sparse`."""

import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_close,
    eager_and_traced,
    gaussian,
    plain_table,
    rows_of,
    train,
    trained_gradient,
    unsharded,
)

import carls_ops as carls

COMBINERS = ("sum", "mean", "sqrtn")
LISTS = [[3, 1, 3], [], [0], [4, 2, 1, 0], []]
WEIGHTS = [[0.5, 2.0, -1.0], [], [3.0], [1.0, 0.0, 0.25, 4.0], []]


def numbered(values, **options):
    table = plain_table(values.shape[1], key_dtype="int64", **options)
    table.assign(np.arange(len(values)), values)
    return table


def arranged(ragged, form, padding):
    if form == "sparse":  # In any order.
        sparse = ragged.to_sparse()
        return tf.SparseTensor(sparse.indices[::-1], sparse.values[::-1], sparse.dense_shape)
    return ragged.to_tensor(padding) if form == "dense" else ragged


def stock(rows, keys, weights, combiner):
    """It would leave out the empty lists at the end."""
    pooled = tf.nn.embedding_lookup_sparse(rows, keys, weights, combiner)
    return tf.pad(pooled, [[0, keys.shape[0] - len(pooled)], [0, 0]])


def check_against_stock(values, keys, flat, combiner, form="ragged", wrap=lambda f: f, **options):
    table = numbered(values, **options)
    rows = tf.Variable(table.lookup(np.arange(len(values))))
    pull = gaussian(keys.shape[0], values.shape[1], seed=1)

    def both_passes(pool, source):
        with tf.GradientTape() as tape:
            tape.watch(watched := [] if flat is None else [flat])
            pooled = pool(None if flat is None else keys.with_values(flat))
        return pooled, *tape.gradient(pooled, [source, *watched], tf.constant(pull))

    def ours(weights):
        weights = None if weights is None else arranged(weights, form, np.nan)
        return table.lookup(arranged(keys, form, -1), combiner=combiner, weights=weights)

    pooled, _, *to_weights = wrap(lambda: both_passes(ours, table.trainable_variables))()
    expected, to_rows, *expected_to_weights = both_passes(
        lambda weights: stock(rows, keys, weights, combiner), rows
    )
    assert_close(pooled, expected)
    for found, wanted in zip(to_weights, expected_to_weights, strict=True):
        assert_close(tf.convert_to_tensor(found), tf.convert_to_tensor(wanted), 3e-5)
    tolerance = 1e-5 if table.dtype == "float32" else 2**-7
    assert_close(
        table.lookup(np.arange(len(values))), rows - tf.convert_to_tensor(to_rows), tolerance
    )
    counts = np.bincount(keys.values, minlength=len(values))
    assert np.array_equal(table.counts(np.arange(len(values))), counts)


@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize("form", ["dense", "ragged", "sparse"])
@pytest.mark.parametrize("weighted", [False, True])
def test_results_and_gradients_are_tensorflows(combiner, form, weighted):
    flat = tf.ragged.constant(WEIGHTS).values if weighted else None
    check_against_stock(gaussian(5, 3), tf.ragged.constant(LISTS, tf.int64), flat, combiner, form)


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_they_are_in_a_graph_too(form):
    keys, flat = tf.ragged.constant(LISTS, tf.int64), tf.ragged.constant(WEIGHTS).values
    check_against_stock(gaussian(5, 3), keys, flat, "sqrtn", form, tf.function)


@pytest.mark.parametrize(
    ("dim", "dtype"), [(1, "float32"), (21, "float16"), (131, "bfloat16"), (256, "float32")]
)
def test_lists_of_any_length_are_pooled(instruction_set, dim, dtype):
    random = np.random.default_rng(dim)
    lengths = [1000, 0, 0, 31, 32, 33, *random.integers(9, size=1500)]
    keys = tf.RaggedTensor.from_row_lengths(random.integers(300, size=sum(lengths)), lengths)
    flat = tf.constant(0.5 + random.random(sum(lengths)), tf.float32)
    check_against_stock(gaussian(300, dim), keys, flat, "mean", dtype=dtype)


@pytest.mark.parametrize("form", ["dense", "ragged", "sparse", "uniform"])
def test_only_the_last_axis_is_pooled(form):
    table = numbered(np.eye(3))
    keys = tf.ragged.constant([[[0, 1], [2]], [[], [1, 1]]], tf.int64)
    keys = (
        tf.RaggedTensor.from_tensor(keys.to_tensor(-1))
        if form == "uniform"
        else arranged(keys, form, -1)
    )
    pooled = table.lookup(keys, combiner="sum")
    assert isinstance(pooled, tf.RaggedTensor) == isinstance(keys, tf.RaggedTensor)
    assert np.array_equal(
        [row.numpy() for row in pooled], [[[1, 1, 0], [0, 0, 1]], [[0, 0, 0], [0, 2, 0]]]
    )


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0, 0)])
def test_no_keys_give_zeros(shape):
    table, keys = plain_table(), tf.fill(shape, "a")
    assert np.array_equal(table.lookup(keys, combiner="mean"), np.zeros((shape[0], 2)))
    train(table, lambda: table.lookup(keys, combiner="mean", weights=tf.ones(shape)))
    assert len(table) == 0


def test_unknown_keys_read_and_train_as_in_a_plain_lookup():
    table, keys = carls.Table(5, initializer=carls.initializers.normal(1.0)), [list("abca" * 20)]
    for training in (True, False, None):
        expected = tf.reduce_mean(table.lookup(keys, training), 1)
        assert_close(table.lookup(keys, training, combiner="mean"), expected)
    train(table, lambda: table.lookup(keys, count=False, combiner="sum"))
    assert len(table) == 0
    train(table, lambda: table.lookup(keys, combiner="sum"))
    assert table.counts(["a", "b"]).numpy().tolist() == [40, 20]


def test_weights_that_sum_to_zero_give_zeros():
    table, weights = numbered(np.ones((2, 2))), tf.Variable([[1.0, -1.0], [0.0, 0.0]])
    for combiner, row in (("mean", 0), ("sqrtn", 1)):
        with tf.GradientTape() as tape:
            pooled = table.lookup([[0, 1]] * 2, combiner=combiner, weights=weights)[row]
        assert not np.any(pooled)
        assert not np.any(trained_gradient(table, tape, pooled, weights))
    assert rows_of(table) == {0: [1, 1], 1: [1, 1]}


@eager_and_traced
@pytest.mark.parametrize("training", [True, False])
def test_weights_get_their_gradient_from_rows_that_do_not_train(wrap, training):
    table, weights = numbered(np.float32([[1, 2], [3, 4]])), tf.Variable([[1.0, 1.0]])
    table.trainable = not training
    pool = wrap(lambda: table.lookup([[0, 1]], training, combiner="sum", weights=weights))
    with tf.GradientTape() as tape:
        pooled = pool()
    assert trained_gradient(table, tape, pooled, weights).numpy().tolist() == [[3, 7]]
    assert table.step == 0


def test_two_weighted_lookups_make_one_step():
    table, weights = numbered(np.float32([[2]])), tf.Variable([[1.0]])
    with tf.GradientTape() as tape:
        loss = sum(table.lookup([[0]], combiner="sum", weights=weights) for _ in range(2))
    assert trained_gradient(table, tape, loss, weights) == 4
    assert (table.step, rows_of(table)) == (1, {0: [0]})


def test_a_loop_inside_a_function_trains_from_a_tape_outside():
    table = plain_table(1)

    @tf.function
    def total(keys):
        result = tf.zeros([1, 1])
        for _ in tf.range(3):
            result += table.lookup(keys, combiner="sum")
        return result

    train(table, lambda: total(tf.constant([["a", "a", "b"]])))
    assert (table.step, rows_of(table)) == (1, {b"a": [-6], b"b": [-3]})


@pytest.mark.parametrize("write", ["remove", "add"])
def test_the_gradient_finds_rows_that_have_moved_or_come(write):
    table = numbered(np.zeros((20, 1)))
    with tf.GradientTape() as tape:
        pooled = table.lookup([np.arange(1, 21)], combiner="sum")
    getattr(table, write)([0, 21] if write == "remove" else [21, 20])
    tape.gradient(pooled, table.trainable_variables)
    others = {} if write == "remove" else {0: [0], 21: [0]}
    assert rows_of(table) == {key: [-1] for key in range(1, 21)} | others


@eager_and_traced
@pytest.mark.parametrize("bad", ["weight", "upstream"])
def test_what_is_not_finite_discards_the_whole_step(wrap, bad):
    table = numbered(np.zeros((30, 1)))
    weights, pull = np.ones((30, 1), np.float32), np.ones((30, 1), np.float32)
    (weights if bad == "weight" else pull)[7] = np.inf
    keys = np.arange(30)[:, None]
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        wrap(train)(table, lambda: pull * table.lookup(keys, combiner="sum", weights=weights))
    assert table.step == 0


def test_the_gradient_of_an_empty_list_may_be_anything():
    table = plain_table(1)
    train(table, lambda: table.lookup([["a"], [""]], combiner="mean") * [[1], [np.nan]])
    assert rows_of(table) == {b"a": [-1]}


def test_a_dict_of_keys_takes_a_dict_of_weights():
    table = numbered(np.float32([[1], [10]]))
    pooled = table.lookup({"a": [[0, 1]], "b": [[1]]}, combiner="sum", weights={"a": [[2, 3]]})
    assert (pooled["a"], pooled["b"]) == (32, 10)


@unsharded("its shards' sums are stacked")
def test_no_tensor_has_a_row_for_each_key():
    table = plain_table(7)
    step = tf.function(lambda keys: train(table, lambda: table.lookup(keys, combiner="mean")))
    graph = step.get_concrete_function(tf.fill([3, 5], "a")).graph
    shapes = [output.shape for op in graph.get_operations() for output in op.outputs]
    assert max(shape.num_elements() or 0 for shape in shapes) == 3 * 7


@pytest.mark.one_store
@pytest.mark.parametrize(
    ("keys", "options", "error", "message"),
    [
        (["a", "b"], {}, ValueError, r"shape \(2,\).*whole batch"),
        ([["a"]], {"combiner": "max"}, ValueError, "'max'"),
        ([["a"]], {"combiner": None, "weights": [[1]]}, ValueError, "weights needs one"),
        ([["a"]], {"weights": [[1, 2]]}, ValueError, r"weights has shape \(1, 2\)"),
        ([["a"]], {"weights": [["b"]]}, TypeError, "weights"),
        ([["a"], []], {"weights": tf.ones([2, 1])}, TypeError, "dense, but must be ragged"),
        ([["a"], []], {"weights": [[], [1]]}, ValueError, "as long as those of keys"),
        ([["a"], []], {"weights": [["b"], []]}, TypeError, "weights"),
        ({"x": [["a"]]}, {"weights": {"y": [[1]]}}, TypeError, r"keys \['x'\]"),
        ([[1]], {}, TypeError, "has string keys"),
        ([["a" * 70000]], {}, tf.errors.InvalidArgumentError, "70000 bytes"),
    ],
)
def test_bad_arguments_are_named(keys, options, error, message):
    with pytest.raises(error, match=message):
        plain_table().lookup(keys, **{"combiner": "sum", **options})


@pytest.mark.one_store
def test_shapes_that_only_the_op_sees_are_checked():
    table = plain_table()
    specs = [tf.TensorSpec(None, tf.string), tf.TensorSpec(None)]
    pool = tf.function(lambda keys, own: table.lookup(keys, combiner="sum", weights=own), specs)
    assert pool([["a"]], [[1.0]]).shape == (1, 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="whole batch"):
        pool(["a"], [1.0])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"have shape \[1,2\]"):
        pool([["a"]], [[1.0, 2.0]])

"""When a gradient reaches the rows: once, whole, and before the next read."""

import numpy as np
import pytest
import tensorflow as tf
from support import (
    eager_and_traced,
    gaussian,
    names,
    plain_table,
    rows_of,
    state_of,
    table_of,
    train,
    unsharded,
)

import carls_ops as carls

# With this many keys the gradient op is slow, so that a read that does not wait for it is early.
MANY = tf.constant(["a"] * 200_000)


def direct(body):
    return body()


def in_function(body):
    return tf.function(body)()


def in_cond(body):
    return tf.cond(tf.random.uniform([]) < 2, body, lambda: 0.0)


def in_while(body):
    limit = tf.random.uniform([], 1, 2, tf.int32)
    return tf.while_loop(
        lambda i, _: i < limit, lambda i, total: (i + 1, total + body()), (0, 0.0)
    )[1]


def in_map(body):
    return tf.map_fn(lambda x: x * body(), tf.ones([1]))[0]


def in_cond_in_while(body):
    return in_while(lambda: in_cond(body))


def in_while_in_function(body):
    return in_function(lambda: in_while(body))


def in_cond_in_function(body):
    return in_function(lambda: in_cond(body))


PLACES = [direct, in_function, in_cond, in_while, in_map]
PLACES += [in_cond_in_while, in_while_in_function, in_cond_in_function]
every_place = pytest.mark.parametrize("place", PLACES)


def test_a_forward_pass_changes_nothing():
    table = table_of(gaussian(5, 2))
    before = state_of(table)
    with tf.GradientTape():
        inputs = table.lookup(["k0", "new"])
        table.sampled_softmax_loss(["k1", "other"], inputs, 4)
        table.sampled_logits(["k1", "other"], inputs, 4)
    assert state_of(table) == before


def test_duplicate_keys_sum_their_gradients():
    table = plain_table()
    train(table, lambda: table.lookup(["a", "b", "", "a"]) * [[1, 2], [3, 4], [5, 6], [7, 8]])
    assert rows_of(table) == {b"a": [-8, -10], b"b": [-3, -4]}
    assert table.counts(["a", "b", "", "c"]).numpy().tolist() == [2, 1, 0, 0]


@eager_and_traced
def test_two_lookups_make_one_step(wrap):
    table = plain_table(1, optimizer=carls.optimizers.adagrad(1, 0, 0))
    wrap(lambda: train(table, lambda: 3 * table.lookup("a") + 4 * table.lookup(["b", "a"])[1]))()
    assert rows_of(table) == {b"a": [-1], b"b": [0]}
    assert list(rows_of(table)) == [b"a", b"b"]
    assert table.step == 1


@eager_and_traced
@every_place
@pytest.mark.parametrize("beside", [False, True])
def test_the_table_trains_once_wherever_the_lookup_is(wrap, place, beside):
    table, weight = plain_table(1), tf.Variable(2.0)

    def step():
        with tf.GradientTape() as tape:
            loss = place(lambda: weight * tf.reduce_sum(table.lookup(["a"])))
        tape.gradient(loss, table.trainable_variables + [weight] * beside)

    wrap(step)()
    assert rows_of(table) == {b"a": [-2]}
    assert (table.step, table.counts("a")) == (1, 1)


@eager_and_traced
@every_place
@pytest.mark.parametrize("method", ["sampled_softmax_loss", "sampled_logits"])
def test_losses_train_alike_wherever_they_are(wrap, place, method):
    def step(table, place):
        def loss():
            # Keys that are computed, and so have to be carried to the backward pass.
            keys = tf.strings.lower([["K1", "NEW"], ["K2", "K3"]])
            result = getattr(table, method)(keys[0], table.lookup(keys[1]), 6)
            return tf.reduce_sum(tf.tanh(result.logits)) if method == "sampled_logits" else result

        train(table, lambda: place(loss))

    table, twin = table_of(gaussian(9, 3)), table_of(gaussian(9, 3))
    wrap(step)(table, place)
    step(twin, direct)
    assert table.step == 1
    np.testing.assert_allclose(table.to_tensors()[1], twin.to_tensors()[1], rtol=1e-5)


@every_place
@pytest.mark.parametrize("looped", [False, True])
def test_each_step_of_a_function_sees_the_one_before(place, looped):
    table = plain_table(8)

    def step():
        train(table, lambda: place(lambda: tf.reduce_sum(table.lookup(MANY))))
        return table.lookup("a", training=False)[0]

    @tf.function
    def three_steps():
        if looped:
            return tf.map_fn(lambda _: step(), tf.zeros([3]))
        return tf.stack([step() for _ in range(3)])

    assert (three_steps() / -len(MANY)).numpy().tolist() == [1, 2, 3]
    assert table.step == 3


def test_every_round_of_a_loop_joins_one_step():
    table = plain_table(1)
    keys = tf.constant(["a", "b", "a"])
    train(table, tf.function(lambda: tf.map_fn(table.lookup, keys, fn_output_signature=tf.float32)))
    assert rows_of(table) == {b"a": [-2], b"b": [-1]}
    assert table.step == 1


@pytest.mark.parametrize("place", [direct, in_function, in_cond_in_function])
def test_a_persistent_tape_trains_at_each_gradient(place):
    table = plain_table(1)
    with tf.GradientTape(persistent=True) as tape:
        loss = place(lambda: table.lookup("a")[0] + table.sampled_softmax_loss("a", [0.0], 1))
    for steps in (1, 2):
        tape.gradient(loss, table.trainable_variables)
        assert rows_of(table) == {b"a": [-steps]}


@eager_and_traced
@pytest.mark.parametrize("vectorized", [True, False])
def test_a_jacobian_trains_nothing(wrap, vectorized):
    table, weight = table_of([[1], [2], [3]], optimizer=carls.optimizers.sgd(1)), tf.Variable(2.0)

    def step():
        with tf.GradientTape(persistent=True) as tape:
            outputs = (table.lookup(names(3)) * weight)[:, 0]
        return tape.jacobian(outputs, weight, experimental_use_pfor=vectorized)

    assert wrap(step)().numpy().tolist() == [1, 2, 3]
    assert (table.step, table.to_tensors()[1][:, 0].numpy().tolist()) == (0, [1, 2, 3])


@eager_and_traced
def test_a_second_derivative_of_a_loss_is_refused(wrap):
    table, inputs = table_of(gaussian(5, 2)), tf.Variable(gaussian(2))

    def second_derivative():
        with table.frozen(), tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = table.sampled_softmax_loss("k0", inputs, 3)
            gradient = inner.gradient(loss, inputs)
        return outer.gradient(gradient, inputs)

    with pytest.raises(tf.errors.InvalidArgumentError, match="second derivative"):
        wrap(second_derivative)()


@eager_and_traced
@pytest.mark.parametrize("place", [direct, in_function])
def test_recompute_grad_makes_one_step(wrap, place):
    table, weight = plain_table(1), tf.Variable([2.0])
    block = tf.recompute_grad(lambda x: x * table.lookup("a"))
    wrap(train)(table, lambda: place(lambda: block(tf.identity(weight)) + table.lookup("a")))
    assert (rows_of(table), table.step) == ({b"a": [-3]}, 1)


def test_a_module_finds_the_tables_variable():
    module = tf.Module()
    module.table = plain_table(1)
    train(module, lambda: module.table.lookup("a"))
    assert len(module.trainable_variables) == 1
    assert rows_of(module.table) == {b"a": [-1]}


def test_training_false_has_no_gradient_and_none_trains():
    table = plain_table(1, initializer=carls.initializers.uniform(4, 6))
    initial = float(table.lookup("a", training=True)[0])
    assert train(table, lambda: table.lookup("a", training=False)) == [5]
    assert (len(table), table.step) == (0, 0)
    assert train(table, lambda: table.lookup("a", training=None)) == [5]
    assert rows_of(table) == {b"a": [np.float32(initial - 1)]}


def test_count_false_trains_only_rows_that_exist():
    table = plain_table(1)
    table.add(["old"])
    train(table, lambda: table.lookup(["old", "never", "new"], count=False) + table.lookup("new"))
    assert rows_of(table) == {b"old": [-1], b"new": [-4]}
    assert table.counts(["old", "new"]).numpy().tolist() == [0, 1]


def test_positives_are_counted_with_duplicates_and_negatives_not():
    table = table_of(gaussian(4, 2))
    train(
        table, lambda: table.sampled_softmax_loss([["k0", "k0"], ["k1", "k0"]], gaussian(2, 2), 50)
    )
    assert table.counts(names(4)).numpy().tolist() == [3, 1, 0, 0]


def test_assign_keeps_the_accumulator_and_remove_forgets_it():
    table = plain_table(1, optimizer=carls.optimizers.adagrad(1, 0, 0))
    train(table, lambda: 3 * table.lookup(["kept", "removed"]))
    table.remove(["removed"])
    table.assign(["kept", "removed"], [[0], [0]])
    train(table, lambda: 4 * table.lookup(["kept", "removed"]))
    assert rows_of(table) == {b"kept": [np.float32(-0.8)], b"removed": [-1]}
    assert table.counts(["kept", "removed"]).numpy().tolist() == [2, 1]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [direct, in_function])
@pytest.mark.parametrize("bad_first", [True, False])
@eager_and_traced
def test_a_non_finite_gradient_raises_and_discards_the_whole_step(wrap, place, bad, bad_first):
    table = table_of(gaussian(3, 2))
    before = state_of(table)

    def loss():
        parts = [(["k0", "new"], bad), (MANY, 1.0)][:: 1 if bad_first else -1]
        return sum(tf.reduce_sum(table.lookup(keys)) * factor for keys, factor in parts)

    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        wrap(lambda: train(table, lambda: place(loss)))()
    assert state_of(table) == before
    wrap(lambda: train(table, lambda: table.lookup("new")))()
    assert len(table) == 4


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("loss", ["sampled_softmax_loss", "sampled_sigmoid_loss"])
def test_non_finite_inputs_never_reach_the_rows(shared, loss):
    table = table_of(gaussian(9, 2))
    before = state_of(table)
    sampler = carls.samplers.uniform(shared=shared)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        train(
            table,
            lambda: getattr(table, loss)(["k0", "new"], [[1, 1], [np.nan, 1]], 4, sampler=sampler),
        )
    assert state_of(table) == before


def test_the_gradient_of_padding_may_be_anything():
    table = plain_table(1)
    train(table, lambda: table.lookup(["a", ""]) * [[1], [np.nan]])
    assert rows_of(table) == {b"a": [-1]}


@pytest.mark.parametrize(
    ("optimizer", "start", "gradient"),
    [
        (carls.optimizers.sgd(1e10), 0, 1e30),
        (carls.optimizers.sgd(1), -3e38, 1e38),
        (carls.optimizers.adagrad(), 0, 1e20),
    ],
)
@unsharded("each shard has its own step")
def test_a_step_that_would_overflow_is_discarded(optimizer, start, gradient):
    table = table_of([[1], [start]], optimizer=optimizer)
    before = state_of(table)
    with pytest.raises(tf.errors.InvalidArgumentError, match="overflow"):
        train(table, lambda: table.lookup(["k0", "new", "k1"]) * [[1], [1], [gradient]])
    assert state_of(table) == before


def test_a_huge_step_that_fits_is_applied():
    table = plain_table(1)
    train(table, lambda: table.lookup(["a", "b"]) * [[2.0**127], [-(2.0**127)]])
    assert rows_of(table) == {b"a": [-(2.0**127)], b"b": [2.0**127]}


def test_a_waiting_step_does_not_share_the_callers_arrays():
    table = plain_table(16, key_dtype="int64")
    keys, upstream = np.arange(64), np.ones((64, 16), np.float32)
    with tf.GradientTape() as tape:
        rows = table.lookup(keys)
    tape.gradient(rows, table.trainable_variables, tf.convert_to_tensor(upstream))
    keys[:], upstream[:] = 0, np.nan
    assert rows_of(table) == {key: [-1] * 16 for key in range(64)}

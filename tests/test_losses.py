"""The losses, their gradients and their updates, against a dense variable.

kernels/loss/losses_test.cc takes every sampler, size and instruction set.
"""

import numpy as np
import pytest
import tensorflow as tf
from dense_model import DenseModel
from loss_checks import OPTIMIZERS, POSITIVES, check_steps, twins
from support import (
    SAMPLERS,
    assert_close,
    both_modes,
    eager_and_traced,
    every_way_to_draw,
    gaussian,
    names,
    rows_of,
    state_of,
    table_of,
    train,
    trained_gradient,
)

import carls_ops as carls


@every_way_to_draw
@pytest.mark.parametrize("objective", ["softmax", "sigmoid"])
def test_loss_gradient_and_update_equal_a_dense_variables(sampler, objective):
    table, twin = twins(optimizer=OPTIMIZERS["adagrad" if objective == "softmax" else "sgd"])
    check_steps(
        table, twin, [*names(30), b"new"], POSITIVES, gaussian(6, 5, seed=2), 12, sampler, objective
    )


@both_modes
def test_a_batch_of_long_rows_trains(sampler):
    table, twin = twins(90, 67, optimizer=OPTIMIZERS["adagrad"])
    positives = np.array(names(90))[np.random.default_rng(0).integers(90, size=(59, 2))]
    check_steps(table, twin, names(90), positives, gaussian(59, 67), 45, sampler, "softmax", 1)


@both_modes
@eager_and_traced
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_tied_table_takes_one_step_on_the_summed_gradient(sampler, wrap, optimizer):
    table, twin = twins(optimizer=optimizer)
    history = [["k1", "k2", "k1"], ["k3", "", "new"], ["k9", "k9", "k9"]]
    labels = ["k2", "k1", "new"]
    dense = DenseModel(table, [*names(30), b"new"])
    drawn = twin.sampled_logits(labels, tf.zeros([3, 5]), 10, sampler=sampler)
    with tf.GradientTape() as tape:
        query = tf.reduce_sum(dense.lookup(history), 1) * dense.lookup(labels)
        expected = tf.reduce_mean(dense.softmax_losses(drawn, query, sampler))
    dense.apply(tape.gradient(expected, dense.rows))

    def loss():
        query = tf.reduce_sum(table.lookup(history), 1) * table.lookup(labels)
        return table.sampled_softmax_loss(labels, query, 10, sampler=sampler)

    step = int(table.step)
    assert_close(wrap(lambda: train(table, loss))(), expected)
    assert_close(table.lookup(dense.keys), dense.rows)
    assert table.step == step + 1


@every_way_to_draw
def test_sampled_logits_and_their_gradients_equal_a_dense_variables(sampler):
    table, _ = twins(optimizer=OPTIMIZERS["adagrad"])
    dense = DenseModel(table, [*names(30), b"new"])
    inputs = tf.Variable(gaussian(6, 5))
    with tf.GradientTape(persistent=True) as tape:
        slots = table.sampled_logits(POSITIVES, inputs, 12, sampler=sampler)
        expected = dense.scores(slots, inputs) - slots.log_expected_counts.numpy()
    np.testing.assert_allclose(slots.logits, expected, rtol=1e-5, atol=1e-5)
    upstream = gaussian(6, 12, seed=4)
    unmasked = tf.cast(upstream * slots.mask[:, None], tf.float64)
    to_inputs, to_rows = tape.gradient(expected, [inputs, dense.rows], unmasked)
    assert_close(
        trained_gradient(table, tape, slots.logits, inputs, tf.constant(upstream)), to_inputs
    )
    dense.apply(to_rows)
    assert_close(table.lookup(dense.keys), dense.rows)


@both_modes
@pytest.mark.parametrize(("offset", "correct"), [(None, False), (1.5, False), (-2.0, True)])
def test_sigmoid_offset_and_correction(sampler, offset, correct):
    table, twin = twins()
    inputs = gaussian(6, 5)
    slots = twin.sampled_logits(POSITIVES, inputs, 9, sampler=sampler)
    expected = DenseModel(table, [*names(30), b"new"]).sigmoid_losses(
        slots, inputs, offset or 0, correct
    )
    losses = table.sampled_sigmoid_loss(
        POSITIVES, inputs, 9, sampler=sampler, reduction="none", offset=offset, correct=correct
    )
    assert_close(losses, expected)


@both_modes
def test_an_offset_that_is_a_variable_gets_its_gradient(sampler):
    table, twin = twins()
    inputs, offset = gaussian(6, 5), tf.Variable(-1.0)
    dense = DenseModel(table, [*names(30), b"new"])
    slots = twin.sampled_logits(POSITIVES, inputs, 9, sampler=sampler)
    with tf.GradientTape(persistent=True) as tape:
        loss = table.sampled_sigmoid_loss(POSITIVES, inputs, 9, sampler=sampler, offset=offset)
        expected = (
            tf.reduce_sum(dense.sigmoid_losses(slots, inputs, tf.cast(offset, tf.float64))) / 5
        )
    assert_close(trained_gradient(table, tape, loss, offset), tape.gradient(expected, offset))


@both_modes
@pytest.mark.parametrize(("reduction", "divisor"), [("sum", 1), ("mean", 5)])
def test_reductions_scale_the_loss_and_the_step(sampler, reduction, divisor):
    table, twin = twins(optimizer=OPTIMIZERS["sgd"])
    inputs = gaussian(6, 5)

    def loss(on, how):
        return on.sampled_softmax_loss(POSITIVES, inputs, 9, sampler=sampler, reduction=how)

    expected = train(twin, lambda: tf.reduce_sum(loss(twin, "none")) / divisor)
    assert_close(train(table, lambda: loss(table, reduction)), expected)
    assert_close(table.to_tensors()[1], twin.to_tensors()[1])


@every_way_to_draw
@pytest.mark.parametrize("loss", ["sampled_softmax_loss", "sampled_sigmoid_loss"])
def test_extra_padding_changes_nothing(sampler, loss):
    inputs = gaussian(6, 5)
    # More columns, and more examples without positives, whose inputs may be anything.
    padded = np.insert(
        np.pad(np.array(POSITIVES, object), [(0, 0), (2, 1)], constant_values=""), [0, 4], "", 0
    )
    forms = [
        (POSITIVES, inputs),
        (padded, np.insert(inputs, [0, 4], np.nan, 0)),
        ([[key for key in row if key] for row in POSITIVES], inputs),
        (tf.ragged.constant([[[key for key in row if key] for row in POSITIVES]]), inputs[None]),
        (np.reshape(POSITIVES, [2, 3, 5]), inputs.reshape(2, 3, 5)),
    ]
    results = []
    for positives, batch in forms:
        table, _ = twins()
        value = train(
            table, lambda t=table, p=positives, x=batch: getattr(t, loss)(p, x, 9, sampler=sampler)
        )
        results.append((float(value), state_of(table)))
    assert all(result == results[0] for result in results)


@every_way_to_draw
@pytest.mark.parametrize("rows", [0, 1, 3])
@pytest.mark.parametrize("loss", ["sampled_softmax_loss", "sampled_sigmoid_loss"])
def test_tiny_tables_give_a_finite_loss(sampler, rows, loss):
    table = table_of(gaussian(rows, 4))
    value = train(
        table, lambda: getattr(table, loss)(["k0", "new"], gaussian(2, 4), 100, sampler=sampler)
    )
    assert np.isfinite(value)
    assert set(rows_of(table)) == {*names(rows), b"k0", b"new"}


@both_modes
@pytest.mark.parametrize(
    "positives", [np.zeros((0, 2), "S"), [["", ""]] * 3, np.zeros((3, 0), "S")]
)
@pytest.mark.parametrize("loss", ["sampled_softmax_loss", "sampled_sigmoid_loss"])
def test_a_batch_without_positives_changes_no_row(sampler, positives, loss):
    table = table_of(gaussian(5, 4))
    before = rows_of(table)
    inputs = tf.Variable(gaussian(len(positives), 4))
    with tf.GradientTape() as tape:
        value = getattr(table, loss)(positives, inputs, 4, sampler=sampler)
    assert value == 0
    np.testing.assert_array_equal(
        trained_gradient(table, tape, value, inputs), np.zeros(inputs.shape)
    )
    assert rows_of(table) == before
    assert table.softmax_loss(positives, inputs) == 0
    assert table.sampled_logits(positives, inputs, 4, sampler=sampler).logits.shape == (
        len(positives),
        4,
    )


def test_a_shared_negative_that_is_the_positive_is_left_out():
    table = table_of([[1.0], [2.0]])
    sampler = SAMPLERS["uniform-shared-unique"]
    slots = table.sampled_logits(["k0", "k1"], [[1.0], [1.0]], 3, sampler=sampler)
    assert slots.keys.numpy().tolist() == [[b"k0", b"", b"k1"], [b"k1", b"k0", b""]]
    losses = table.sampled_softmax_loss(
        ["k0", "k1"], [[1.0], [1.0]], 3, sampler=sampler, reduction="none"
    )
    assert_close(losses, np.log1p(np.exp([1, -1])))


@both_modes
def test_large_scores_do_not_overflow(sampler):
    table = table_of([[1e4], [-1e4], [3e4]])
    for loss in (table.sampled_softmax_loss, table.sampled_sigmoid_loss):
        value = train(table, lambda loss=loss: loss([["k0", "k1"]], [[50.0]], 9, sampler=sampler))
        assert 1e4 < value < 1e7


@both_modes
def test_the_inputs_gradient_uses_the_rows_that_the_forward_pass_saw(sampler):
    gradients = []
    for table, overwrite in zip(twins(), [False, True], strict=True):
        inputs = tf.Variable(gaussian(6, 5))
        with tf.GradientTape() as tape:
            loss = table.sampled_softmax_loss(POSITIVES, inputs, 9, sampler=sampler)
            loss += tf.tanh(table.sampled_logits(POSITIVES, inputs, 9, sampler=sampler).logits)
        if overwrite:
            table.assign(names(30), np.ones((30, 5)))
        gradients.append(trained_gradient(table, tape, loss, inputs))
    np.testing.assert_array_equal(*gradients)


@both_modes
def test_gradients_follow_rows_that_move_and_skip_those_that_went(sampler):
    table, twin = twins(optimizer=OPTIMIZERS["sgd"])
    gone = names(30)[10:20]
    for own in (table, twin):
        with tf.GradientTape() as tape:
            loss = own.sampled_softmax_loss(POSITIVES, gaussian(6, 5), 40, sampler=sampler)
        if own is table:
            table.remove(gone)
            table.assign(["late"], [[7] * 5])
        tape.gradient(loss, own.trainable_variables)
    twin.remove(gone)
    assert rows_of(table) == {**rows_of(twin), b"late": [7] * 5}


def test_a_lone_example_needs_no_batch_axis():
    table, twin = twins()
    inputs = gaussian(5)
    assert table.sampled_softmax_loss("k1", inputs, 5) == twin.sampled_softmax_loss(
        ["k1"], [inputs], 5
    )
    assert table.sampled_logits(["k1", "k2"], inputs, 5).labels.numpy().tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(("rows", "dim", "batch"), [(0, 3, 4), (2500, 33, 300)])
def test_softmax_loss_is_the_cross_entropy_over_all_rows(rows, dim, batch):
    values, inputs = gaussian(rows, dim), gaussian(batch, dim, seed=1)
    table = table_of(values, initializer=carls.initializers.normal(0.25, 1))
    # The last three ids are unknown keys, and -1 is padding.
    ids = np.random.default_rng(0).choice([-1, -1, *range(rows + 3)[-8:]], (batch, 3))
    scores = inputs.astype(float) @ np.concatenate([values, np.full((3, dim), 0.25)]).T
    expected = np.zeros(batch)
    for example, own in enumerate(ids):
        if own := sorted(set(own) - {-1}):
            every = scores[example, sorted({*range(rows), *own})]
            expected[example] = np.logaddexp.reduce(every) - scores[example, own].mean()
    keys = np.array([*names(rows + 3), b""])[ids]
    assert_close(table.softmax_loss(keys, inputs, reduction="none"), expected)
    assert_close(table.softmax_loss(keys, inputs), expected.sum() / (ids >= 0).any(1).sum())


def test_softmax_loss_trains_nothing_with_training_false():
    table = table_of(gaussian(5, 3))
    before = state_of(table)
    inputs = tf.Variable(gaussian(2, 3))
    with tf.GradientTape() as tape:
        loss = table.softmax_loss(["k0", "new"], inputs, training=False)
    assert trained_gradient(table, tape, loss, inputs) is None
    assert state_of(table) == before

"""Cosines and temperatures in the losses."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from dense_model import DenseModel, unit
from loss_checks import OPTIMIZERS, POSITIVES, check_steps, twins
from support import (
    assert_close,
    both_modes,
    eager_and_traced,
    gaussian,
    names,
    table_of,
    train,
    trained_gradient,
)

import carls_ops as carls

COSINE = {"similarity": "cosine", "temperature": 0.3}
every_scoring = pytest.mark.parametrize(
    "scoring",
    [COSINE, {"similarity": "cosine"}, {"temperature": 0.4}],
    ids=["both", "cosine", "warm"],
)
KEYS = [*names(30), b"new"]
INPUTS = gaussian(6, 5, seed=2)


@both_modes
@every_scoring
@pytest.mark.parametrize("objective", ["softmax", "sigmoid"])
def test_steps_equal_a_dense_variables(sampler, scoring, objective):
    table, twin = twins(optimizer=OPTIMIZERS["adagrad"])
    check_steps(table, twin, KEYS, POSITIVES, INPUTS, 12, sampler, objective, **scoring)


@both_modes
def test_zero_vectors_score_zero_and_can_still_move(sampler):
    table, twin = twins(8, optimizer=OPTIMIZERS["sgd"])
    table.assign(names(4), np.zeros([4, 5]))
    inputs = INPUTS * np.float32([[0], [1], [1], [1], [0], [1]])
    check_steps(
        table, twin, [*names(9), b"new"], POSITIVES, inputs, 12, sampler, "softmax", 1, **COSINE
    )
    assert np.any(table.lookup("k2"))


@both_modes
@pytest.mark.parametrize("size", [1e-15, 1e25])
def test_a_cosine_ignores_the_size_of_rows_and_inputs(sampler, size):
    def loss(factor):
        table = table_of(gaussian(30, 5) * factor)
        labels = names(6)
        return table.sampled_softmax_loss(labels, INPUTS * factor, 9, sampler=sampler, **COSINE)

    assert_close(loss(size), loss(1))


@both_modes
@every_scoring
def test_logits_and_their_gradients_equal_a_dense_variables(sampler, scoring):
    table, _ = twins(optimizer=OPTIMIZERS["sgd"])
    dense, inputs = DenseModel(table, KEYS, **scoring), tf.Variable(INPUTS)
    with tf.GradientTape(persistent=True) as tape:
        slots = table.sampled_logits(POSITIVES, inputs, 12, sampler=sampler, **scoring)
        expected = dense.scores(slots, inputs) - slots.log_expected_counts.numpy()
        weights = gaussian(6, 12) * (slots.keys != "").numpy() * slots.mask.numpy()[:, None]
        totals = slots.logits * weights, expected * weights
    assert_close(totals[0], totals[1])
    to_inputs, to_rows = tape.gradient(totals[1], [inputs, dense.rows])
    assert_close(trained_gradient(table, tape, totals[0], inputs), to_inputs)
    dense.apply(to_rows)
    assert_close(table.lookup(KEYS), dense.rows)


@both_modes
@eager_and_traced
@pytest.mark.parametrize("similarity", ["dot", "cosine"])
@pytest.mark.parametrize("fused", [True, False])
def test_a_temperature_can_be_learned(sampler, wrap, similarity, fused):
    table, twin = twins()
    temperature = tf.Variable(0.5)
    dense = DenseModel(table, KEYS, similarity, temperature)
    options = {"sampler": sampler, "similarity": similarity, "temperature": temperature}
    labels = names(6)

    @wrap
    def gradient():
        with tf.GradientTape() as tape:
            if fused:
                loss = table.sampled_softmax_loss(labels, INPUTS, 12, reduction="sum", **options)
            else:
                loss = -tf.nn.log_softmax(
                    table.sampled_logits(labels, INPUTS, 12, **options).logits
                )[:, 0]
        return trained_gradient(table, tape, loss, temperature)

    with tf.GradientTape() as tape:
        losses = dense.softmax_losses(
            twin.sampled_logits(labels, INPUTS, 12, sampler=sampler),
            INPUTS,
            sampler if fused else None,
        )
    assert_close(gradient(), tape.gradient(losses, temperature), 1e-4)


@every_scoring
def test_the_exact_loss_takes_them(scoring):
    rows, inputs = gaussian(300, 5), INPUTS
    rows[3] = 0
    loss = table_of(rows).softmax_loss(names(6), inputs, reduction="none", **scoring)
    if scoring.get("similarity"):
        rows, inputs = unit(rows).numpy(), unit(inputs).numpy()
    logits = inputs @ rows.T / scoring.get("temperature", 1)
    assert_close(loss, -np.diag(tf.nn.log_softmax(logits)))


@both_modes
def test_a_waiting_cosine_step_has_its_norm_and_survives_a_save(sampler):
    table, _ = twins(optimizer=carls.optimizers.sgd(1), auto_apply=False)
    table.apply_gradients()
    before = table.lookup(KEYS, training=True)
    train(
        table, lambda: table.sampled_softmax_loss(POSITIVES, INPUTS, 12, sampler=sampler, **COSINE)
    )
    norm, saved = table.gradient_norm(), table.snapshot()
    table.apply_gradients()
    after = table.lookup(KEYS)
    assert_close(norm, tf.norm(after - before))
    table.restore(saved)
    table.apply_gradients()
    np.testing.assert_array_equal(table.lookup(KEYS), after)


@both_modes
@pytest.mark.parametrize("layer", [carls.layers.SampledSoftmax, carls.layers.SampledSigmoid])
def test_a_layer_trains_as_the_method_does_under_a_loss_scale(sampler, layer):
    table, twin = twins(optimizer=OPTIMIZERS["sgd"])
    loss = layer(table, 12, sampler=sampler, **COSINE)
    with tf.GradientTape() as tape:
        loss(INPUTS, tf.constant(POSITIVES), training=True)
        scaled = 1024 * sum(loss.losses)
    tape.gradient(scaled, loss.trainable_weights)
    method = twin.sampled_softmax_loss if "Softmax" in layer.__name__ else twin.sampled_sigmoid_loss
    train(twin, lambda: method(POSITIVES, INPUTS, 12, sampler=sampler, **COSINE))
    assert_close(table.lookup(KEYS), twin.lookup(KEYS))


@pytest.mark.parametrize(("similarity", "recall"), [("dot", 0), ("cosine", 1)])
def test_a_layer_evaluates_by_its_similarity_and_keeps_it_when_saved(similarity, recall, tmp_path):
    table = table_of([[1, 0], [9, 9]])
    scoring = {"similarity": similarity, "temperature": 0.5}
    inputs = [keras.Input([2]), keras.Input([], dtype="string")]
    model = keras.Model(
        inputs, carls.layers.SampledSoftmax(table, 2, recall_at=[1], **scoring)(*inputs)
    )
    model.compile()
    model.save(tmp_path / "model.keras")
    data = tf.constant([[1.0, 0]]), tf.constant(["k0"])
    scores = keras.models.load_model(tmp_path / "model.keras").evaluate(
        data, verbose=0, return_dict=True
    )
    assert scores["recall_at_1"] == recall
    assert_close(scores["loss"], table.softmax_loss(data[1], data[0], **scoring))


CALLS = {
    "softmax": lambda table, **scoring: table.sampled_softmax_loss("k0", [1, 0], 2, **scoring),
    "sigmoid": lambda table, **scoring: table.sampled_sigmoid_loss("k0", [1, 0], 2, **scoring),
    "logits": lambda table, **scoring: table.sampled_logits("k0", [1, 0], 2, **scoring),
    "exact": lambda table, **scoring: table.softmax_loss("k0", [1, 0], **scoring),
    "softmax layer": lambda table, **scoring: carls.layers.SampledSoftmax(table, 2, **scoring),
    "sigmoid layer": lambda table, **scoring: carls.layers.SampledSigmoid(table, 2, **scoring),
}


@pytest.mark.parametrize("name", CALLS)
def test_bad_values_are_named(name):
    table = table_of([[1, 0]])
    with pytest.raises(ValueError, match="similarity is 'l2'"):
        CALLS[name](table, similarity="l2")
    for bad in (0, -1, np.nan, np.inf):
        with pytest.raises(ValueError, match=f"temperature is {bad}"):
            CALLS[name](table, temperature=bad)
    if "layer" not in name:
        with pytest.raises(tf.errors.InvalidArgumentError, match="temperature is -2"):
            tf.function(lambda t: CALLS[name](table, temperature=t))(tf.constant(-2.0))


@pytest.mark.parametrize("optimizer", [carls.optimizers.sgd, carls.optimizers.rowwise_adagrad])
def test_a_waiting_cosine_gradient_does_not_grow_with_a_row_that_changed(optimizer):
    def step(later_value):
        table = carls.Table(2, optimizer=optimizer(1e-3), auto_apply=False)
        table.assign(["p", "n"], [[0, 1], [0.01, 0.01]])
        sampler = carls.samplers.uniform(shared=False, unique=True)
        train(
            table,
            lambda: table.sampled_softmax_loss(
                ["p"], [[1.0, 0.0]], 2, sampler=sampler, similarity="cosine"
            ),
        )
        table.assign(["n"], [[later_value] * 2])
        norm = float(table.gradient_norm())
        table.apply_gradients()
        return norm, *(table.lookup("n").numpy() - np.float32(later_value))

    np.testing.assert_allclose(step(10), step(0.01), rtol=2e-3)

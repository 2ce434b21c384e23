"""Negatives that a search of the table finds."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_models import fit, recommender
from loss_checks import OPTIMIZERS, POSITIVES
from support import (
    assert_close,
    both_modes,
    eager_and_traced,
    gaussian,
    names,
    state_of,
    table_of,
    train,
    trained_gradient,
)

import carls_ops as carls


@both_modes
@eager_and_traced
@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_taking_every_row_gives_the_exact_step(sampler, wrap, similarity):
    inputs, found = tf.Variable(gaussian(2, 3, 5, seed=1)), []
    arguments = np.reshape(POSITIVES, (2, 3, 5)), inputs
    options = {"similarity": similarity, "temperature": 0.5, "reduction": "none"}
    for loss_of in (
        lambda t: t.sampled_softmax_loss(*arguments, 30, hardest=12, sampler=sampler, **options),
        lambda t: t.softmax_loss(*arguments, training=True, **options),
    ):
        table = table_of(gaussian(12, 5), optimizer=OPTIMIZERS["sgd"])

        def step(table=table, loss_of=loss_of):
            with tf.GradientTape() as tape:
                loss = loss_of(table)
            return loss, trained_gradient(table, tape, loss, inputs)

        keys = [*names(12), b"new"]
        found.append([*wrap(step)(), table.lookup(keys), table.counts(keys)])
    for mined, exact in zip(*found, strict=True):
        assert_close(mined, exact)


@both_modes
def test_the_best_keys_are_trained_but_not_counted_and_take_their_slots(sampler):
    table = table_of(np.arange(500.0)[:, None] / 100, optimizer=OPTIMIZERS["sgd"])
    before = table.lookup(names(500))
    positives, inputs = [["k498"], ["k7"], [""]], [[1.0], [-1], [1]]
    train(
        table, lambda: table.sampled_softmax_loss(positives, inputs, 4, hardest=3, sampler=sampler)
    )
    moved = np.flatnonzero(table.lookup(names(500)) != before)
    assert moved.tolist() == [0, 1, 2, 7, 496, 497, 498, 499]
    assert np.flatnonzero(table.counts(names(500))).tolist() == [7, 498]


def test_a_table_without_rows_has_no_hardest_keys():
    table = carls.Table(2)
    assert train(table, lambda: table.sampled_softmax_loss(["a"], [[1, 1]], 4, hardest=2)) == 0
    assert len(table) == 1


@pytest.mark.one_store
def test_an_approximate_search_finds_the_keys_that_matter():
    table, inputs = table_of(gaussian(20_000, 8)), 8 * gaussian(16, 8, seed=1)
    keys = table.top_k(inputs, 3).keys[:, 2]
    mined = table.sampled_softmax_loss(keys, inputs, 80, hardest=64, hardest_recall=0.9)
    assert float(mined) == pytest.approx(float(table.softmax_loss(keys, inputs)), rel=0.1)


def test_an_input_that_is_not_finite_reaches_the_loss_and_trains_nothing():
    table = table_of(gaussian(9, 1))
    before = state_of(table)
    assert np.isnan(table.sampled_softmax_loss(["k1"], [[np.nan]], 4, hardest=2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        train(table, lambda: table.sampled_softmax_loss(["k1"], [[np.nan]], 4, hardest=2))
    assert state_of(table) == before


def test_the_layer_mines_them_and_keeps_the_option(tmp_path):
    rows = gaussian(6, 2)
    model = recommender(None, table_of(rows, list("uvwxyz")), hardest=3)
    fit(model, {"user": tf.constant(["a"]), "item": tf.constant(["x"])})
    table = model.get_layer("items").table
    assert np.any(table.lookup(list("uvwxyz")) != rows, 1).sum() == 4
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").get_layer("items").hardest == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hardest": -1}, ValueError, "hardest is -1"),
        ({"hardest": 1.5}, TypeError, "hardest"),
        ({"hardest": 4}, ValueError, "hardest is 4, but must be below num_samples, which is 4"),
        ({"hardest": 1, "hardest_recall": 0}, ValueError, "hardest_recall is 0"),
        ({"hardest": 3}, tf.errors.InvalidArgumentError, "2 distinct positives and hardest is 3"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        table_of(gaussian(9, 1)).sampled_softmax_loss([["k1", "k2"]], [[1.0]], 4, **options)

"""Training on the softmax over all rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from dense_model import DenseModel, unit
from keras_models import DATA, fit, string_inputs
from loss_checks import OPTIMIZERS, POSITIVES
from support import (
    assert_close,
    eager_and_traced,
    gaussian,
    names,
    state_of,
    table_of,
    train,
    trained_gradient,
)

import carls_ops as carls
from carls_ops.layers import DynamicEmbedding, SampledSoftmax

both_kinds_of_sum = pytest.mark.parametrize("reduction", ["mean", "none"])


def dense_loss(dense, positives, inputs, reduction):
    """A key without a row is a candidate only where it is a positive."""
    labels = (tf.constant(positives).numpy()[..., None] == np.array(dense.keys, object)).any(-2)
    rows, inputs = tf.convert_to_tensor(dense.rows), tf.cast(inputs, tf.float64)
    if dense.cosine:
        rows, inputs = unit(rows), unit(inputs)
    scores = inputs @ tf.transpose(rows) / tf.cast(dense.temperature, tf.float64)
    live = labels | dense.table.contains(dense.keys).numpy()
    log_probs = tf.nn.log_softmax(scores - 1e30 * ~live)
    losses = -tf.reduce_sum(log_probs * labels, -1) / np.maximum(labels.sum(-1), 1)
    if reduction == "none":
        return losses
    return tf.reduce_sum(losses) / (labels.any(-1).sum() if reduction == "mean" else 1)


def check_steps(table, keys, positives, inputs, reduction, similarity="dot", wrap=lambda f: f):
    inputs, temperature = tf.Variable(inputs), tf.Variable(0.7)
    dense, sources = DenseModel(table, keys, similarity, temperature), [inputs, temperature]
    weights = gaussian(*inputs.shape[:-1], seed=3) if reduction == "none" else -1.5

    @wrap
    def step():
        options = {"reduction": reduction, "similarity": similarity, "temperature": temperature}
        with tf.GradientTape() as tape:
            loss = table.softmax_loss(positives, inputs, training=True, **options)
            total = loss * weights
        return loss, *trained_gradient(table, tape, total, sources)

    for _ in range(2):
        with tf.GradientTape() as tape:
            expected = dense_loss(dense, positives, inputs, reduction)
            total = expected * weights
        *gradients, to_rows = tape.gradient(total, [*sources, dense.rows])
        for found, wanted in zip(step(), [expected, *gradients], strict=True):
            assert_close(found, wanted, 1e-4 if np.ndim(wanted) == 0 else 1e-5)
        dense.apply(to_rows)
        assert_close(table.lookup(keys), dense.rows)


@eager_and_traced
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("similarity", "optimizer"), [("dot", "sgd"), ("cosine", "adagrad")])
def test_steps_equal_a_dense_variables(wrap, reduction, similarity, optimizer):
    rows, inputs = gaussian(30, 5), gaussian(6, 5, seed=1)
    rows[9] = inputs[1] = 0
    table = table_of(rows, optimizer=OPTIMIZERS[optimizer])
    check_steps(table, [*names(30), b"new"], POSITIVES, inputs, reduction, similarity, wrap)
    assert table.counts(["k1", "k2", "new", "k20"]).numpy().tolist() == [4, 4, 4, 0]
    assert table.step == 2


@both_kinds_of_sum
@pytest.mark.parametrize(("rows", "batch", "dim"), [(1, 1, 1), (1100, 203, 130)])
def test_sizes_around_the_tiles(reduction, rows, batch, dim):
    table = table_of(gaussian(rows, dim) / dim**0.5, optimizer=OPTIMIZERS["sgd"])
    positives = np.random.default_rng(0).choice(names(rows + 1), (batch, 2)).tolist()
    positives[0] = [b"k0", names(rows + 1)[-1]]
    check_steps(table, names(rows + 1), positives, gaussian(batch, dim, seed=1), reduction)


@both_kinds_of_sum
def test_scores_too_large_for_exp_give_the_right_step(reduction):
    table = table_of([[300.0], [299], [-300], [301]], optimizer=carls.optimizers.sgd(0.5))
    check_steps(table, names(4), [["k2"], ["k0"]], np.float32([[0.7], [-0.7]]), reduction)


@both_kinds_of_sum
def test_an_empty_table_or_batch_has_no_loss(reduction):
    table = carls.Table(2)
    for keys in (tf.constant([], tf.string), [""], ["a"]):
        inputs = tf.ones([len(keys), 2])
        loss = train(
            table,
            lambda k=keys, x=inputs: table.softmax_loss(k, x, reduction=reduction, training=True),
        )
        assert not np.any(loss)
    assert table.counts(["a"]) == len(table) == 1


@both_kinds_of_sum
def test_a_frozen_table_passes_the_gradient_on_and_stays(reduction):
    table, inputs = table_of(gaussian(30, 5)), tf.Variable(gaussian(6, 5))
    dense, before = DenseModel(table, [*names(30), b"new"]), state_of(table)
    with table.frozen(), tf.GradientTape(persistent=True) as tape:
        loss = table.softmax_loss(POSITIVES, inputs, reduction=reduction, training=True)
        expected = dense_loss(dense, POSITIVES, inputs, reduction)
    assert_close(tape.gradient(loss, inputs), tape.gradient(expected, inputs))
    assert state_of(table) == before


@both_kinds_of_sum
def test_a_row_removed_between_the_passes_stays_away_and_the_others_get_their_own(reduction):
    table = table_of(gaussian(30, 5), optimizer=OPTIMIZERS["sgd"])
    keys, inputs = [*names(30), b"new"], gaussian(6, 5, seed=1)
    dense = DenseModel(table, keys)
    with tf.GradientTape(persistent=True) as tape:
        loss = table.softmax_loss(POSITIVES, inputs, reduction=reduction, training=True)
        expected = dense_loss(dense, POSITIVES, inputs, reduction)
    table.remove(keys[:2] + keys[10:12])
    tape.gradient(loss, table.trainable_variables)
    dense.apply(tape.gradient(expected, dense.rows))
    kept = keys[2:10] + keys[12:]
    assert len(table) == len(kept)
    assert_close(table.lookup(kept), dense.lookup(kept))


@both_kinds_of_sum
def test_an_input_that_is_not_finite_trains_nothing(reduction):
    table = table_of(gaussian(9, 1))
    before = state_of(table)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        train(
            table,
            lambda: table.softmax_loss(["k1"], [[np.nan]], reduction=reduction, training=True),
        )
    assert state_of(table) == before


def test_the_layer_without_samples_trains_as_one_that_draws_every_row_and_reloads(tmp_path):
    def trained(*arguments, **options):
        users, items = carls.Table(2, seed=1), table_of(gaussian(5, 2), list("vwxyz"))
        inputs = string_inputs()
        loss = SampledSoftmax(items, *arguments, name="items", **options)
        model = keras.Model(inputs, loss(DynamicEmbedding(users)(inputs["user"]), inputs["item"]))
        model.compile()
        fit(model, epochs=3)
        return model

    exact, drawn = trained(None), trained(9, sampler=carls.samplers.uniform(unique=True))
    exact.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_layer("items").num_samples is None
    assert_close(loaded(DATA, training=False), drawn(DATA, training=False), 1e-4)


@pytest.mark.one_store
def test_options_that_the_exact_loss_cannot_use_are_refused():
    table = carls.Table(2)
    with pytest.raises(ValueError, match="num_samples=None nothing is drawn"):
        SampledSoftmax(table, None, sampler=carls.samplers.uniform())
    with pytest.raises(ValueError, match="hardest is 2, but the exact loss"):
        SampledSoftmax(table, None, hardest=2)
    with pytest.raises(TypeError, match="num_samples"):
        carls.layers.SampledSigmoid(table, None)
    with pytest.raises(TypeError, match="training"):
        table.softmax_loss(["a"], [[1, 1]], training="yes")

"""A table steps when and as the model's optimizer does."""

import functools
import pickle
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_models import fit, recommender, tables_of, warns_of
from support import assert_close, gaussian, plain_table, rows_of, table_of

import carls_ops as carls
from carls_ops.layers import DynamicEmbedding

SGD, schedules = keras.optimizers.SGD, keras.optimizers.schedules
ROWS, RATE = gaussian(3, 2), 0.25
# A table decays only the rows of a step, and Keras clips a repeated key's gradients unsummed.
KEYS, TARGETS = np.int64([[0, 1, 2]] * 4), gaussian(4, 1, seed=1)


def model_over(embedding):
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.3))
    pool = keras.layers.GlobalAveragePooling1D()
    return keras.Sequential([keras.Input([3], dtype="int64"), embedding, pool, dense])


def ours():
    table = table_of(ROWS, [0, 1, 2], key_dtype="int64", optimizer=carls.optimizers.sgd(RATE))
    return model_over(DynamicEmbedding(table)), table


def run(model, optimizer, callbacks=(), epochs=2, **options):
    if optimizer is not None:
        model.compile(optimizer, "mae", **options)
    fit(model, KEYS, y=TARGETS, batch_size=1, epochs=epochs, callbacks=list(callbacks))


def plateau():
    return keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=99)


CASES = {
    "accumulation": lambda: (SGD(RATE, gradient_accumulation_steps=4), []),
    "global clip": lambda: (SGD(RATE, global_clipnorm=0.1), []),
    "clip": lambda: (SGD(RATE, clipnorm=0.1), []),
    "decay": lambda: (SGD(RATE, weight_decay=0.3), []),
    "schedule": lambda: (SGD(schedules.CosineDecay(RATE, 6)), []),
    "warm-up": lambda: (SGD(schedules.CosineDecay(0.0, 6, warmup_target=RATE, warmup_steps=3)), []),
    "plateau": lambda: (SGD(RATE), [plateau()]),
    "scheduler": lambda: (SGD(RATE), [keras.callbacks.LearningRateScheduler(lambda _, r: r / 2)]),
    "all": lambda: (
        keras.optimizers.LossScaleOptimizer(
            SGD(
                schedules.ExponentialDecay(RATE, 1, 0.9),
                gradient_accumulation_steps=2,
                global_clipnorm=0.1,
                weight_decay=0.3,
            )
        ),
        [],
    ),
}


@functools.cache
def stock_weights(case):
    stock = model_over(keras.layers.Embedding(3, 2, weights=[ROWS]))
    run(stock, *CASES[case](), epochs=3, jit_compile=False)
    return stock.layers[0].embeddings.numpy(), stock.layers[-1].kernel.numpy()


@pytest.mark.parametrize(
    ("case", "options"),
    [(case, {}) for case in CASES]
    + [("all", {"run_eagerly": True}), ("all", {"steps_per_execution": 2})],
    ids=str,
)
def test_rows_and_weights_equal_those_of_a_stock_embedding(case, options):
    (model, table), (rows, kernel) = ours(), stock_weights(case)
    with warns_of():
        run(model, *CASES[case](), epochs=3, **options)
    assert_close(table.lookup([0, 1, 2]), rows, 1e-4)
    assert_close(model.layers[-1].kernel, kernel, 1e-4)
    assert table.step <= model.optimizer.iterations


@pytest.mark.one_store
def test_a_table_keeps_its_own_rate_and_falls_in_proportion():
    model, table = ours()
    run(model, keras.optimizers.Adam(0.001), [plateau()], epochs=3)
    assert float(table.learning_rate) == pytest.approx(RATE / 2)
    run(loaded := pickle.loads(pickle.dumps(model)), None, epochs=1)
    assert float(loaded.layers[0].table.learning_rate) == pytest.approx(RATE / 4)
    run(model, keras.optimizers.Adam(1e-6))
    assert table.learning_rate == RATE


@pytest.mark.one_store
def test_at_a_rate_of_zero_a_table_does_not_move():
    model, table = ours()
    run(model, SGD(0.0))
    assert np.array_equal(table.lookup([0, 1, 2]), ROWS)


@pytest.mark.one_store
def test_a_callback_that_sets_a_tables_rate_has_the_last_word():
    model, table = ours()
    run(model, SGD(schedules.ExponentialDecay(1.0, 1, 0.5)), epochs=1)
    assert table.learning_rate == RATE / 8
    run(model, None, [carls.callbacks.LearningRateSchedule(table, lambda _: 0.5)])
    assert table.learning_rate == 0.5


@pytest.mark.one_store
def test_a_reader_beside_fit_applies_no_half_of_a_step():
    (model, table), (alone, expected), done = ours(), ours(), threading.Event()

    def read():
        while not done.is_set():
            table.lookup([0])

    (reader := threading.Thread(target=read)).start()
    try:
        run(model, SGD(RATE, gradient_accumulation_steps=4, global_clipnorm=0.1), epochs=20)
    finally:
        done.set()
        reader.join()
    run(alone, SGD(RATE, gradient_accumulation_steps=4, global_clipnorm=0.1), epochs=20)
    assert (rows_of(table), table.step) == (rows_of(expected), 20)


@pytest.mark.one_store
@pytest.mark.parametrize("option", [{"use_ema": True}, {"clipvalue": 1.0}], ids=str)
@pytest.mark.parametrize("eagerly", [False, True])
def test_an_option_that_a_table_cannot_follow_is_refused(option, eagerly):
    (model := recommender()).compile(SGD(**option), run_eagerly=eagerly)
    with pytest.raises(ValueError, match=f"{next(iter(option))}="):
        fit(model)
    assert [len(table) for table in tables_of(model)] == [0, 0]
    for table in tables_of(model):
        table.trainable = False
    model.compile(SGD(**option), run_eagerly=eagerly)
    fit(model)


@pytest.mark.one_store
def test_a_table_that_does_not_apply_its_steps_is_left_to_its_user():
    model = recommender(table := carls.Table(2, auto_apply=False), table)
    fit(model, epochs=2)
    assert len(table) == 0
    table.apply_gradients()
    assert (len(table), table.step) == (6, 1)


@pytest.mark.one_store
def test_a_small_factor_on_a_models_losses_is_a_weight():
    layer = DynamicEmbedding(plain_table(1))
    with tf.GradientTape() as tape:
        loss = 3 * (layer(tf.constant("a"), training=True)[0] + sum(layer.losses))
    tape.gradient(loss, layer.trainable_variables)
    assert rows_of(layer.table) == {b"a": [-3]}


def gradients_of(layer, factor=1.0):
    with tf.GradientTape() as tape:
        loss = factor * layer(tf.constant("a"), training=True)
    return tape.gradient(loss, layer.trainable_weights)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "apart"])
def test_a_read_before_the_optimizer_does_not_take_its_step(wrap):
    layer, optimizer = DynamicEmbedding(plain_table(1)), SGD(clipnorm=1.0)
    optimizer.build(layer.trainable_weights)
    differentiate, apply = wrap(lambda: gradients_of(layer, 100.0)), wrap(optimizer.apply)
    for steps in range(3):
        gradients = differentiate()
        assert layer.table.step == steps
        apply(gradients)
    assert rows_of(layer.table) == {b"a": [-3]}


@pytest.mark.one_store
def test_a_loop_that_stops_using_its_optimizer_still_trains():
    layer, optimizer = DynamicEmbedding(plain_table(1)), SGD()
    optimizer.apply(gradients_of(layer), layer.trainable_weights)
    for _ in range(3):
        gradients_of(layer)
    assert rows_of(layer.table) == {b"a": [-4]}


@pytest.mark.one_store
def test_a_step_that_a_function_skips_is_skipped_for_the_table():
    layer, optimizer = DynamicEmbedding(plain_table(1)), SGD()
    optimizer.build(layer.trainable_weights)

    @tf.function
    def step(factor):
        gradients = gradients_of(layer, factor)
        if factor < 100:
            optimizer.apply(gradients)

    for factor in (1000.0, 1.0, 1000.0):
        step(tf.constant(factor))
    assert rows_of(layer.table) == {b"a": [-1]}


@pytest.mark.one_store
def test_losses_that_are_added_to_each_example_are_no_loss_scale():
    layer = DynamicEmbedding(plain_table(1))
    with tf.GradientTape() as tape:
        losses = layer(tf.constant(["a"] * 64), training=True) / 64 + sum(layer.losses)
    tape.gradient(losses, layer.trainable_variables)
    assert rows_of(layer.table) == {b"a": [-1]}

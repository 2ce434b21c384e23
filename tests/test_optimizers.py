"""The optimizers, against Keras's own and against their formulas."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    SAMPLERS,
    assert_close,
    both_modes,
    gaussian,
    names,
    saved_bytes,
    state_of,
    table_of,
    train,
    unsharded,
)

import carls_ops as carls

ours, theirs = carls.optimizers, keras.optimizers
RULES = [ours.sgd, ours.adagrad, ours.rowwise_adagrad, ours.adam]


def push(table, keys, gradients):
    train(table, lambda: table.lookup(keys) * np.float32(gradients))
    table.flush()


@pytest.mark.parametrize(
    "extras", [{}, {"weight_decay": 0.3}, {"clip_norm": 4.0, "weight_decay": 0.1}]
)
@pytest.mark.parametrize(
    ("make", "make_peer", "arguments", "slots"),
    [
        (ours.sgd, theirs.SGD, (0.1,), {}),
        (ours.adagrad, theirs.Adagrad, (0.1, 0.01, 0.0), {"accumulator": "_accumulators"}),
        (ours.adam, theirs.Adam, (0.05, 0.8, 0.95, 1e-3), {"m": "_momentums", "v": "_velocities"}),
    ],
    ids=["sgd", "adagrad", "adam"],
)
@pytest.mark.usefixtures("instruction_set")
def test_with_every_row_touched_it_equals_keras(make, make_peer, arguments, slots, extras, store):
    if store == "sharded" and "clip_norm" in extras:
        pytest.skip("each shard has its own clip_norm")
    values = gaussian(7, 83)
    table, dense = table_of(values, optimizer=make(*arguments, **extras)), keras.Variable(values)
    peer = make_peer(
        *arguments, weight_decay=extras.get("weight_decay"), clipnorm=extras.get("clip_norm")
    )
    for step in range(6):
        # Two halves, to be summed. Every other step is too small to be clipped.
        halves = gaussian(2, 7, 83, seed=step) * (0.01 if step % 2 else 1)
        push(table, [names(7)] * 2, halves)
        peer.apply([tf.constant(halves.sum(0))], [dense])
    assert_close(table.lookup(names(7)), dense.numpy())
    assert table.slot_names == list(slots)
    for name, attribute in slots.items():
        assert_close(table.slot(name, names(7)), getattr(peer, attribute)[0].numpy())


def test_rowwise_adagrad_keeps_the_mean_of_the_squares():
    dim = 5
    values, accumulators = gaussian(4, dim).astype(float), np.full((4, 1), 0.5)
    table = table_of(values, optimizer=ours.rowwise_adagrad(0.1, 0.5, 0.25, weight_decay=2))
    for step in range(3):
        gradients = gaussian(4, dim, seed=step + 1)
        push(table, names(4), gradients)
        accumulators += np.mean(gradients**2, 1, keepdims=True)
        values = 0.8 * values - 0.1 * gradients / (np.sqrt(accumulators) + 0.25)
    assert_close(table.lookup(names(4)), values)
    assert_close(table.slot("accumulator", names(4)), accumulators)


@both_modes
@unsharded("each shard has its own clip_norm")
def test_clip_norm_bounds_the_whole_step_of_a_tied_table(sampler):
    moves = []
    for clip_norm in (None, 0.01):
        table = table_of(gaussian(300, 6), optimizer=ours.sgd(1, clip_norm=clip_norm))
        train(
            table,
            lambda t=table: t.sampled_softmax_loss(
                names(99), t.lookup(names(99)[::-1]), 20, sampler=sampler
            ),
        )
        moves.append(table.to_tensors()[1] - gaussian(300, 6))
    assert_close(moves[1], moves[0] * 0.01 / np.linalg.norm(moves[0]), 1e-3)


def test_a_resumed_run_equals_an_unbroken_one():
    def run(table, steps):
        for step in steps:
            keys = tf.strings.as_string(np.random.default_rng(step).zipf(1.2, (2, 50)) % 300)
            sampler = list(SAMPLERS.values())[step]
            train(
                table,
                lambda k=keys, s=sampler: table.sampled_softmax_loss(
                    k[0], table.lookup(k[1]), 9, sampler=s
                ),
            )
            table.set_learning_rate(table.learning_rate * 0.9)
        return table

    options = {
        "optimizer": ours.adam(weight_decay=0.1, clip_norm=0.1),
        "min_count": 3,
        "max_size": 25,
    }
    table, resumed = (
        run(carls.Table(5, name="t", seed=1, **options), range(6)),
        carls.Table(5, name="t", seed=1, **options),
    )
    resumed.restore(table.snapshot())
    assert saved_bytes(run(resumed, range(6, 12))) == saved_bytes(run(table, range(6, 12)))
    assert table.stats()["evictions"] > 0


def test_other_slots_do_not_restore():
    saved = table_of([[1, 2]], optimizer=ours.rowwise_adagrad()).snapshot()
    table = carls.Table(2, optimizer=ours.adam())
    with pytest.raises(tf.errors.InvalidArgumentError, match=r'row-wise slot .* slots "m" and "v"'):
        table.restore(saved)
    table.restore(saved, optimizer_state=False)
    assert table.slot("v", names(1)).numpy().tolist() == [[0, 0]]


def test_slots_of_unknown_padding_and_ragged_keys():
    table = table_of([[1, 2]], optimizer=ours.adagrad(1, 5))
    push(table, ["k0"], [[1, 2]])
    found = table.slot("accumulator", [["k0", "new"], [""]])
    assert found.to_list() == [[[6, 9], [5, 5]], [[0, 0]]]
    traced = tf.function(lambda keys: table.slot("accumulator", keys))
    assert traced.get_concrete_function(tf.TensorSpec([None], tf.string)).output_shapes == [None, 2]


def test_a_hand_built_config_gets_the_defaults():
    config = carls.DynamicEmbeddingConfig(embedding_dimension=2)
    config.gradient_descent_config.learning_rate = 0.5
    config.gradient_descent_config.adam.beta_1 = 0
    assert carls.Table.from_proto(config).config.gradient_descent_config == ours.adam(0.5, 0)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        *((lambda make=make: make(-1), "learning_rate is -1") for make in RULES),
        *((lambda make=make: make(weight_decay=-1), "weight_decay is -1") for make in RULES),
        *((lambda make=make: make(clip_norm=0), "clip_norm is 0") for make in RULES),
        (lambda: ours.adam(beta_1=1), "beta_1 is 1"),
        (lambda: ours.adam(beta_2=-0.5), "beta_2 is -0.5"),
        (lambda: ours.adam(epsilon=np.nan), "epsilon is nan"),
        (lambda: ours.rowwise_adagrad(initial_accumulator=-1), "initial_accumulator is -1"),
        (lambda: carls.Table(1).slot("m", "a"), "name is 'm', but must be one of 'accumulator'"),
        (lambda: carls.Table(1, optimizer=ours.sgd()).slot("m", "a"), "has no slots"),
    ],
)
@pytest.mark.one_store
def test_a_bad_value_is_named(call, text):
    with pytest.raises(ValueError, match=text):
        call()


@pytest.mark.parametrize("make", [ours.sgd, ours.adam])
@unsharded("each shard clips its own part")
def test_clip_norm_holds_through_many_cosine_steps_and_a_resumed_run_is_equal(make):
    random = np.random.default_rng(0)
    options = {"similarity": "cosine", "temperature": 0.05, "sampler": SAMPLERS["uniform-own"]}
    table = table_of(gaussian(1000, 64) / 20, optimizer=make(clip_norm=1))
    tables = [table]
    for step in range(80):
        if step == 60:
            tables.append(carls.Table.from_proto(table.config))
            tables[1].restore(table.snapshot())
        before = table.to_tensors()[1]
        labels, inputs = random.choice(names(1000), 16), gaussian(16, 64, seed=step)
        for each in tables:
            train(each, functools.partial(each.sampled_softmax_loss, labels, inputs, 9, **options))
        if make is ours.sgd:
            assert np.linalg.norm(table.to_tensors()[1] - before) <= 1 + 1e-4
    assert state_of(tables[1]) == state_of(table)


@pytest.mark.parametrize("size", [1e-25, 1.0])
@unsharded("each shard clips its own part")
def test_a_small_gradient_is_measured_beside_large_terms_that_cancel(size):
    optimizer = ours.sgd(1.0, clip_norm=size)
    table = table_of([[0, 0]] * 2, optimizer=optimizer, auto_apply=False)
    push(table, ["k0", "k0", "k1"], [[1e30, 0], [-1e30, 0], [3 * size, 4 * size]])
    assert_close(table.gradient_norm(), 5 * size)
    table.apply_gradients()
    assert_close(table.lookup("k1"), [-0.6 * size, -0.8 * size])

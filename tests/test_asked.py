"""A gradient trains what it was asked for, and nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import eager_and_traced, gaussian, plain_table, rows_of, state_of, table_of, train

import carls_ops as carls
from carls_ops._training import steering

SGD = {"optimizer": carls.optimizers.sgd(1.0)}
REFUSED = pytest.raises(
    (ValueError, tf.errors.InvalidArgumentError), match=r"(?s)trainable_variables.*freeze"
)


def eagerly(forward, differentiate):
    with tf.GradientTape() as tape:
        loss = forward()
    return differentiate(tape, loss)


def traced(forward, differentiate):
    return tf.function(lambda: eagerly(forward, differentiate))()


def around_a_function(forward, differentiate):
    return eagerly(tf.function(forward), differentiate)


def around_a_loop(forward, differentiate):
    def looped():
        return tf.map_fn(lambda x: x * tf.reduce_sum(forward()), tf.ones([1]))[0]

    return traced(tf.function(looped), differentiate)


every_way = pytest.mark.parametrize("run", [eagerly, traced, around_a_function, around_a_loop])


def asking(sources):
    return lambda tape, loss: tape.gradient(loss, sources)


FORWARD = {
    "lookup": lambda table, x: tf.reduce_sum(table.lookup(["k0", "new"]) * x),
    "pooled": lambda table, x: tf.reduce_sum(table.lookup([["k0", "new"]], combiner="sum") * x),
    "softmax": lambda table, x: table.sampled_softmax_loss(["new"], x, 3),
    "sigmoid": lambda table, x: table.sampled_sigmoid_loss(["new"], x, 3),
    "logits": lambda table, x: tf.reduce_sum(tf.tanh(table.sampled_logits(["new"], x, 3).logits)),
    "exact": lambda table, x: table.softmax_loss(["new"], x),
    "in_batch": lambda table, x: carls.in_batch_softmax_loss(table, ["new"], x, num_sampled=2),
}
every_call = pytest.mark.parametrize("call", FORWARD.values(), ids=FORWARD)


@every_call
@pytest.mark.parametrize("inner", [lambda f: f, tf.function], ids=["plain", "in_function"])
@eager_and_traced
def test_a_gradient_for_a_tensor_trains_nothing(wrap, inner, call):
    table = table_of(gaussian(4, 2), **SGD)
    before = state_of(table)

    def saliency(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = inner(lambda x: call(table, x))(x)
        return tape.gradient(loss, x)

    assert np.any(wrap(saliency)(tf.ones([1, 2])) != 0)
    assert state_of(table) == before
    train(table, lambda: call(table, tf.ones([1, 2])))
    assert (table.step, table.counts("new")) == (1, 1)


@every_way
@every_call
def test_a_gradient_for_other_variables_is_refused(run, call):
    table, x = table_of(gaussian(4, 2)), tf.Variable([[1.0, 2.0]])
    before = state_of(table)
    with REFUSED:
        run(lambda: call(table, x), asking([x]))
    assert state_of(table) == before


@every_way
def test_a_refused_gradient_trains_no_other_table(run):
    asked, other = plain_table(1), plain_table(1)
    with REFUSED:
        run(lambda: asked.lookup("a") + other.lookup("a"), asking(asked.trainable_variables))
    assert (len(asked), len(other)) == (0, 0)


def test_a_table_that_the_loss_does_not_depend_on_is_no_error():
    table, x = plain_table(1), tf.Variable(3.0)
    both = tf.function(lambda: (2 * x, table.lookup("a")))
    assert eagerly(lambda: both()[0], asking(x)) == 2
    assert eagerly(lambda: (table.lookup("a"), 2 * x)[1], asking(x)) == 2
    assert len(table) == 0


@every_way
def test_a_table_trains_with_the_table_whose_loss_it_feeds(run):
    users, items = plain_table(), table_of(gaussian(4, 2))
    loss = lambda: items.sampled_softmax_loss(["k0"], 2 * users.lookup(["ada"]), 3)  # noqa: E731
    run(loss, asking(items.trainable_variables))
    assert (users.step, items.step) == (1, 1)
    with REFUSED:
        run(loss, asking(users.trainable_variables))


@every_way
def test_a_frozen_tables_loss_still_trains_the_table_that_feeds_it(run):
    users, items = plain_table(), table_of(gaussian(4, 2))
    items.trainable = False
    loss = lambda: items.sampled_softmax_loss(["k0"], users.lookup(["ada"]), 3)  # noqa: E731
    run(loss, asking(items.trainable_variables))
    assert (users.step, items.step) == (1, 0)


@every_way
def test_an_item_towers_table_feeds_the_loss(run):
    brands, items = plain_table(), plain_table()
    tower = lambda keys, rows: rows + brands.lookup(keys)  # noqa: E731
    loss = lambda: carls.in_batch_softmax_loss(items, ["a", "b"], tf.eye(2), tower=tower)  # noqa: E731
    run(loss, asking(items.trainable_variables))
    assert rows_of(brands) == rows_of(items) != {}


@every_way
def test_a_table_beside_a_loss_does_not_feed_it(run):
    other, items = plain_table(1), table_of(gaussian(4, 2))
    with REFUSED:
        run(
            lambda: items.sampled_softmax_loss("k0", [1.0, 0], 3) + other.lookup("a"),
            asking(items.trainable_variables),
        )


@every_way
def test_a_table_that_does_not_apply_its_steps_collects(run):
    table, x = plain_table(1, auto_apply=False), tf.Variable(3.0)
    run(lambda: x * table.lookup("a"), asking(x))
    with tf.GradientTape() as tape:
        tape.watch(tensor := tf.constant(5.0))
        loss = tensor * table.lookup("a")
    tape.gradient(loss, tensor)
    table.apply_gradients()
    assert rows_of(table) == {b"a": [-3]}


@every_way
def test_a_layer_trains_if_its_weights_are_asked_for(run):
    table, head = plain_table(1), tf.Variable(3.0)
    layer = carls.layers.DynamicEmbedding(table)
    forward = lambda: head * layer(tf.constant(["a"]), training=True)  # noqa: E731
    run(forward, asking([head]))
    assert len(table) == 0
    run(forward, asking([head, *layer.trainable_weights]))
    assert rows_of(table) == {b"a": [-3]}
    run(forward, asking(table.trainable_variables))
    assert rows_of(table) == {b"a": [-6]}


@eager_and_traced
def test_two_optimizers_in_turn_each_train_their_own(wrap):
    table, critic = plain_table(1), keras.Variable(2.0)
    layer = carls.layers.DynamicEmbedding(table)
    first, second = keras.optimizers.SGD(), keras.optimizers.SGD()

    def step():
        with tf.GradientTape(persistent=True) as tape:
            gain = critic * layer(tf.constant(["a"]), training=True)
            loss = -gain
        first.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        second.apply(tape.gradient(gain, [critic]), [critic])

    wrap(step)()
    assert (rows_of(table), table.step) == ({b"a": [2]}, 1)


@eager_and_traced
def test_a_gradient_penalty_trains_once(wrap):
    table = table_of([[3.0]], **SGD)

    def step():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x := tf.constant([2.0]))
                score = x * table.lookup("k0")
            penalty = inner.gradient(score, x) ** 2
        outer.gradient(penalty, table.trainable_variables)

    wrap(step)()
    assert (rows_of(table), table.step) == ({b"k0": [-3]}, 1)


def test_tf_gradients_follows_the_same_rules():
    table = table_of(gaussian(4, 2))
    before = state_of(table)

    @tf.function
    def differentiate(x, trains):
        loss = table.sampled_softmax_loss(["k0"], x, 3)
        return tf.gradients(loss, table._anchor_value if trains else x)

    differentiate(tf.ones([1, 2]), False)
    assert state_of(table) == before
    differentiate(tf.ones([1, 2]), True)
    assert table.step == 1


def test_carls_functions_train_at_every_gradient():
    config = plain_table(1).config
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(2.0))
        loss = x * carls.dynamic_embedding_lookup(["a"], config, "words")
    tape.gradient(loss, x)
    assert rows_of(carls.get_table("words", config)) == {b"a": [-2]}


@pytest.mark.parametrize("first_frozen", [True, False])
@pytest.mark.parametrize("tape_inside", [True, False])
def test_freezing_is_read_at_each_call(first_frozen, tape_inside):
    table = plain_table(1)
    forward = tf.function(lambda: table.lookup("a"))
    step = lambda: train(table, forward)  # noqa: E731
    step = tf.function(step) if tape_inside else step
    for frozen in (first_frozen, not first_frozen) * 2:
        table.trainable = not frozen
        step()
    assert table.step == 2
    table.trainable = True
    with table.frozen():
        step()
    assert table.step == 2
    assert forward.experimental_get_tracing_count() == 1


@every_way
def test_freezing_holds_around_the_gradient_alone(run):
    table, x = table_of([[4.0]]), tf.Variable(3.0)

    def differentiate(tape, loss):
        with table.frozen():
            return tape.gradient(loss, [x, *table.trainable_variables])[0]

    assert run(lambda: x * table.lookup("k0"), differentiate) == 4
    assert table.step == 0


def test_a_block_in_a_function_binds_no_other_call_of_an_inner_one():
    table = plain_table(1)
    inner = tf.function(lambda: table.lookup("a"))

    @tf.function
    def step():
        with table.frozen():
            train(table, inner)
        train(table, inner)

    step()
    assert rows_of(table) == {b"a": [-1]}


def test_a_function_that_was_traced_frozen_is_refused_once_the_table_thaws():
    table, x = table_of([[4.0]]), tf.Variable(3.0)
    step = tf.function(lambda: eagerly(lambda: x * table.lookup("k0"), asking(x)))
    with table.frozen():
        assert step() == 4
    with REFUSED:
        step()


def test_a_frozen_table_gets_no_row_from_a_traced_lookup_by_name():
    config = plain_table(1).config
    look_up = tf.function(lambda keys: carls.dynamic_embedding_lookup(keys, config, "words"))
    look_up(tf.constant(["a"]))
    with (table := carls.get_table("words", config)).frozen():
        look_up(tf.constant(["b"]))
    assert list(rows_of(table)) == [b"a"]


@pytest.mark.parametrize("tape_inside", [True, False])
def test_threads_that_explain_leave_a_trainers_steps_alone(tape_inside):
    table = plain_table(1)
    forward = tf.function(lambda x: x * table.lookup("a") + x * table.lookup("b"))
    together = threading.Barrier(4)

    def differentiate(trains):
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(1.0))
            loss = forward(x)
        tape.gradient(loss, table.trainable_variables if trains else x)

    once = tf.function(differentiate) if tape_inside else differentiate
    once(True), once(False)

    def work(trains):
        together.wait()
        for _ in range(25):
            once(trains)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [True, False, True, False]))
    assert (rows_of(table), table.step) == ({b"a": [-51], b"b": [-51]}, 51)


def test_another_thread_may_take_the_gradient():
    table = plain_table(1)
    with tf.GradientTape() as tape:
        loss = tf.function(lambda: table.lookup("a"))()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tape.gradient, loss, table.trainable_variables).result()
    assert rows_of(table) == {b"a": [-1]}


@pytest.mark.one_store
@every_way
@pytest.mark.parametrize("through_layer", [False, True])
def test_other_clients_see_a_step_when_the_gradient_returns(run, through_layer, monkeypatch):
    monkeypatch.setattr(steering, "_known", {})  # Another test's optimizer might want the step.
    with carls.Server() as server:
        trainer = plain_table(1, name="rows", service_address=server.address)
        owner = carls.layers.DynamicEmbedding(trainer) if through_layer else trainer
        read = owner if through_layer else trainer.lookup
        run(lambda: read(tf.constant("a")), asking(owner.trainable_variables))
        assert rows_of(carls.Table.connect(server.address, "rows")) == {b"a": [-1]}


@pytest.mark.parametrize("combiner", [None, "sum"])
def test_a_stranger_reads_as_the_mean_unless_a_tape_records(combiner):
    table = carls.Table(2, initializer=carls.initializers.uniform(4, 6))
    read = lambda **mode: table.lookup([["stranger"]], combiner=combiner, **mode)  # noqa: E731
    function, initial = tf.function(read), read(training=True)
    assert np.all(initial != 5)
    for reader in (read, function, tf.function(lambda: function())):
        assert np.all(reader() == 5)
        with tf.GradientTape() as tape:
            assert np.all(reader() == initial)
            with tape.stop_recording():
                assert np.all(reader() == 5)
        assert np.all(traced(reader, lambda _, rows: rows) == initial)


@pytest.mark.one_store
@pytest.mark.parametrize("save", [carls.export, tf.saved_model.save])
def test_a_stranger_reads_as_the_mean_in_a_saved_model(save, tmp_path):
    module = tf.Module()
    module.table = carls.Table(1, initializer=carls.initializers.uniform(4, 6))
    module.serve = tf.function(module.table.lookup, input_signature=[tf.TensorSpec([1], tf.string)])
    save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert loaded.serve(["stranger"]) == 5


@pytest.mark.one_store
@eager_and_traced
@pytest.mark.parametrize("auto_apply", [True, False])
def test_a_loaded_model_trains_only_if_its_variables_are_asked_for(wrap, auto_apply, tmp_path):
    module, scalar = tf.Module(), [tf.TensorSpec([], tf.float32)]
    table = module.table = table_of([[4.0]], auto_apply=auto_apply, **SGD)
    module.score = tf.function(lambda x: x * table.lookup("k0")[0], input_signature=scalar)
    module.step = tf.function(
        lambda x: train(table, lambda: module.score(x)), input_signature=scalar
    )
    module.apply = tf.function(table.flush if auto_apply else table.apply_gradients, [])
    module.weights = list(module.trainable_variables)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))

    def differentiate(trains):
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(1.0))
            loss = loaded.score(x)
        tape.gradient(loss, loaded.weights if trains else x)

    for act, row in [
        (lambda: wrap(differentiate)(False), 4),
        (lambda: wrap(differentiate)(True), 3),
        (lambda: loaded.step(2.0), 1),
    ]:
        act()
        loaded.apply()
        assert loaded.score(1.0) == row
    assert rows_of(table) == {b"k0": [4]}


@every_way
def test_the_exact_loss_trains_while_a_tape_records(run):
    table, twin = (table_of(gaussian(4, 2), **SGD) for _ in range(2))
    run(lambda: table.softmax_loss(["k0"], [[1.0, 2]]), asking(table.trainable_variables))
    train(twin, lambda: twin.softmax_loss(["k0"], [[1.0, 2]], training=True))
    assert state_of(table) == state_of(twin)
    assert table.step == 1


@eager_and_traced
def test_the_exact_loss_only_evaluates_without_a_tape(wrap):
    table = table_of(gaussian(4, 2))
    loss = lambda **mode: table.softmax_loss(["new"], [[1.0, 2]], **mode)  # noqa: E731
    assert wrap(loss)() == loss(training=False) != loss(training=True)


@every_way
def test_a_score_has_no_gradient_and_says_so(run):
    table, x = table_of(gaussian(4, 2)), tf.Variable([[1.0, 2.0]])
    for sources in (x, table.trainable_variables):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="no gradient"):
            run(lambda: table.score(x, ["k0"]), asking(sources))
    both = tf.function(lambda: (2 * x, table.score(x, ["k0"])))
    assert np.all(eagerly(lambda: both()[0], asking(x)) == 2)


def test_a_row_by_its_key_has_no_gradient_and_says_so():
    table = table_of(gaussian(4, 2))
    with pytest.raises(ValueError, match=r"no gradient.*lookup"):
        train(table, lambda: table["k0"])


@eager_and_traced
@pytest.mark.parametrize("through_layer", [True, False])
@pytest.mark.parametrize("dynamic", [True, False])
def test_a_loss_scale_is_undone(wrap, through_layer, dynamic):
    table, weight = table_of([[1.0]], optimizer=carls.optimizers.sgd(0.125)), keras.Variable(1.0)
    layer = carls.layers.DynamicEmbedding(table)
    optimizer = keras.optimizers.SGD(loss_scale_factor=None if dynamic else 1024.0)
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if dynamic else optimizer
    read = layer if through_layer else table.lookup
    weights = [weight, *(layer.trainable_weights if through_layer else table.trainable_variables)]

    def step():
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(weight * read(tf.constant(["k0"])))
        optimizer.apply(tape.gradient(loss, weights), weights)

    wrap(step)()
    assert rows_of(table) == {b"k0": [0.875]}
    assert float(weight) == pytest.approx(0.99)


def test_a_scale_that_is_multiplied_in_by_hand_is_undone_by_the_optimizer():
    table = table_of([[1.0]], optimizer=carls.optimizers.sgd(0.125))
    layer = carls.layers.DynamicEmbedding(table)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 1024.0)
    with tf.GradientTape() as tape:
        loss = 1024 * layer(tf.constant(["k0"]))
    optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
    assert rows_of(table) == {b"k0": [0.875]}


@pytest.mark.parametrize("way", ["in a function", "as the upstream gradient"])
def test_a_loss_scale_is_undone_wherever_it_is_put_on(way):
    table = table_of([[1.0]], optimizer=carls.optimizers.sgd(0.125))
    scale_loss = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()).scale_loss
    if way == "in a function":
        train(table, tf.function(lambda: scale_loss(table.lookup("k0"))))
    else:
        with tf.GradientTape() as tape:
            loss = table.lookup("k0")[0]
        tape.gradient(loss, table.trainable_variables, scale_loss(tf.constant(1.0)))
    assert rows_of(table) == {b"k0": [0.875]}


@pytest.mark.parametrize("first_frozen", [True, False])
def test_a_layers_trainable_is_read_at_each_call(first_frozen):
    layer = carls.layers.DynamicEmbedding(plain_table(1))
    forward = tf.function(lambda: layer(tf.constant("a"), training=True))
    for frozen in (first_frozen, not first_frozen) * 2:
        layer.trainable = not frozen
        train(layer.table, forward)
    assert layer.table.step == 2


def test_a_row_by_its_key_is_a_constant_if_nobody_could_train_it():
    table, x = table_of([[4.0]]), tf.Variable(3.0)
    with tf.GradientTape() as tape:
        tape.watch(tensor := tf.constant(3.0))
        loss = tensor * table["k0"]
    assert tape.gradient(loss, tensor) == 4
    table.trainable = False
    assert eagerly(lambda: x * table["k0"], asking(x)) == 4

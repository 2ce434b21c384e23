"""Freezing, stepping by hand, the learning rate, and the callbacks that watch and steer."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_close,
    both_modes,
    eager_and_traced,
    gaussian,
    names,
    plain_table,
    rows_of,
    state_of,
    table_of,
    train,
    trained_gradient,
    unsharded,
)

import carls_ops as carls


@eager_and_traced
def test_a_frozen_table_still_gives_its_inputs_their_gradient(wrap):
    gradients = []
    for trainable in (True, False):
        table, inputs = table_of(gaussian(9, 3)), tf.constant(gaussian(2, 3, seed=1))
        table.trainable = trainable
        before = state_of(table)

        def step(table=table, inputs=inputs):
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                query = inputs * table.lookup(["k1", "new"])
                loss = table.sampled_softmax_loss(["k0", "other"], query, 4)
                loss += table.sampled_sigmoid_loss(["k0", "other"], query, 4)
                loss += table.sampled_logits(["k0", "other"], query, 4).logits[0, 0]
            return trained_gradient(table, tape, loss, inputs)

        gradients.append(wrap(step)())
        assert (state_of(table) == before) != trainable
    np.testing.assert_array_equal(*gradients)


@both_modes
@eager_and_traced
def test_accumulated_gradients_make_one_scaled_step(wrap, sampler):
    def loss_of(table, part):
        keys = names(50)[part::2]
        return table.sampled_softmax_loss(keys, table.lookup(keys[::-1]), 9, sampler=sampler)

    manual, whole = (
        table_of(gaussian(40, 5), optimizer=carls.optimizers.sgd(1), auto_apply=auto)
        for auto in (False, True)
    )
    before = np.concatenate([gaussian(40, 5), manual.lookup(names(50)[40:], True)])

    @wrap
    def step():
        for part in range(2):
            train(manual, lambda part=part: loss_of(manual, part))
            manual.flush()
        figures = manual.gradient_norm(), manual.size()
        manual.apply_gradients(0.25)
        return figures

    norm, size = step()
    train(whole, lambda: 0.25 * (loss_of(whole, 0) + loss_of(whole, 1)))
    assert_close(manual.lookup(names(50)), whole.lookup(names(50)))
    assert_close(norm, np.linalg.norm(whole.lookup(names(50)) - before) / 0.25)
    manual.apply_gradients()  # Nothing waits, so this is no step.
    assert (int(size), int(manual.step), float(manual.gradient_norm())) == (40, 1, 0)


def test_scale_comes_before_clip_norm():
    table = plain_table(1, optimizer=carls.optimizers.sgd(1, clip_norm=2), auto_apply=False)
    for scale in (0.125, -1):
        train(table, lambda: 8 * table.lookup("a"))
        table.apply_gradients(scale)
    assert rows_of(table) == {b"a": [-1 + 2]}


def test_a_gradient_that_is_not_finite_discards_all_that_has_added_up():
    table = plain_table(1, auto_apply=False)
    train(table, lambda: table.lookup("a"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        train(table, lambda: np.inf * table.lookup("b"))
    assert float(table.gradient_norm()) == 0


def through_keras(table, path):
    model = keras.Sequential(
        [keras.Input([], dtype="string"), carls.layers.DynamicEmbedding(table)]
    )
    model.save(path / "m.keras")
    return keras.models.load_model(path / "m.keras").layers[0].table


def through_checkpoint(table, path):
    other = carls.Table.from_proto(table.config, auto_apply=False)
    train(other, lambda: other.lookup("replaced"))
    saved = tf.train.Checkpoint(table=table).save(path / "c")
    tf.train.Checkpoint(table=other).restore(saved).assert_consumed()
    return other


@pytest.mark.parametrize(
    "door",
    [
        lambda table, path: table.save(path / "t") or carls.Table.load(path / "t"),
        lambda table, path: pickle.loads(pickle.dumps(table)),
        through_keras,
        through_checkpoint,
    ],
    ids=["file", "pickle", "keras", "checkpoint"],
)
@unsharded("each shard has a share of max_size")
def test_waiting_gradients_and_the_bounds_survive_saving(tmp_path, door):
    options = {"optimizer": carls.optimizers.adam(), "min_count": 2, "max_size": 21}
    table = table_of(gaussian(20, 3), auto_apply=False, **options)
    train(table, lambda: table.lookup(["k0", "seen once"]))
    table.apply_gradients()
    table.set_learning_rate(0.5)
    train(table, lambda: table.sampled_softmax_loss(["k1", "seen once"], gaussian(2, 3), 9))
    train(table, lambda: table.lookup(["new"] * 2) + table.lookup("k5", count=False))
    table.remove(["k2"])  # Renumbers a row.
    loaded = door(table, tmp_path)
    assert not loaded.auto_apply
    assert loaded.gradient_norm() == table.gradient_norm() > 0
    for own in (table, loaded):
        own.apply_gradients()
        own.add(["one too many"])
    assert state_of(loaded) == state_of(table)
    assert table.contains(["seen once", "k0", "k3"]).numpy().tolist() == [True, True, False]


def test_a_table_that_applies_its_own_steps_applies_the_saved_gradients():
    manual, table = plain_table(1, auto_apply=False), plain_table(1)
    train(manual, lambda: manual.lookup("a"))
    table.restore(manual.snapshot(), optimizer_state=False)
    assert rows_of(table) == {}
    table.restore(manual.snapshot())
    assert rows_of(table) == {b"a": [-1]}


@eager_and_traced
def test_a_frozen_block_gives_an_attribution_and_trains_nothing(wrap):
    table, inputs = table_of(gaussian(9, 3)), tf.constant(gaussian(2, 3, seed=1))
    before = state_of(table)

    @wrap
    def attribute():
        with table.frozen(), tf.GradientTape() as tape:
            tape.watch(inputs)
            score = inputs * table.lookup(["k1", "k2"])
        return tape.gradient(score, inputs)

    assert_close(attribute(), gaussian(9, 3)[1:3])
    assert table.trainable
    assert state_of(table) == before


def test_frozen_blocks_nest_and_end_with_an_error_too():
    table = carls.Table(1)
    with table.frozen():
        with pytest.raises(KeyError), table.frozen():
            raise KeyError
        assert not table.trainable
        assert copy.deepcopy(table).trainable
    assert table.trainable
    table.trainable = False
    with table.frozen():
        pass
    assert not table.trainable


def test_a_frozen_block_costs_another_thread_no_step():
    table = plain_table(1)
    with table.frozen(), ThreadPoolExecutor(1) as pool:
        pool.submit(train, table, lambda: table.lookup("a")).result()
    assert rows_of(table) == {b"a": [-1]}


@pytest.mark.one_store
def test_a_frozen_block_binds_the_replicas_that_it_starts():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    table = plain_table(1)
    with table.frozen():
        strategy.run(lambda: train(table, lambda: table.lookup("a")))
    assert len(table) == 0


def test_copies_stay_frozen(tmp_path):
    table = carls.Table(1)
    table.trainable = False
    assert not copy.deepcopy(table).trainable
    assert not through_keras(table, tmp_path).trainable


@eager_and_traced
def test_a_new_rate_holds_from_the_next_step(wrap):
    table = plain_table(1)

    @wrap
    def two_steps(rate):
        train(table, lambda: table.lookup("a"))
        table.set_learning_rate(rate)
        train(table, lambda: table.lookup("a"))
        return table.learning_rate

    assert two_steps(tf.constant(0.25)) == 0.25
    assert rows_of(table) == {b"a": [-1.25]}
    assert table.config.gradient_descent_config.learning_rate == 1


@pytest.mark.one_store
def test_the_rate_is_the_servers_and_the_rest_is_the_clients():
    with carls.Server() as server:
        first, second = (
            plain_table(1, name="t", service_address=server.address, auto_apply=auto)
            for auto in (False, True)
        )
        first.set_learning_rate(3)
        train(first, lambda: first.lookup("a"))
        first.trainable = False
        train(second, lambda: second.lookup("b"))
        assert rows_of(second) == {b"b": [-3]}
        with pytest.raises(ValueError, match="max_size is 5, not None"):
            plain_table(1, name="t", service_address=server.address, max_size=5)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda table: table.set_learning_rate(0), "learning_rate is 0"),
        (lambda table: table.set_learning_rate(tf.constant(-1.0)), "learning_rate is -1"),
        (lambda table: table.set_learning_rate([1, 2]), "learning_rate has shape"),
        (lambda table: table.apply_gradients(np.inf), "scale is inf"),
        (lambda table: carls.Table(1).apply_gradients(), "needs auto_apply=False"),
        (lambda table: carls.Table(1).gradient_norm(), "needs auto_apply=False"),
        (lambda table: carls.callbacks.TableSummary("logs", every=0), "every is 0"),
    ],
)
def test_a_bad_value_is_named(call, text):
    with pytest.raises(ValueError, match=text):
        call(plain_table(auto_apply=False))


def test_a_bad_value_that_only_a_graph_knows_loses_nothing():
    table = plain_table(1, auto_apply=False)
    train(table, lambda: table.lookup("a"))
    for method in (table.set_learning_rate, table.apply_gradients):
        with pytest.raises(tf.errors.InvalidArgumentError, match="is nan"):
            tf.function(method)(tf.constant(np.nan))
    table.apply_gradients()
    assert rows_of(table) == {b"a": [-1]}


@eager_and_traced
def test_a_dict_of_features_is_looked_up_and_trained_in_one_step(wrap):
    table = table_of([[1], [2]], optimizer=carls.optimizers.sgd(1))
    features = {
        "id": tf.constant(["k0"]),
        "more": {"tags": tf.ragged.constant([["k0", "k1"], []]), "word": "k1"},
    }

    @wrap
    def step(features):
        with tf.GradientTape() as tape:
            rows = table.lookup(features)
            loss = tf.add_n([tf.reduce_sum(part) for part in tf.nest.flatten(rows)])
        tape.gradient(loss, table.trainable_variables)
        return rows

    rows = step(features)
    assert (rows["id"], rows["more"]["word"]) == ([[1]], [2])
    assert rows["more"]["tags"].to_list() == [[[1], [2]], []]
    assert (rows_of(table), int(table.step)) == ({b"k0": [-1], b"k1": [0]}, 1)
    with pytest.raises(TypeError, match=r"keys\['a'\]\['b'\] has dtype int32"):
        table.lookup({"a": {"b": [1]}})


def fit(table, keys, callbacks, **options):
    """Gives each key's row the gradient 1, a key a batch."""
    model = keras.Sequential(
        [keras.Input([], dtype="string"), carls.layers.DynamicEmbedding(table)]
    )
    model.compile(loss=lambda _, rows: keras.ops.sum(rows), **options)
    data = tf.data.Dataset.from_tensor_slices((keys, np.zeros(len(keys)))).batch(1)
    model.fit(data, verbose=0, shuffle=False, callbacks=callbacks)


@pytest.mark.filterwarnings("error:Gradients do not exist")
def test_fit_leaves_a_frozen_table_alone():
    table = plain_table(1)
    table.trainable = False
    fit(table, names(2), [])
    assert (len(table), int(table.step)) == (0, 0)


@pytest.mark.parametrize(
    "schedule",
    [keras.optimizers.schedules.PolynomialDecay(3.0, 3, 0.0), lambda step: max(3 - int(step), 0)],
)
def test_a_schedule_sets_the_rate_of_each_step_and_may_reach_zero(schedule):
    table = plain_table(1)
    for keys in (names(2), names(5)[2:]):
        fit(table, keys, [carls.callbacks.LearningRateSchedule(table, schedule)])
    assert_close(table.lookup(names(5))[:, 0], [-3, -2, -1, 0, 0])


def read_events(directory):
    (file,) = directory.iterdir()
    events = [
        tf.compat.v1.Event.FromString(record.numpy())
        for record in tf.data.TFRecordDataset(str(file))
    ]
    return {(value.tag, event.step): value for event in events for value in event.summary.value}


def test_the_summary_is_of_the_steps_that_it_names(tmp_path):
    table = plain_table(2, name="t", max_size=3, initializer=carls.initializers.constant([9, 9]))
    schedule = carls.callbacks.LearningRateSchedule(table, lambda step: step + 1)
    fit(table, names(6), [schedule, carls.callbacks.TableSummary(tmp_path, every=3)])
    events = read_events(tmp_path)
    assert sorted({step for _, step in events}) == [3, 6]
    scalars = {
        name: events[f"t/{name}", 6].simple_value
        for name in ("rows", "bytes", "admissions", "evictions")
    }
    assert scalars == {"rows": 3, "bytes": table.stats()["bytes"], "admissions": 6, "evictions": 3}
    found = {name: events[f"t/{name}", 6].histo for name in ("values", "gradients", "updates")}
    assert {name: (part.num, part.min, part.max) for name, part in found.items()} == {
        "values": (8, 4, 9),
        "gradients": (2, 1, 1),
        "updates": (2, -6, -6),
    }


def test_the_summary_calls_no_table_on_the_steps_that_it_skips(tmp_path):
    table = plain_table(1, name="t")
    summary = carls.callbacks.TableSummary(tmp_path, every=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(carls.callbacks, "tf", Mock(wraps=tf, raw_ops=None))
        patch.setattr(carls.callbacks, "tables_in", None)
        fit(table, names(3), [summary])
    fit(
        table,
        names(8),
        [carls.callbacks.TableSummary(tmp_path / "more", every=4)],
        steps_per_execution=2,
    )
    assert {step for _, step in read_events(tmp_path / "more")} == {7, 11}

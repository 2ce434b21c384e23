"""Copies of a model, and weights that are loaded into one."""

import copy
import io
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_models import DATA, fit, recommender, tables_of, warns_of
from support import plain_table, rows_of, state_of, table_of

import carls_ops as carls
from carls_ops._keras import row_weights
from carls_ops.layers import DynamicEmbedding, FeatureEmbedding, TopK

pytestmark = pytest.mark.one_store


def states_of(model):
    return [state_of(table) for table in tables_of(model)]


def assign_each(model, clone):
    for own, other in zip(clone.weights, model.weights, strict=True):
        own.assign(other)


def through_numpys_file(model, clone):
    np.savez(file := io.BytesIO(), *model.get_weights())
    file.seek(0)
    clone.set_weights(list(np.load(file).values()))


@pytest.mark.parametrize(
    "copy_weights",
    [
        lambda model, clone: clone.set_weights(model.get_weights()),
        lambda model, clone: clone.set_weights(model.weights),
        assign_each,
        through_numpys_file,
    ],
)
def test_a_clone_with_copied_weights_has_the_rows(copy_weights):
    fit(model := recommender())
    with warns_of():
        copy_weights(model, clone := keras.models.clone_model(model))
    assert states_of(clone) == states_of(model)
    assert len(tables_of(clone)[0]) == 3


def test_weights_too_large_for_one_numpy_element_are_copied(monkeypatch):
    monkeypatch.setattr(row_weights, "_MOST_VOID_BYTES", 10)
    monkeypatch.setattr(row_weights, "PART_BYTES", 100)
    fit(model := recommender())
    (clone := recommender()).set_weights(pickle.loads(pickle.dumps(model.get_weights())))
    assert states_of(clone) == states_of(model)


def test_set_weights_keeps_a_tables_kind_of_optimizer_and_its_rate():
    fit(model := recommender())
    optimizers = carls.optimizers.adagrad(0.5), carls.optimizers.adam(0.25)
    other = recommender(*(carls.Table(2, optimizer=own) for own in optimizers))
    other.set_weights(model.get_weights())
    assert list(map(rows_of, tables_of(other))) == list(map(rows_of, tables_of(model)))
    assert [table.learning_rate for table in tables_of(other)] == [0.5, 0.25]


def test_numbers_cannot_take_the_place_of_a_tables_weight():
    with pytest.raises(TypeError, match=r"table\.assign"):
        (model := recommender()).set_weights([np.zeros(own.shape) for own in model.weights])


class Holder(keras.Layer):
    def __init__(self):
        super().__init__()
        self.parts = {"table": [carls.Table(2)], "counter": carls.Counter()}
        self.module = tf.Module()
        self.module.table = carls.Table(2)
        self.search = TopK(carls.Table(2), 1)


@pytest.mark.parametrize("door", ["get_weights", "checkpoint"])
def test_tables_that_are_bare_or_only_searched_or_count_are_copied(door, tmp_path):
    first, second = keras.Layer(), keras.Layer()
    first.towers, second.towers = [Holder()], [Holder()]
    for number, table in enumerate(carls.tables(first).values(), 1):
        table.add(list("abcd"[:number]))
    if door == "checkpoint":
        path = tf.train.Checkpoint(model=first).write(str(tmp_path / "checkpoint"))
        tf.train.Checkpoint(model=second).read(path).assert_consumed()
    else:
        second.set_weights(first.get_weights())
    assert [len(table) for table in carls.tables(second).values()] == [1, 2, 3, 4]


def test_a_layer_may_hold_a_list_that_holds_itself():
    layer, loop = keras.Layer(), []
    loop.append(loop)
    object.__setattr__(layer, "loop", loop)
    assert layer.weights == []


def test_a_clone_keeps_its_ties_and_takes_the_rows_from_a_file(tmp_path):
    table = carls.Table(2)
    model = recommender(table, table)
    fit(model)
    model.save_weights(tmp_path / "m.weights.h5")
    clone, other = (keras.models.clone_model(model) for _ in range(2))
    clone.load_weights(tmp_path / "m.weights.h5")
    first, second = tables_of(clone)
    assert first is second is not table
    assert state_of(first) == state_of(table)
    assert len(tables_of(other)[0]) == 0


def test_the_early_stopping_of_keras_restores_the_rows():
    model, held_out = recommender(), {"user": DATA["user"], "item": DATA["item"][::-1]}
    stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    with warns_of():
        losses = fit(model, epochs=30, validation_data=(held_out,), callbacks=[stop])["val_loss"]
    assert losses[-1] > min(losses)
    assert model.evaluate(held_out, verbose=0) == pytest.approx(min(losses))


@pytest.mark.parametrize("value_format", ["backend_tensor", "numpy_array"])
def test_a_state_tree_holds_the_rows(value_format):
    fit(model := recommender())
    state, before = model.get_state_tree(value_format), states_of(model)
    fit(model)
    model.set_state_tree(state)
    assert states_of(model) == before
    with pytest.raises(ValueError, match="rows of 0"):
        model.set_state_tree({"trainable_variables": state["trainable_variables"]})


class Towers(keras.Model):
    def __init__(self, hold):
        super().__init__()
        self.held = hold(DynamicEmbedding(carls.Table(2, name="users")))

    def call(self, keys):
        return keras.tree.flatten(self.held)[0](keys)


@pytest.mark.parametrize(
    "hold",
    [
        lambda layer: [layer],
        lambda layer: {"tower": layer},
        lambda layer: {"towers": [(keras.Sequential([layer]),)]},
    ],
    ids=["list", "dict", "nested"],
)
def test_a_checkpoint_brings_back_the_rows_of_a_layer_in_a_container(hold, tmp_path):
    first, second = Towers(hold), Towers(hold)
    for model in (first, second):
        model.compile("adam", "mae")
    fit(first, DATA["user"], y=np.ones([4, 2]))
    path = tf.train.Checkpoint(model=first).write(str(tmp_path / "checkpoint"))
    fit(second, DATA["item"], y=np.ones([4, 2]))
    tf.train.Checkpoint(model=second).read(path).assert_consumed()
    assert state_of(carls.tables(second)["users"]) == state_of(carls.tables(first)["users"])


def test_a_checkpoint_of_the_trainable_weights_holds_the_rows(tmp_path):
    fit(first := recommender())
    path = tf.train.Checkpoint(weights=first.trainable_weights).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(weights=(second := recommender()).trainable_weights).read(path)
    assert states_of(second) == states_of(first)


def feature_model(names):
    tables = {name: carls.Table(2, seed=0) for name in names}
    layer = FeatureEmbedding({name: carls.Feature(table) for name, table in tables.items()})
    inputs = {name: keras.Input([], dtype="string", name=name) for name in tables}
    return keras.Model(inputs, layer(inputs)), tables


@pytest.mark.parametrize("door", ["weights", "checkpoint", "get_weights"])
def test_the_tables_of_features_are_matched_by_name(door, tmp_path):
    (first, saved), (second, loaded) = map(
        feature_model, (["user", "an.item"], ["an.item", "user"])
    )
    for name, table in saved.items():
        table.add([name])
    if door == "weights":
        first.save_weights(tmp_path / "m.weights.h5")
        second.load_weights(tmp_path / "m.weights.h5")
    elif door == "checkpoint":
        path = tf.train.Checkpoint(model=first).write(str(tmp_path / "checkpoint"))
        tf.train.Checkpoint(model=second).read(path).assert_consumed()
    else:
        second.set_weights(first.get_weights())
    assert {name: list(rows_of(table)) for name, table in loaded.items()} == {
        name: [name.encode()] for name in saved
    }


def test_a_vocabulary_in_a_dict_is_exported(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.numbers = {"user": keras.layers.StringLookup(vocabulary=["a", "b"])}
            self.embed = DynamicEmbedding(table_of([[3], [4]], [1, 2], key_dtype="int64"))

        def call(self, keys):
            return self.embed(self.numbers["user"](keys))

    (model := Model())(tf.constant(["a"]))
    carls.export(model, tmp_path, input_signature=[tf.TensorSpec([None], tf.string)])
    served = tf.saved_model.load(str(tmp_path))
    assert served.serve(["b", "a"]).numpy().tolist() == [[4], [3]]


def tied_model(optimizer):
    table = carls.Table(2, optimizer=optimizer)
    return recommender(table, table), table


@pytest.fixture
def old_run(tmp_path):
    model, table = tied_model(carls.optimizers.adagrad(0.5))
    fit(model)
    model.save_weights(tmp_path / "old.weights.h5")
    return tmp_path / "old.weights.h5", table


@pytest.mark.parametrize("configured", [0.125, 0.5])
def test_an_old_learning_rate_does_not_come_back_unannounced(old_run, configured):
    model, table = tied_model(carls.optimizers.adagrad(configured))
    table.set_learning_rate(0.125)
    with warns_of("from 0.125 to the saved 0.5"):
        model.load_weights(old_run[0])
    assert table.learning_rate == 0.5


def test_a_new_learning_rate_can_be_kept(old_run):
    path, old = old_run
    model, table = tied_model(carls.optimizers.adagrad(0.125))
    with warns_of(), table.keep_learning_rate():
        model.load_weights(path)
    assert (table.learning_rate, state_of(table)) == (0.125, state_of(old))
    assert tf.reduce_all(table.slot("accumulator", "x") == old.slot("accumulator", "x"))


def test_the_argument_that_the_error_names_loads_the_rows_under_another_optimizer(old_run):
    path, old = old_run
    model, table = tied_model(carls.optimizers.adam(0.125))
    with pytest.raises(ValueError, match="skip_mismatch=True") as caught:
        model.load_weights(path)
    assert "optimizer_state" not in str(caught.value)
    with warns_of("Its rows were loaded"):
        model.load_weights(path, skip_mismatch=True)
    assert (rows_of(table), table.step, table.learning_rate) == (rows_of(old), 0, 0.125)


@pytest.fixture
def server():
    with carls.Server() as server:
        yield server


def reloaded(model, folder):
    model.save(folder / "m.keras")
    return keras.models.load_model(folder / "m.keras")


@pytest.mark.parametrize(
    "duplicate",
    [
        reloaded,
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: copy.deepcopy(model),
        lambda model, _: keras.models.clone_model(model),
    ],
)
def test_a_copy_of_remote_tables_warns_once_unless_they_are_given(server, tmp_path, duplicate):
    tables = {name: carls.Table(2, name=name, service_address=server.address) for name in "ui"}
    model = recommender(*tables.values())
    with warns_of("custom_objects"):
        assert not set(tables_of(duplicate(model, tmp_path))) & set(tables.values())
    with warns_of(), keras.saving.custom_object_scope(tables):
        assert tables_of(duplicate(model, tmp_path)) == list(tables.values())


def test_an_attached_table_keeps_the_rows_of_its_server_and_trains_there(server, tmp_path):
    first, second = (carls.Table(2, name="t", service_address=server.address) for _ in range(2))
    recommender(first, first).save(path := tmp_path / "m.keras")
    first.add(["later"])
    with warns_of():
        model = keras.models.load_model(path, custom_objects={"t": second})
    fit(model)
    assert (len(first), first.step) == (7, 1)
    model.load_weights(path)
    assert len(first) == 0
    with pytest.raises((ValueError, TypeError), match=r"has dim 3, .* needs dim 2"):
        keras.models.load_model(path, custom_objects={"t": carls.Table(3)})


def test_the_layer_of_carls_is_attached_in_the_same_way(server, tmp_path):
    config = plain_table().config
    layer = carls.DynamicEmbeddingLookup(config, "words", server.address)
    keras.Sequential([keras.Input([], dtype="string"), layer]).save(path := tmp_path / "m.keras")
    layer.table.add(["later"])
    with warns_of("custom_objects"):
        assert len(keras.models.load_model(path).layers[0].table) == 0
    with warns_of():
        model = keras.models.load_model(path, custom_objects={"words": layer.table})
    assert rows_of(model.layers[0].table) == {b"later": [0, 0]}
    carls.clear_all_collection()

"""Copies of a model, and weights that are loaded into one."""

import copy
import pickle

import keras
import pytest
import tensorflow as tf
from keras_models import fit, recommender, tables_of, warns_of
from support import plain_table, rows_of, state_of

import carls_ops as carls
from carls_ops.layers import TopK

pytestmark = pytest.mark.one_store


def test_set_weights_warns_once_that_it_sets_no_rows():
    model = recommender()
    clone = keras.models.clone_model(model)
    with warns_of("save_weights and load_weights"):
        for _ in range(2):
            clone.set_weights(model.get_weights())


def test_set_weights_warns_of_a_table_that_is_only_searched():
    query = keras.Input([2])
    with warns_of("save_weights and load_weights"):
        keras.Model(query, TopK(carls.Table(2), 1)(query)).set_weights([])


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


def test_the_early_stopping_of_keras_warns_once_and_before_the_end():
    stop = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    with warns_of("carls.callbacks.EarlyStopping"):
        fit(recommender(), epochs=3, callbacks=[stop])
    stop = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    stop.set_model(recommender())
    with warns_of("carls.callbacks.EarlyStopping"):
        stop.on_epoch_end(0, {"loss": 1.0})


def test_the_state_tree_that_orbax_saves_warns_once():
    model = recommender()
    with warns_of("OrbaxCheckpoint"):
        state = model.get_state_tree()
        model.get_state_tree()
    with warns_of("OrbaxCheckpoint"):
        recommender().set_state_tree(state)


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

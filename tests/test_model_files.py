"""carls.save_model never destroys an earlier file."""

import tempfile
import uuid

import doors
import keras
import numpy as np
import pytest
import tensorflow as tf
from support import rows_of, train

import carls_ops as carls
from carls_ops._table import saved_parts

pytestmark = pytest.mark.one_store

both_kinds = pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])


def new_model():
    keys = keras.Input((), dtype="int64")
    table = carls.Table(4, name="items", key_dtype="int64")
    model = keras.Model(keys, keras.layers.Dense(1)(carls.layers.DynamicEmbedding(table)(keys)))
    model.compile("sgd", "mse")
    return model, table


def loaded_rows(path):
    model, table = new_model()
    model.load_weights(path)
    return rows_of(table)


@both_kinds
def test_an_interrupted_save_leaves_the_earlier_file_and_no_other(tmp_path, name, monkeypatch):
    model, table = new_model()
    table.add([1])
    (link := tmp_path / name).symlink_to(target := tmp_path / "new folder" / name)
    carls.save_model(model, link)
    target.chmod(0o600)
    before = rows_of(table)
    train(table, lambda: table.lookup([1, 2]))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(carls.Table, "save_own_variables", interrupt)
        with pytest.raises(KeyboardInterrupt):
            carls.save_model(model, link)
    assert list(target.parent.iterdir()) == [target]
    assert loaded_rows(link) == before
    carls.save_model(model, link)
    assert loaded_rows(link) == rows_of(table)
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)


@both_kinds
def test_the_checkpoint_callback_replaces_its_file_and_does_not_write_into_it(tmp_path, name):
    (model, table), path = new_model(), tmp_path / name
    path.write_text("earlier")
    (tmp_path / "second name").hardlink_to(path)
    callback = carls.callbacks.ModelCheckpoint(path, save_weights_only=name.endswith(".h5"))
    model.fit(np.arange(8), np.ones(8), epochs=2, callbacks=[callback], verbose=0)
    assert loaded_rows(path) == rows_of(table)
    assert (tmp_path / "second name").read_text() == "earlier"


def test_a_model_may_be_saved_to_another_file_system(tmp_path):
    (model, table), path = new_model(), f"ram://{uuid.uuid4().hex}/model.keras"
    table.add([1])
    carls.save_model(model, path)
    tf.io.gfile.copy(path, tmp_path / "model.keras")
    assert loaded_rows(tmp_path / "model.keras") == rows_of(table)
    with pytest.raises(ValueError, match=r"must end in \.keras or \.weights\.h5"):
        carls.save_model(model, tmp_path / "model.h5")


def test_a_models_tables_are_found_by_name():
    model, table = new_model()
    assert carls.tables(model) == {"items": table}
    model.other = carls.Table(2, name="items")
    with pytest.raises(ValueError, match='two tables named "items"'):
        carls.tables(model)


def test_tables_are_found_in_the_lists_and_dicts_of_layers():
    first, second = carls.Table(2, name="first"), carls.Table(2, name="second")
    outer, inner = keras.Layer(), keras.Layer()
    inner.listed = [first, second]
    outer.nested = {"key": (inner, first)}
    assert carls.tables(outer) == {"first": first, "second": second}


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_a_large_table_passes_through_a_file_that_then_goes(tmp_path, monkeypatch, name):
    monkeypatch.setattr(saved_parts, "_LARGE_BYTES", 0)
    monkeypatch.setattr(saved_parts, "PART_BYTES", 300)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    model = doors.fit(doors.make_model(0), range(2))
    carls.save_model(model, tmp_path / name)
    assert doors.state(doors.DOORS[name][1](tmp_path / name)) == doors.state(model)
    assert not list(scratch.rglob("*.carls"))

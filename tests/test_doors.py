"""Every way of saving holds the rows."""

import copy
import json
import pickle
import re
from pathlib import Path

import doors
import keras
import numpy as np
import pytest
import tensorflow as tf
from servers import tables_on
from support import (
    ROOT,
    eager_and_traced,
    gaussian,
    plain_table,
    rows_of,
    run_python,
    state_of,
    table_of,
    train,
    unsharded,
)

import carls_ops as carls


@pytest.fixture(scope="module", params=["local", "remote"])
def resumed(request, tmp_path_factory):
    """The state after ten unbroken steps, and after five, a door, a new process and five more."""
    root = tmp_path_factory.mktemp("doors")
    with tables_on(request.param):
        model = doors.fit(doors.make_model(0), range(5))
        for name, (save, _) in doors.DOORS.items():
            save(model, root / name)
        unbroken = doors.state(doors.fit(model, range(5, 10)))
    run_python(doors.__file__, root)
    return unbroken, json.loads((root / "states.json").read_text())


@pytest.mark.parametrize("door", doors.DOORS)
@pytest.mark.one_store
def test_a_resumed_run_equals_an_unbroken_one(resumed, door):
    unbroken, states = resumed
    assert states[door] == unbroken


@pytest.mark.one_store
def test_backup_and_restore_resumes_a_killed_fit(tmp_path):
    code = """
        import os, sys
        import doors, keras, tensorflow as tf
        def die(epoch, _):
            if epoch == 2:
                os._exit(0)
        backup = keras.callbacks.BackupAndRestore(sys.argv[1])
        callbacks = [backup, keras.callbacks.LambdaCallback(on_epoch_begin=die)]
        doors.fit(doors.make_model(0), [0], epochs=4, callbacks=callbacks)
    """
    run_python(tmp_path / "backup", code=code)
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    model = doors.fit(doors.make_model(1), [0], epochs=4, callbacks=[backup])
    assert doors.state(model) == doors.state(doors.fit(doors.make_model(0), [0], epochs=4))


class Trainer(tf.Module):
    def __init__(self):
        self.table = table_of(gaussian(20, 3))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def loss(self, keys):
        return self.table.sampled_softmax_loss(keys, self.table.lookup(keys[::-1]), 5)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def step(self, keys):
        train(self.table, lambda: self.loss(keys))
        return self.rows(keys)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def rows(self, keys):
        return self.table.lookup(keys, training=False)


@pytest.mark.one_store
def test_saved_models_serve_and_train_in_a_new_process(tmp_path):
    trainer = Trainer()
    trainer.step(["k1", "new"])
    tf.saved_model.save(trainer, tmp_path / "module", signatures=trainer.rows)
    model = keras.Sequential(
        [keras.Input([], dtype="string"), carls.layers.DynamicEmbedding(trainer.table)]
    )
    model.export(tmp_path / "exported", verbose=False)
    tf.saved_model.save(model, tmp_path / "keras")
    code = """
        import sys, carls_ops, tensorflow as tf
        root, keys = sys.argv[1], ["k1", "new"]
        paths = [f"{root}/{name}" for name in ("exported", "keras", "module")]
        exported, served, module = map(tf.saved_model.load, paths)
        results = [exported.serve(keys)]
        results += served.signatures["serving_default"](tf.constant(keys)).values()
        with tf.compat.v1.Session(graph=tf.Graph()) as session:
            graph = tf.compat.v1.saved_model.load(session, ["serve"], paths[2])
            signature = graph.signature_def["serving_default"]
            feeds = {signature.inputs["keys"].name: keys}
            results.append(session.run(signature.outputs["output_0"].name, feeds))
        results.append(module.step(["k2", "newer"]))
        print([tf.constant(result).numpy().tolist() for result in results])
    """
    expected = [trainer.rows(["k1", "new"]).numpy().tolist()] * 3 + [
        trainer.step(["k2", "newer"]).numpy().tolist()
    ]
    assert json.loads(run_python(tmp_path, code=code).stdout) == expected


@eager_and_traced
@pytest.mark.one_store
def test_a_loaded_saved_model_has_rows_of_its_own(tmp_path, wrap):
    trainer = Trainer()
    tf.saved_model.save(trainer, tmp_path)
    before = state_of(trainer.table)
    first, second = tf.saved_model.load(tmp_path), tf.saved_model.load(tmp_path)

    def step():
        with tf.GradientTape() as tape:
            loss = first.loss(["k1", "k2"])
        tape.gradient(loss, tape.watched_variables())

    wrap(step)()
    assert state_of(trainer.table) == before
    np.testing.assert_array_equal(second.rows(["k1"]), trainer.rows(["k1"]))
    np.testing.assert_array_equal(first.rows(["k1", "k2"]), trainer.step(["k1", "k2"]))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_copies_of_a_table_are_tied_to_each_other_and_not_to_it(duplicate):
    table = table_of(gaussian(3, 2), name="original")
    first, second = duplicate([table, table])
    assert first is second
    assert (first.name, first.config, state_of(first)) == (
        table.name,
        table.config,
        state_of(table),
    )
    train(first, lambda: first.lookup("new"))
    assert (len(table), len(first)) == (3, 4)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_checkpoint_restores_a_table_that_is_attached_later(tmp_path, asynchronous):
    table, checkpoint = table_of(gaussian(3, 2)), tf.train.Checkpoint()
    expected = state_of(table)
    writer = tf.train.Checkpoint(table=table)
    path = writer.write(tmp_path / "c", tf.train.CheckpointOptions(enable_async=asynchronous))
    table.add(["later"])
    writer.sync()
    checkpoint.read(path)
    checkpoint.table = carls.Table(2)
    assert state_of(checkpoint.table) == expected


class Holder(keras.Model):
    def __init__(self, attribute, held):
        super().__init__()
        setattr(self, attribute, held)
        self.built = True


@pytest.mark.parametrize(
    "hold", [lambda table: table, lambda table: {"in": table}, carls.layers.DynamicEmbedding]
)
def test_a_subclassed_model_saves_its_tables_and_misses_none_in_silence(tmp_path, hold):
    path, table, loaded = tmp_path / "m.weights.h5", table_of(gaussian(3, 2)), carls.Table(2)
    Holder("items", hold(table)).save_weights(path)
    Holder("items", hold(loaded)).load_weights(path)
    assert state_of(loaded) == state_of(table)
    with pytest.raises(ValueError, match=r"has no rows for table|expected 1 variables"):
        Holder("renamed", hold(carls.Table(2))).load_weights(path)
    with pytest.raises(ValueError, match="has dim 2, but"):
        Holder("items", hold(carls.Table(3))).load_weights(path)


def test_a_renamed_layer_loads_its_rows(tmp_path):
    def model(name):
        return keras.Sequential(
            [
                keras.Input([], dtype="string"),
                carls.layers.DynamicEmbedding(carls.Table(2), name=name),
            ]
        )

    saved, loaded = model("before"), model("after")
    saved.layers[0].table.add(["a"])
    saved.save_weights(tmp_path / "m.weights.h5")
    loaded.load_weights(tmp_path / "m.weights.h5")
    assert state_of(loaded.layers[0].table) == state_of(saved.layers[0].table)


def test_the_legacy_h5_format_is_refused(tmp_path):
    model = keras.Sequential(
        [keras.Input([], dtype="string"), carls.layers.DynamicEmbedding(carls.Table(2))]
    )
    with pytest.raises(ValueError, match=r"\.keras"):
        model.save(tmp_path / "legacy.h5")


def test_carls_layer_brings_its_named_table_back(tmp_path):
    config = plain_table().config
    model = keras.Sequential(
        [keras.Input([], dtype="string"), carls.DynamicEmbeddingLookup(config, "words")]
    )
    carls.dynamic_embedding_update(["a"], [[1, 2]], config, "words")
    model.save(tmp_path / "m.keras")
    carls.clear_all_collection()
    keras.models.load_model(tmp_path / "m.keras")
    assert rows_of(carls.get_table("words", config)) == {b"a": [1, 2]}


def test_the_keras_fixture_of_format_1_opens():
    model = keras.models.load_model(ROOT / "tests/fixtures/format1.keras")
    embed, softmax, sigmoid, search = (
        model.get_layer(name) for name in ("embed", "softmax", "sigmoid", "search")
    )
    assert embed.table is softmax.table is sigmoid.table is search.table
    assert state_of(embed.table) == state_of(
        carls.Table.load(ROOT / "tests/fixtures/format1.carls")
    )
    assert (embed.combiner, softmax.recall_at, sigmoid.offset, search.similarity) == (
        "sum",
        (2,),
        -1,
        "cosine",
    )
    assert model([tf.constant([["tea"]]), tf.constant(["tea"])], training=False)[
        2
    ].numpy().tolist() == [[b"tea"]]


@eager_and_traced
def test_knowledge_banks_get_new_paths_and_restore(tmp_path, wrap):
    config = plain_table().config
    for name in ("second", "first"):
        carls.dynamic_embedding_update([name], [[1, 2]], config, name)
    save = wrap(lambda: carls.io_ops.save_knowledge_bank(str(tmp_path)))
    paths, again = save(), save()
    assert [path.shape for path in paths] == [(1,), (1,)]
    assert paths[0] != again[0]
    pattern = rf"{tmp_path}/knowledge_bank_data_\d+_\d+_\d+/second/embedding_store_meta_data.pbtxt"
    assert re.fullmatch(pattern, paths[0].numpy()[0].decode())
    assert Path(paths[0].numpy()[0].decode()).is_file()
    for path in (paths[0].numpy()[0], paths[0].numpy()[0].decode(), paths[0]):
        carls.dynamic_embedding_update(["later"], [[3, 4]], config, "first")
        carls.io_ops.restore_knowledge_bank(config, "first", path)
        assert rows_of(carls.get_table("first", config)) == {b"second": [1, 2]}


@unsharded("a save has a file for each shard")
def test_a_name_never_escapes_the_directory(tmp_path):
    names = ["..", ".", "../out", "/root", "a/b", "a%2Fb", "a\0b", "né"]
    configs = {name: carls.Table(2).config for name in names}
    for name, config in configs.items():
        carls.dynamic_embedding_lookup([name], config, name)
    for _ in range(2):
        paths = carls.save_knowledge_bank(tmp_path / "bank", append_timestamp=False)
    assert (
        len(list(tmp_path.glob("bank/*/*")))
        == len(list(tmp_path.rglob("*.[cp][ab]*")))
        == 2 * len(names)
    )
    assert (tmp_path / "bank/né/table.carls").exists()
    for name, path in zip(names, paths, strict=True):
        carls.restore_knowledge_bank(configs[".."], "..", path)
        assert list(rows_of(carls.get_table("..", configs[".."]))) == [name.encode()]


def test_var_names_chooses_the_tables(tmp_path):
    for name in "abc":
        carls.add_to_collection(name, carls.Table(2).config)
    paths = carls.save_knowledge_bank(tmp_path, append_timestamp=False, var_names=["c", "a"])
    assert [path.numpy()[0].decode() for path in paths] == [
        f"{tmp_path}/{name}/embedding_store_meta_data.pbtxt" for name in "ac"
    ]
    with pytest.raises(ValueError, match=r"\['d'\]"):
        carls.save_knowledge_bank(tmp_path, var_names=["d"])

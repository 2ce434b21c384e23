"""For `released_files`: tables of every make, archives, a log, and other programs' formats."""

import pickle
import shutil
import tempfile

import numpy as np
import tensorflow as tf
from servers import tables_on
from support import train

import carls_ops as carls
from carls_lite import _cli

KEYS = [f"k{number}" for number in range(24)]
MAKES = {
    "dated": {"optimizer": carls.optimizers.adagrad(0.5), "max_size": 40},
    "float16": {"optimizer": carls.optimizers.rowwise_adagrad(0.5), "dtype": "float16"},
    "bfloat16": {"optimizer": carls.optimizers.sgd(0.5), "dtype": "bfloat16"},
    "ftrl": {"optimizer": carls.optimizers.ftrl(0.5, l1_regularization_strength=0.1)},
    "ids": {"optimizer": carls.optimizers.adam(0.5), "key_dtype": "int64", "padding_key": 0},
}
ARCHIVES = {
    "archive": ("local", ["dated", "float16", "ids"], {}),
    "light_archive": ("local", ["ftrl"], {"optimizer_state": False}),
    "sharded_archive": ("sharded", ["dated", "ids"], {}),
}
VECTOR_FILES = ["vectors.txt", "vectors.bin", "vectors.txt.gz"]


def new_table(make, **options):
    return carls.Table(2, name=make, seed=3, **MAKES[make], **options)


def keys_of(table):
    return KEYS if table.key_dtype == "string" else [2**60, *range(1, len(KEYS))]


def fill(table):
    keys = keys_of(table)
    values = np.random.default_rng(0).integers(-64, 64, (len(keys), 2)) / 16
    table.assign(keys, values, counts=range(len(keys)))
    table.set_clock(5)
    table.tag(keys[:3], "new")
    return table


def change(table):
    """Touches few rows, so that an archive stores the changes alone."""
    keys = keys_of(table)
    table.set_clock(6)
    train(table, lambda: table.lookup(keys[1:3], training=True) * [1, -2])
    table.remove(keys[5:6])
    table.tag(keys[2:4], "sale")
    table.untag(keys[:1])
    table.set_learning_rate(0.25)
    return table


def by_key(keys, *columns):
    """The order of a sharded table's rows is not that of the same table in one piece."""
    keys = [key.decode() if isinstance(key, bytes) else str(key) for key in keys.numpy().tolist()]
    rows = zip(*(column.numpy().tolist() for column in columns), strict=True)
    return dict(zip(keys, map(list, rows), strict=True))


def rows(table):
    keys, values = table.to_tensors()
    return by_key(keys, values, table.counts(keys))


def state(table, optimizer_state=True):
    keys, _ = table.to_tensors()
    found = {
        "rows": rows(table),
        "marks": by_key(keys, table.last_seen(keys), tf.strings.reduce_join(table.tags(keys), -1)),
        "clock": int(table.clock),
        "dtype": str(table.dtype),
    }
    for mark in found["marks"].values():
        mark[1] = mark[1].decode()
    if optimizer_state:
        found["slots"] = {name: by_key(keys, table.slot(name, keys)) for name in table.slot_names}
        found["step"] = [int(table.step), float(table.learning_rate)]
    return found


def new_manual_table():
    return carls.Table(2, seed=3, optimizer=carls.optimizers.sgd(0.5), auto_apply=False)


class Nearest(tf.Module):
    def __init__(self, table):
        self.table = table

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(self, keys):
        queries = self.table.lookup(keys, training=False)
        return self.table.top_k(queries, 2, similarity="dot", with_tags="new").scores


def write_archive(path, store, makes, options):
    archive, whole = carls.Archive(path, **options), not options
    with tables_on(store):
        tables = {make: fill(new_table(make)) for make in makes}
        versions = []
        for _ in range(2):
            archive.save(tables)
            versions.append({make: state(table, whole) for make, table in tables.items()})
            for table in tables.values():
                change(table)
    return versions


def write_killed_server(path):
    """One table has a save behind its log, and two are in the log alone. Two more were dropped."""
    with tempfile.TemporaryDirectory() as data:
        with carls.Server(data_dir=data) as server:
            for make in ("dated", "ftrl"):
                fill(new_table(make, service_address=server.address))
        with carls.Server(data_dir=data) as server:
            tables = {make: new_table(make, service_address=server.address) for make in MAKES}
            for table in tables.values():
                change(table if len(table) else fill(table))
                # The log holds this step as gradients, and the others as rows.
                own, keys = carls.samplers.uniform(shared=False), keys_of(table)[:2]
                with tf.GradientTape() as tape:
                    loss = table.sampled_softmax_loss(keys, tf.eye(2), 20, sampler=own)
                tape.gradient(loss, table.trainable_variables)
                table.flush()
            del tables["ftrl"], tables["bfloat16"]
            for make in ("ftrl", "bfloat16"):
                _cli.main(["drop", server.address, make])
            shutil.copytree(data, path)
            return {make: state(table) for make, table in tables.items()}


def write(folder):
    expected = {}
    for make in MAKES:
        table = change(fill(new_table(make)))
        table.save(folder / f"{make}.carls")
        table.save_parquet(folder / f"{make}.parquet")
        expected[make] = state(table)

    table = change(fill(new_table("dated")))
    for name in VECTOR_FILES:
        table.save_word2vec(folder / name, binary=name.endswith(".bin"))
    carls.export(nearest := Nearest(table), folder / "export")
    expected["export"] = nearest.serve(KEYS[:3]).numpy().tolist()

    manual = fill(new_manual_table())
    train(manual, lambda: manual.lookup(["k1", "stranger"], training=True) * [1, -2])
    train(manual, lambda: manual.sampled_softmax_loss(["k2"], [[1.0, 2.0]], 4))
    manual.save(folder / "waiting.carls")
    manual.apply_gradients()
    expected["waiting"] = rows(manual)

    counter = carls.Counter()
    counter.update(["tea", "jam", "tea"])
    tf.train.Checkpoint(counter=counter).write(str(folder / "counter/counter"))
    (folder / "counter.pickle").write_bytes(pickle.dumps(counter))

    for name, arguments in ARCHIVES.items():
        expected[name] = write_archive(folder / name, *arguments)
    expected["killed"] = write_killed_server(folder / "killed")
    return expected

"""A small file of every kind that a release writes, and what each must hold when it is opened.

Run as a program on a release, this fills a new folder of `tests/fixtures/releases/`. The kinds that
the first release lacked are in the three modules of `LATER`.
"""

import json
import pickle
import sys
from pathlib import Path

import doors
import numpy as np
import released_graphs
import released_models
import released_tables
import tensorflow as tf
from servers import tables_on
from support import train

import carls_ops as carls

KEYS = ["tea", "jam", "oil", "a key that is too long to lie inline"]
OPTIONS = {"optimizer": carls.optimizers.adam(0.5), "min_count": 2, "max_size": 30, "seed": 7}
KERAS_FILES = ["model.keras", "model.weights.h5", "sharded.weights.json", "checkpoints", "pickle"]
LATER = {"tables": released_tables, "models": released_models, "graphs": released_graphs}


def new_table(**options):
    return carls.Table(2, name="drinks", **{**OPTIONS, **options})


def trained_table(**options):
    table = new_table(**options)
    table.assign(KEYS, np.arange(8).reshape(4, 2), counts=[4, 3, 2, 1])
    train(table, lambda: table.lookup(["jam", "tea", "rare"]) * [1, -2])
    return table


def table_state(table):
    parts = [table.lookup([*KEYS, "unknown"], True), table.counts(KEYS), table.step, table.size()]
    return [part.numpy().tolist() for part in [*parts, *(table.slot(name, KEYS) for name in "mv")]]


class Trainer(tf.Module):
    """Its graphs hold the ops of training and of serving."""

    def __init__(self, table):
        self.table = table

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def step(self, keys):
        def loss():
            rows = self.table.lookup(keys)
            own = carls.samplers.uniform(shared=False)
            shared = self.table.sampled_softmax_loss(keys[::-1], rows, 3)
            return shared + self.table.sampled_sigmoid_loss(keys, rows, 3, sampler=own)

        return train(self.table, loss)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def read(self, keys):
        rows = self.table.lookup(keys, training=False)
        return rows, self.table.top_k(rows, 2, exclude=keys).scores, self.table.counts(keys)


def write(folder):
    table = trained_table()
    table.save(folder / "table.carls")
    (folder / "table.pickle").write_bytes(pickle.dumps(table))
    tf.train.Checkpoint(table=table).write(str(folder / "table_checkpoint/table"))
    tf.saved_model.save(trainer := Trainer(table), str(folder / "saved_model"))
    with tables_on("sharded"):
        trained_table().save(folder / "shards/table.carls")
        tf.saved_model.save(Trainer(trained_table()), str(folder / "sharded_saved_model"))
    with carls.Server(data_dir=folder / "data_directory") as server:
        trained_table(service_address=server.address).flush()
    carls.get_table("drinks", table.config).restore(table.snapshot())
    carls.save_knowledge_bank(folder / "knowledge_bank", append_timestamp=False)

    model = doors.fit(doors.make_model(0), range(3))
    (folder / "keras").mkdir()
    for name in KERAS_FILES:
        doors.DOORS[name][0](model, folder / "keras" / name)
    # TensorFlow lists a checkpoint by its whole path.
    (folder / "keras/checkpoints/checkpoint").write_text('model_checkpoint_path: "ckpt-1"\n')
    expected = {
        "table": table_state(table),
        "read": [part.numpy().tolist() for part in trainer.read(KEYS)],
        "keras": doors.state(model),
    }
    for name, module in LATER.items():
        (folder / name).mkdir()
        expected[name] = module.write(folder / name)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))

"""Each way of saving a model and of opening it again. Run as a script, it resumes from all."""

import copy
import json
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import carls_ops as carls


def make_model(seed):
    """One table is tied across a nested model's border, and another is not."""
    keras.utils.set_random_seed(seed)
    tied, other = carls.Table(4), carls.Table(4, key_dtype="int64")
    tower = keras.Sequential(
        [
            keras.Input([None], dtype="string"),
            carls.layers.DynamicEmbedding(tied, combiner="mean"),
            keras.layers.Dense(4),
        ],
        name="tower",
    )
    inputs = {
        "history": keras.Input([None], dtype="string", name="history"),
        "label": keras.Input([], dtype="string", name="label"),
        "group": keras.Input([], dtype="int64", name="group"),
    }
    query = tower(inputs["history"])
    first = carls.layers.SampledSoftmax(tied, 5, recall_at=[2], name="first")(
        query, inputs["label"]
    )
    sampler = carls.samplers.uniform(shared=False)
    second = carls.layers.SampledSigmoid(other, 3, sampler=sampler, offset=-1, name="second")(
        query, inputs["group"]
    )
    model = keras.Model(inputs, first + second)
    model.compile("adam")
    model.optimizer.build(model.trainable_variables)
    return model


def batch(step):
    ids = np.random.default_rng(step).integers(10 + 4 * step, size=(8, 5))
    keys = tf.strings.as_string(ids)
    return {"history": keys[:, :3], "label": keys[:, 3], "group": tf.constant(ids[:, 4])}


def fit(model, steps, **options):
    for step in steps:
        model.fit(tf.data.Dataset.from_tensors(batch(step)), verbose=0, shuffle=False, **options)
    return model


def state(model):
    tied = model.get_layer("first").table
    assert model.get_layer("tower").layers[0].table is tied
    tables = [
        part
        for table in (tied, model.get_layer("second").table)
        for part in (*table.to_tensors(), table.step)
    ]
    # The rest of the weights are the same tables as saves, which have their names too.
    numbers = [weight for weight in model.get_weights() if weight.dtype.kind == "f"]
    return repr([np.asarray(part).tolist() for part in [*tables, *numbers]])


def load_weights(path):
    model = make_model(1)
    model.load_weights(path)
    return model


def manager(model, directory):
    return tf.train.CheckpointManager(tf.train.Checkpoint(model=model), directory, 1)


def load_checkpoint(path):
    model = make_model(1)
    tf.train.Checkpoint(model=model).restore(tf.train.latest_checkpoint(path)).assert_consumed()
    return model


def through_callback(**options):
    def save(model, path):
        callback = keras.callbacks.ModelCheckpoint(path, **options)
        callback.set_model(model)
        callback.on_epoch_end(0, {})

    return save


DOORS = {
    "model.keras": (keras.Model.save, keras.models.load_model),
    "weights.keras": (keras.Model.save, load_weights),
    "unzipped": (lambda model, path: model.save(path, zipped=False), keras.models.load_model),
    "model.weights.h5": (keras.Model.save_weights, load_weights),
    "sharded.weights.json": (
        lambda model, path: model.save_weights(path, max_shard_size=3e-6),
        load_weights,
    ),
    "callback.keras": (through_callback(), keras.models.load_model),
    "callback.weights.h5": (through_callback(save_weights_only=True), load_weights),
    "checkpoints": (lambda model, path: manager(model, path).save(), load_checkpoint),
    "pickle": (
        lambda model, path: path.write_bytes(pickle.dumps(model)),
        lambda path: pickle.loads(path.read_bytes()),
    ),
    "deepcopy.keras": (
        lambda model, path: copy.deepcopy(model).save(path),
        keras.models.load_model,
    ),
}

if __name__ == "__main__":
    root = Path(sys.argv[1])
    states = {
        name: state(fit(load(root / name), range(5, 10))) for name, (_, load) in DOORS.items()
    }
    (root / "states.json").write_text(json.dumps(states))

"""For `released_files`: Keras models with many features, searches, metrics and lists of layers."""

import keras
import tensorflow as tf
from released_tables import rows

import carls_ops as carls

FILES = ["model.keras", "model.weights.h5", "checkpoint"]


def batch():
    return {
        "user": tf.constant([7, 8, 9], tf.int64),
        "item": tf.constant(["tea", "jam", "oil"]),
        "basket": tf.constant([["jam", "rye"], ["tea", ""], ["rye", "tea"]]),
        "label": tf.constant(["rye", "oil", "jam"]),
    }


def ranking_model(seed):
    """Its tables have one shape and no names, and its features are not in alphabetical order."""
    keras.utils.set_random_seed(seed)
    users, items, pairs, labels = (carls.Table(2) for _ in range(4))
    features = {
        "user": carls.Feature(users, prefix="user"),
        "item": carls.Feature(items),
        "pair": carls.Feature(pairs, cross=["user", "item"]),
        "basket": carls.Feature(items, combiner="mean"),
    }
    inputs = {
        name: keras.Input([None] * (value.ndim - 1), dtype=value.dtype.name, name=name)
        for name, value in batch().items()
    }
    joined = carls.layers.FeatureEmbedding(features, concatenate=True, name="features")(
        {name: inputs[name] for name in ("user", "item", "basket")}
    )
    query = keras.layers.Dense(2, name="dense")(joined)
    metrics = {"recall_at": [1], "ndcg_at": [2], "mrr_at": [2]}
    softmax = carls.layers.SampledSoftmax(labels, 4, hardest=1, name="softmax", **metrics)
    _, scores = carls.layers.TopK(labels, 2, similarity="cosine", name="best")(query)
    return compiled(keras.Model(inputs, {"loss": softmax(query, inputs["label"]), "best": scores}))


@keras.saving.register_keras_serializable("released")
class Listed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.parts = [
            carls.layers.DynamicEmbedding(carls.Table(2), name="rows"),
            keras.layers.Dense(2, name="dense"),
        ]

    def build(self, shapes):
        self.parts[1].build([None, 2])

    def call(self, inputs, training=None):
        outputs = self.parts[1](self.parts[0](inputs["item"], training=training))
        self.add_loss(tf.reduce_sum((outputs - 1) ** 2))
        return {"best": outputs}


def listed_model(seed):
    keras.utils.set_random_seed(seed)
    model = Listed()
    model(batch(), training=False)
    return compiled(model)


MODELS = {"ranking": ranking_model, "listed": listed_model}


def compiled(model):
    model.compile("adam", run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    return model


def tables_of(model):
    if isinstance(model, Listed):
        return {"item": model.parts[0].table}
    tables = {name: each.table for name, each in model.get_layer("features").features.items()}
    assert tables["item"] is tables["basket"]
    assert model.get_layer("best").table is model.get_layer("softmax").table
    return {**tables, "label": model.get_layer("best").table}


def dense_state(model):
    moments = [variable for variable in model.optimizer.variables if variable.shape]
    variables = [*model.get_layer("dense").weights, model.optimizer.iterations, *moments]
    return [variable.numpy().tolist() for variable in variables]


def table_state(model):
    return {name: [rows(table), int(table.step)] for name, table in tables_of(model).items()}


def answers(model):
    """Returns what the model says now, and after one more step."""
    found = {"metrics": model.test_on_batch(batch(), return_dict=True)}
    found["before"] = model(batch(), training=False)["best"].numpy().tolist()
    model.train_on_batch(batch())
    found["after"] = model(batch(), training=False)["best"].numpy().tolist()
    return found


def load(kind, path):
    if path.name == "model.keras":
        return keras.models.load_model(path)
    model = MODELS[kind](1)
    if path.name == "checkpoint":
        tf.train.Checkpoint(model=model).read(str(path)).assert_nontrivial_match()
    else:
        model.load_weights(path)
    return model


def write(folder):
    expected = {}
    for kind, make in MODELS.items():
        model, own = make(0), folder / kind
        own.mkdir()
        for _ in range(2):
            model.train_on_batch(batch())
        model.save(own / "model.keras")
        model.save_weights(own / "model.weights.h5")
        tf.train.Checkpoint(model=model).write(str(own / "checkpoint"))
        expected[kind] = {"dense": dense_state(model), "tables": table_state(model)}
        # A release's checkpoint may lack the rows of a layer in a list.
        expected[kind]["checkpoint"] = table_state(load(kind, own / "checkpoint"))
        model.reset_metrics()
        expected[kind]["answers"] = answers(model)
    return expected

"""A small model and its data, for the tests of what Keras passes to a table."""

import contextlib
import warnings

import keras
import tensorflow as tf

import carls_ops as carls
from carls_ops.layers import DynamicEmbedding, SampledSoftmax

DATA = {"user": tf.constant(["a", "b", "c", "a"]), "item": tf.constant(["x", "y", "z", "y"])}


def string_inputs():
    return {name: keras.Input([], dtype="string", name=name) for name in DATA}


def recommender(users=None, items=None, *, dense=True, optimizer="sgd", **loss_options):
    inputs = string_inputs()
    query = DynamicEmbedding(users or carls.Table(2, seed=1), name="users")(inputs["user"])
    if dense:
        query = keras.layers.Dense(2, kernel_initializer="identity")(query)
    loss = SampledSoftmax(items or carls.Table(2, seed=2), 4, name="items", **loss_options)
    model = keras.Model(inputs, loss(query, inputs["item"]))
    model.compile(optimizer)
    model.optimizer.build(model.trainable_variables)
    return model


def tables_of(model):
    return [model.get_layer(name).table for name in ("users", "items")]


def fit(model, data=DATA, **options):
    return model.fit(data, **{"verbose": 0, "shuffle": False, **options}).history


@contextlib.contextmanager
def warns_of(*texts):
    """Expects one warning with each text, and no other."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    found = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert len(found) == len(texts), found
    assert all(text in message for text, message in zip(texts, found, strict=True)), found

"""Keras's `fit` on a model with many small features, beside the same model with one."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness, remote

FEATURES = 40
ROWS = 100
DIM = 8
BATCH = 256
STEPS = 50


def fit(
    inputs: int, features: int, address: str = "", **compiling: Any
) -> Callable[[int], harness.Seconds]:
    """Returns an epoch, which gives its time for each step. Each feature has a table."""
    random = np.random.default_rng(0)
    columns = {f"f{n}": random.integers(ROWS, size=STEPS * BATCH) for n in range(inputs)}
    labels = columns["f0"] % 2
    data = tf.data.Dataset.from_tensor_slices((columns, labels)).batch(BATCH).cache()
    given = {name: keras.Input([], dtype="int64", name=name) for name in columns}
    run = keras.backend.get_uid("fit")
    tables = {
        name: carls.Table(DIM, key_dtype="int64", name=f"{name}_{run}", service_address=address)
        for name in list(columns)[:features]
    }
    embed = carls.layers.FeatureEmbedding(
        {name: carls.Feature(table) for name, table in tables.items()}, concatenate=True
    )
    hidden = keras.layers.Dense(32, "relu")(embed(given))
    model = keras.Model(given, keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile("adam", "binary_crossentropy", **compiling)

    def epoch() -> float:
        return model.fit(data, verbose=0, shuffle=False).history["loss"][0]

    first, second = epoch(), epoch()
    assert second < first, (first, second)
    return lambda _: harness.Seconds(harness.seconds_of(epoch) / STEPS)


def races(address: str) -> dict[str, Callable[[], harness.Race]]:
    def beside_one(inputs: int, **compiling: Any) -> harness.Race:
        many = fit(FEATURES, FEATURES, **compiling)
        return harness.Race(many, {"one feature": fit(inputs, 1, **compiling)})

    def on_a_server() -> harness.Race:
        return harness.Race(
            fit(FEATURES, FEATURES, address), {"in process": fit(FEATURES, FEATURES)}
        )

    return {
        "40 features, beside one input": lambda: beside_one(1),
        "40 features, beside one of the same 40 inputs": lambda: beside_one(FEATURES),
        "beside one input, steps_per_execution=10": lambda: beside_one(1, steps_per_execution=10),
        "40 features on a server": on_a_server,
    }


def run(only: str, seconds: float) -> dict[str, Any]:
    with remote.process("-m", "carls_ops", "serve", "--in-memory") as address:
        return harness.run_all(races(address), only, seconds)

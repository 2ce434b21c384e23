"""Keras's `fit` on the model of examples/next_movie_keras.py, and on stock layers.

The data is generated, in the sizes of MovieTweetings 100K.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness, training

MOVIES = 10_000
DIM = 64
BATCH = 256
NUM_SAMPLES = 256
STEPS = 100


class StockSampledSoftmax(keras.layers.Layer):
    def build(self, input_shape: Any) -> None:
        self.rows = self.add_weight((MOVIES + 1, DIM), "uniform")

    def call(self, inputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        losses = tf.nn.sampled_softmax_loss(
            self.rows.value, tf.zeros(MOVIES + 1), labels[:, None], inputs, NUM_SAMPLES, MOVIES + 1
        )
        self.add_loss(tf.reduce_mean(losses))
        return losses


class StockMean(keras.layers.Embedding):
    """The mean of the rows, which unlike GlobalAveragePooling1D takes an empty history."""

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        present = tf.cast(ids != 0, tf.float32)[..., None]
        return tf.reduce_sum(super().call(ids) * present, 1) / tf.maximum(
            tf.reduce_sum(present, 1), 1
        )

    def compute_output_spec(self, ids: Any) -> Any:
        return keras.KerasTensor((ids.shape[0], DIM))


def race() -> harness.Race:
    random = np.random.default_rng(0)
    ids = training.zipf_ids(random, MOVIES, STEPS * BATCH * 11).reshape(-1, 11) + 1
    ids[:, 1:] *= np.arange(10) < random.integers(15, size=(len(ids), 1))

    def contender(embed: Any, loss: Any, keys: tf.Tensor, optimizer: Any) -> Any:
        history, label = (keras.Input(shape, dtype=keys.dtype.name) for shape in ([None], []))
        model = keras.Model((history, label), loss(embed(history), label))
        model.compile(optimizer)
        data = tf.data.Dataset.from_tensor_slices(((keys[:, 1:], keys[:, 0]),)).batch(BATCH).cache()

        def one_epoch(_: int) -> float:
            return model.fit(data, verbose=0, shuffle=False).history["loss"][0]

        losses = [one_epoch(0) for _ in range(4)]
        assert losses[-1] < losses[1], losses
        return one_epoch

    ours = contender(
        carls.layers.DynamicEmbedding(carls.Table(DIM), combiner="mean"),
        carls.layers.SampledSoftmax(carls.Table(DIM), NUM_SAMPLES),
        tf.where(ids == 0, "", harness.keys_of(ids)),
        "sgd",
    )
    adagrad = keras.optimizers.Adagrad(0.1, 1e-12)
    stock = contender(StockMean(MOVIES + 1, DIM), StockSampledSoftmax(), tf.constant(ids), adagrad)
    return harness.Race(ours, {"Embedding, sampled_softmax_loss": stock})

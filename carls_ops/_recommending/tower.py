"""The model that turns a user's items into a query."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from carls_lite import _history
from carls_ops import initializers, optimizers, samplers
from carls_ops._keras.embedding import DynamicEmbedding
from carls_ops._keras.losses import SampledSoftmax
from carls_ops._table.table import Table

MOST_TARGETS = 512
_OLDEST, _HIDDEN = 50, 256


class Tower(keras.Model):
    """Sums a user's items with a learned weight for each age, and adds a hidden layer's result.

    It has no offsets, so a user of whom nothing is known gets a query of zeros.
    """

    def __init__(
        self, dim: int, has_integers: bool, rate: float, negatives: int, seed: int
    ) -> None:
        super().__init__(name="tower")
        # Rows start about as long, and turn about as fast, whatever their dim. Under a cosine they
        # only grow, and then turn ever more slowly. The decay keeps them short.
        scale = (64 / dim) ** 0.5
        self.items = Table(
            dim,
            name=_history.TABLE,
            key_dtype="int64" if has_integers else "string",
            padding_key=_history.NO_ITEM if has_integers else None,
            bias=True,
            initializer=initializers.normal(stddev=0.1 * scale),
            optimizer=optimizers.adagrad(rate * scale, weight_decay=0.1 / scale),
            seed=seed,
        )
        self.embed = DynamicEmbedding(self.items, combiner="sum")
        fading = keras.initializers.Constant(-0.7 * np.log(np.arange(_OLDEST + 1).clip(0.5)))
        self.log_weights = self.add_weight([_OLDEST + 1], fading, name="log_weights")
        self.expand = keras.layers.Dense(
            _HIDDEN,
            "relu",
            use_bias=False,
            kernel_initializer=keras.initializers.GlorotUniform(seed),
        )
        self.dropout = keras.layers.Dropout(0.5, seed=seed)
        self.project = keras.layers.Dense(dim, use_bias=False, kernel_initializer="zeros")
        self.softmax = SampledSoftmax(
            self.items,
            MOST_TARGETS + negatives,
            sampler=samplers.frequency(0.5),
            similarity="cosine",
            temperature=0.12,
        )
        self.expand.build([None, dim])
        self.project.build([None, _HIDDEN])
        self.built = True

    def call(self, inputs: dict[str, Any], training: bool = False) -> tf.Tensor:
        """The inputs are padded or ragged. A size is that of the item's visit."""
        weights = tf.gather(tf.exp(self.log_weights), tf.minimum(inputs["ages"], _OLDEST))
        weights *= tf.math.rsqrt(inputs["sizes"])
        summed = self.embed(inputs["items"], weights, training=training)
        summed = self.items.dim**0.5 * tf.math.l2_normalize(summed, 1)
        return summed + self.project(self.dropout(self.expand(summed), training=training))

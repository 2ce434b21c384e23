"""The features of ranking.py on Keras's own layers, which need each vocabulary in advance."""

import collections
from collections.abc import Mapping

import keras
import tensorflow as tf

import carls_ops as carls


class StockFeatures(keras.Layer):
    """Reads only the descriptions of the features. Like a table, it gives unknown keys zeros."""

    def __init__(
        self, features: Mapping[str, carls.Feature], columns: Mapping[str, tf.Tensor]
    ) -> None:
        super().__init__()
        keys = collections.defaultdict(list)
        for name, feature in features.items():
            keys[feature.table.name].append(tf.reshape(keys_of(name, feature, columns), [-1]))
        self.lookups, self.embeddings = {}, {}
        for table in (feature.table for feature in features.values()):
            if table.name not in self.lookups:
                words = tf.unique(tf.concat(keys[table.name], 0))[0]
                lookup = keras.layers.StringLookup(vocabulary=words[words != ""])
                self.lookups[table.name] = lookup
                self.embeddings[table.name] = keras.layers.Embedding(
                    lookup.vocabulary_size(), table.dim
                )
        self.features = lambda: features.items()  # Keras need not track their tables.

    def call(self, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
        pooled = []
        for name, feature in self.features():
            keys = keys_of(name, feature, inputs)
            ids = self.lookups[feature.table.name](keys)
            weights = tf.where(keys != "", inputs[feature.weights] if feature.weights else 1.0, 0.0)
            rows = (
                self.embeddings[feature.table.name](ids)
                * tf.where(ids > 0, weights, 0.0)[..., None]
            )
            total = (
                tf.norm(weights, axis=1)
                if feature.combiner == "sqrtn"
                else tf.reduce_sum(weights, 1)
            )
            pooled.append(tf.math.divide_no_nan(tf.reduce_sum(rows, 1), total[:, None]))
        return tf.concat(pooled, 1)

    def compute_output_spec(self, inputs: Mapping[str, keras.KerasTensor]) -> keras.KerasTensor:
        return keras.KerasTensor((None, sum(own.table.dim for _, own in self.features())))


def keys_of(name: str, feature: carls.Feature, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Returns a padded list for each example. Of crossed inputs, one at most has lists."""
    keys, present = tf.constant(feature.prefix or ""), tf.constant(True)
    for part in (inputs[own] for own in feature.cross or [name]):
        if part.dtype != tf.string:
            part = tf.where(part == -1, "", tf.strings.as_string(part))
        part = tf.reshape(part, [tf.shape(part)[0], -1])
        keys, present = keys + " " + part, present & (part != "")
    return tf.where(present, keys, "")

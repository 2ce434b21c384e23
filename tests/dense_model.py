"""The losses and optimizers on a dense float64 variable, written from their definitions."""

import numpy as np
import tensorflow as tf


def unit(rows):
    """A row of zeros counts as having norm 1."""
    squares = tf.reduce_sum(rows**2, -1, keepdims=True)
    return rows / tf.sqrt(tf.where(squares > 0, squares, tf.ones_like(squares)))


class DenseModel:
    """Starts with what `table` reads for `keys`. Padding is one more row, of zeros."""

    def __init__(self, table, keys, similarity="dot", temperature=1.0):
        self.cosine, self.temperature = similarity == "cosine", temperature
        self.keys = list(keys)
        self.padding = table.padding_key
        self.rows = tf.Variable(tf.cast(table.lookup(self.keys), tf.float64))
        self.optimizer = table.config.gradient_descent_config
        self.accumulators = np.full(self.rows.shape, self.optimizer.adagrad.init_accumulator_value)

    def lookup(self, keys):
        places = {key: place for place, key in enumerate([*self.keys, self.padding])}
        keys = tf.constant(keys).numpy()
        ids = np.reshape([places[key] for key in np.ravel(keys).tolist()], np.shape(keys))
        return tf.gather(tf.pad(self.rows, [[0, 1], [0, 0]]), ids)

    def scores(self, slots, inputs):
        rows, inputs = self.lookup(slots.keys), tf.cast(inputs, tf.float64)
        if self.cosine:
            rows, inputs = unit(rows), unit(inputs)
        scores = tf.linalg.matvec(rows, inputs) / tf.cast(self.temperature, tf.float64)
        return tf.where(slots.keys == self.padding, tf.constant(-1e30, tf.float64), scores)

    def softmax_losses(self, slots, inputs):
        scores = self.scores(slots, inputs)
        labels = slots.labels.numpy().astype(float)
        log_counts = slots.log_expected_counts.numpy().astype(float)
        total = tf.zeros(labels.shape[:-1], tf.float64)
        for slot in range(int(labels.sum(-1).max(initial=0))):
            corrected = (labels == 0) | (np.arange(labels.shape[-1]) == slot)
            logits = scores - log_counts * corrected
            total -= labels[..., slot] * tf.nn.log_softmax(logits)[..., slot]
        return total / np.maximum(labels.sum(-1), 1)

    def sigmoid_losses(self, slots, inputs, offset, correct=True, divide_labels=False):
        labels = slots.labels.numpy().astype(float)
        if divide_labels:
            labels /= np.maximum(labels.sum(-1, keepdims=True), 1)
        logits = self.scores(slots, inputs) + offset
        logits -= correct * slots.log_expected_counts.numpy().astype(float)
        entropies = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
        return tf.reduce_mean(entropies, -1) * slots.mask.numpy()

    def apply(self, gradient):
        gradient = tf.convert_to_tensor(gradient).numpy()
        if self.optimizer.HasField("adagrad"):
            self.accumulators += gradient**2
            gradient = gradient / (np.sqrt(self.accumulators) + self.optimizer.adagrad.epsilon)
        self.rows.assign_sub(self.optimizer.learning_rate * gradient)

"""The losses and optimizers on a dense float64 variable, written from their definitions."""

import numpy as np
import tensorflow as tf

from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import NegativeSamplerConfig


def unit(rows):
    """A row of zeros counts as having norm 1."""
    squares = tf.reduce_sum(rows**2, -1, keepdims=True)
    return rows / tf.sqrt(tf.where(squares > 0, squares, tf.ones_like(squares)))


class DenseModel:
    """Starts with what `table` reads for `keys`. Padding is one more row, of zeros."""

    def __init__(self, table, keys, similarity="dot", temperature=1.0):
        self.cosine, self.temperature = similarity == "cosine", temperature
        self.table, self.keys = table, list(keys)
        self.padding = table.padding_key
        self.rows = tf.Variable(tf.cast(table.lookup(self.keys, training=True), tf.float64))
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

    def softmax_losses(self, slots, inputs, sampler):
        """Without a sampler, it is the cross entropy of the logits as they are."""
        own_log_counts = _own_log_counts(slots, sampler, len(self.table), self.padding)
        scores = self.scores(slots, inputs)
        labels = slots.labels.numpy().astype(float)
        log_counts = slots.log_expected_counts.numpy().astype(float)
        variances = np.maximum(np.expm1(-log_counts), 1e-300)
        total = tf.zeros(labels.shape[:-1], tf.float64)
        for slot in range(int(labels.sum(-1).max(initial=0))):
            is_own = np.arange(labels.shape[-1]) == slot
            logits = scores - np.where(is_own, own_log_counts, log_counts)
            is_other = (labels == 1) & ~is_own
            log_sum = tf.reduce_logsumexp(logits - 1e30 * is_other, -1, keepdims=True)
            shares = tf.exp(tf.where(is_other, scores - log_sum, -1e3))
            excess = tf.maximum(variances * shares - 0.5, 0)
            damped = tf.where(excess > 0, (0.5 + tf.math.log1p(excess)) / variances, shares)
            term = log_sum[..., 0] + tf.math.log1p(tf.reduce_sum(damped, -1)) - logits[..., slot]
            total += labels[..., slot] * term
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


def _shared_draw(keys, labels, padding):
    """A slot is void for the examples whose positive it is, so the others show its key."""
    keys, labels = keys.reshape(-1, keys.shape[-1]), labels.reshape(-1, keys.shape[-1])
    of_all = set.intersection(*(set(row[own == 1]) for row, own in zip(keys, labels, strict=True)))
    columns = keys[:, int(labels.sum(1).max()) :].T
    found = [set(column) - {padding} or of_all or {padding} for column in columns]
    return np.array([key for (key,) in found], keys.dtype)


def _own_log_counts(slots, sampler, table_size, padding):
    """Returns each slot's correction in its own term, as a positive."""
    keys, labels = slots.keys.numpy(), slots.labels.numpy()
    log_counts = slots.log_expected_counts.numpy().astype(float)
    if sampler is None:
        return log_counts
    options = NegativeSamplerConfig()
    sampler.extension.Unpack(options)
    if options.unique:
        return log_counts
    if options.shared:
        hits = np.zeros(keys.shape)
        hits[labels == 1] = (keys[labels == 1, None] == _shared_draw(keys, labels, padding)).sum(-1)
        return log_counts - np.log1p(hits)
    others = table_size - labels.sum(-1, keepdims=True)
    slot = np.where(others > 3, 1, 1 - 1 / np.maximum(others, 1))
    drew = ((labels == 0) & (slots.logits.numpy() > -1e30)).any(-1, keepdims=True)
    return np.where(drew, -np.log1p(slot * np.exp(-log_counts)), 0)

"""Holds a table's training steps against a dense variable's."""

import numpy as np
import tensorflow as tf
from dense_model import DenseModel
from support import assert_close, count, gaussian, names, table_of, trained_gradient

import carls_ops as carls

POSITIVES = [
    ["k1", "", "", "", ""],
    ["", "k2", "k3", "k2", ""],
    ["", "", "", "", ""],
    ["k4", "new", "k1", "k5", "k6"],
    ["new", "", "", "", ""],
    ["k0", "k7", "k8", "", ""],
]
OPTIMIZERS = {
    "sgd": carls.optimizers.sgd(0.5),
    "adagrad": carls.optimizers.adagrad(0.3, 0.01, 1e-3),
}


def twins(rows=30, dim=5, **options):
    """Returns two equal tables. The second shows the draws that the first will make."""
    tables = [table_of(gaussian(rows, dim) / dim**0.5, **options) for _ in range(2)]
    for table in tables:
        count(table, names(rows)[:3] * 4)
    return tables


def check_steps(
    table, twin, keys, positives, inputs, slots, sampler, objective, steps=2, **scoring
):
    dense = DenseModel(table, keys, **scoring)
    inputs = tf.Variable(inputs)
    weights = gaussian(*inputs.shape[:-1], seed=3)
    loss_of = getattr(table, f"sampled_{objective}_loss")
    for _ in range(steps):
        size = len(table)
        with tf.GradientTape(persistent=True) as tape:
            drawn = twin.sampled_logits(positives, inputs, slots, sampler=sampler)
            losses = loss_of(positives, inputs, slots, sampler=sampler, reduction="none", **scoring)
            if objective == "softmax":
                expected = dense.softmax_losses(drawn, inputs, sampler)
            else:
                expected = dense.sigmoid_losses(drawn, inputs, -np.log(size))
            totals = losses * weights, expected * weights, 0 * drawn.logits
        assert_close(losses, expected)
        expected_gradients = tape.gradient(totals[1], [inputs, dense.rows])
        assert_close(trained_gradient(table, tape, totals[0], inputs), expected_gradients[0])
        dense.apply(expected_gradients[1])
        assert_close(table.lookup(keys), dense.rows)
        trained_gradient(twin, tape, totals[2], inputs)  # Keeps the twin's counts and keys equal.

"""The ops' gradients. Each queues the rows' gradient on the table and gives its scalar a zero."""

import tensorflow as tf

from carls_ops._native import ops
from carls_ops._resource import ordering_handle

Gradients = list[tf.Tensor | None]

for _name in (
    "CarlsAdd",
    "CarlsAddPositives",
    "CarlsAssign",
    "CarlsCounts",
    "CarlsFlush",
    "CarlsRemove",
    "CarlsSoftmaxLoss",
    "CarlsStats",
    "CarlsTable",
    "CarlsTopK",
    "CarlsToTensors",
):
    tf.no_gradient(_name)


@tf.RegisterGradient("CarlsLookup")
def _lookup_gradient(op: tf.Operation, upstream: tf.Tensor | None, _: None) -> Gradients:
    if upstream is None:
        return [None] * 3
    table, _, keys = op.inputs
    zero = ops.carls_lookup_gradient(
        table, ordering_handle(op), op.outputs[1], keys, upstream, count=op.get_attr("count")
    )
    return [None, zero, None]


@tf.RegisterGradient("CarlsSampledLoss")
def _loss_gradient(op: tf.Operation, upstream: tf.Tensor | None, *_: None) -> Gradients:
    if upstream is None:
        return [None] * 7
    table, _, keys, splits, inputs = op.inputs[:5]
    to_inputs, zero, to_offset = ops.carls_sampled_loss_gradient(
        *(table, ordering_handle(op), keys, splits, inputs, op.outputs[2], upstream),
        train=op.get_attr("train"),
    )
    return [None, zero, None, None, to_inputs, None, to_offset]


@tf.RegisterGradient("CarlsSampledLogits")
def _logits_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> Gradients:
    to_logits, to_weights = upstream[0], upstream[5]
    if to_logits is None and to_weights is None:
        return [None] * 6
    table, _, keys, splits, inputs = op.inputs[:5]
    to_inputs, zero = ops.carls_sampled_logits_gradient(
        *(table, ordering_handle(op), keys, splits, inputs, op.outputs[6]),
        tf.zeros_like(op.outputs[0]) if to_logits is None else to_logits,
        [] if to_weights is None else to_weights,
        train=op.get_attr("train"),
    )
    return [None, zero, None, None, to_inputs, None]

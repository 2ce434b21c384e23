"""The ops' gradients. Each queues the rows' gradient on the table and gives its scalar a zero."""

import tensorflow as tf
from tensorflow.python.framework.ops import gradient_registry

from carls_ops import (
    _feature_ops,  # noqa: F401 - registers that of its op.
    _strategies,
    _threads,
)
from carls_ops._native import ops
from carls_ops._resource import gradient_handles
from carls_ops._sharded import gradients  # noqa: F401 - registers those of its ops.

Gradients = list[tf.Tensor | None]


def _loss_scale(to_probe: tf.Tensor | None) -> tf.Tensor | float:
    return 1.0 if to_probe is None else to_probe


@tf.RegisterGradient("CarlsLookup")
def _lookup_gradient(
    op: tf.Operation, upstream: tf.Tensor | None, *others: tf.Tensor | None
) -> Gradients:
    if upstream is None:
        return [None] * 3
    handles = gradient_handles(op)
    zero = ops.carls_lookup_gradient(
        *handles,
        op.outputs[1],
        upstream,
        _loss_scale(others[-1]),
        sharded=op.get_attr("sharded"),
        thread=_threads.of_pass(op),
    )
    _strategies.share_gradients(handles[0])
    return [None, zero, None]


@tf.RegisterGradient("CarlsSampledLoss")
@tf.RegisterGradient("CarlsTrainedSoftmaxLoss")
def _loss_gradient(
    op: tf.Operation, upstream: tf.Tensor | None, *others: tf.Tensor | None
) -> Gradients:
    if upstream is None:
        return [None] * len(op.inputs)
    handles = gradient_handles(op)
    to_inputs, zero, to_temperature, to_offset = ops.carls_sampled_loss_gradient(
        *handles,
        op.outputs[2],
        op.inputs[4],
        upstream,
        _loss_scale(others[-1]),
        train=op.get_attr("train"),
        thread=_threads.of_pass(op),
    )
    if op.get_attr("train"):
        _strategies.share_gradients(handles[0])
    of_draw = [None, to_offset] if op.type == "CarlsSampledLoss" else []
    return [None, zero, None, None, to_inputs, *of_draw, to_temperature]


@tf.RegisterGradient("CarlsSampledLogits")
def _logits_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> Gradients:
    to_logits, to_weights = upstream[0], upstream[5]
    if to_logits is None and to_weights is None:
        return [None] * 7
    handles = gradient_handles(op)
    to_inputs, zero, to_temperature = ops.carls_sampled_logits_gradient(
        *handles,
        op.outputs[6],
        op.inputs[4],
        tf.zeros_like(op.outputs[0]) if to_logits is None else to_logits,
        _loss_scale(None),
        [] if to_weights is None else to_weights,
        train=op.get_attr("train"),
        thread=_threads.of_pass(op),
    )
    if op.get_attr("train"):
        _strategies.share_gradients(handles[0])
    return [None, zero, None, None, to_inputs, None, to_temperature]


@tf.RegisterGradient("CarlsLookupFeaturesGradient")
def _second_pooled_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> Gradients:
    if all(part is None for part in upstream[1:]) or not any(op.get_attr("wanted")):
        return [None] * len(op.inputs)
    return _refusal(op, "The weights of a pooled lookup have no second derivative.")


@tf.RegisterGradient("CarlsSampledLossGradient")
@tf.RegisterGradient("CarlsSampledLogitsGradient")
@tf.RegisterGradient("CarlsFetchedLossGradient")
@tf.RegisterGradient("CarlsPairScoresGradient")
@tf.RegisterGradient("CarlsRowLogSumsGradient")
def _second_gradient(op: tf.Operation, *_: tf.Tensor | None) -> Gradients:
    return _refusal(op, "A table's sampled losses have no second derivative.")


def _refusal(op: tf.Operation, message: str) -> Gradients:
    # Fails when it runs and not when it is traced: a persistent tape traces it just in case.
    refusal = tf.debugging.Assert(False, [message])
    with tf.control_dependencies([refusal]):
        return [tf.zeros_like(part) if part.dtype == tf.float32 else None for part in op.inputs]


# No other op has a gradient.
for _name in set(dir(ops)) - set(gradient_registry.list()):
    if _name.startswith("Carls"):
        tf.no_gradient(_name)

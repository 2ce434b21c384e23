"""The gradients of the ops that join a table's shards."""

from typing import Any

import tensorflow as tf

from carls_ops._native import ops

Gradients = list[tf.Tensor | None]


def _options(op: tf.Operation, *more: str) -> dict[str, Any]:
    return {name: op.get_attr(name) for name in ("config", "table_name", *more)}


def _padded(op: tf.Operation, *gradients: tf.Tensor | None) -> Gradients:
    return [*gradients, *[None] * (len(op.inputs) - len(gradients))]


@tf.RegisterGradient("CarlsStitch")
def _stitch_gradient(
    op: tf.Operation, upstream: tf.Tensor | None, to_probe: tf.Tensor | None
) -> Gradients:
    if upstream is None:
        return _padded(op)
    shards = op.get_attr("shards")
    parts = [tf.gather(upstream, places) for places in op.inputs[1 + shards : 1 + 2 * shards]]
    # All shards discard the step if any must. The sign tells them: see CarlsLookupGradient.
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(part)) for part in parts])
    scale = tf.constant(1.0) if to_probe is None else tf.where(to_probe > 1, to_probe, 1.0)
    return [None, *parts, *[None] * shards, *[tf.where(finite, scale, -scale)] * shards]


@tf.RegisterGradient("CarlsFanOut")
def _fan_out_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return [check_finite(upstream, op.get_attr("table_name").decode())]


def check_finite(to_anchor: tf.Tensor, name: str) -> tf.Tensor:
    """Raises if the shards have discarded their step."""
    message = (
        f'The gradient of table "{name}" is not finite: it holds NaN or infinity. The whole step '
        "was discarded, and the table is as it was."
    )
    with tf.device("/CPU:0"):
        check = tf.raw_ops.Assert(condition=~tf.math.is_inf(to_anchor), data=[message])
    with tf.control_dependencies([check]):
        return tf.identity(to_anchor)


@tf.RegisterGradient("CarlsFetchedLoss")
def _fetched_loss_gradient(op: tf.Operation, upstream: tf.Tensor | None, *_: Any) -> Gradients:
    if upstream is None:
        return _padded(op)
    with tf.device("/CPU:0"):
        found = ops.carls_fetched_loss_gradient(
            *op.inputs[3:6], op.outputs[2], upstream, **_options(op)
        )
    return _padded(op, None, None, None, *found)


@tf.RegisterGradient("CarlsPairScores")
def _pair_scores_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    with tf.device("/CPU:0"):
        found = ops.carls_pair_scores_gradient(
            *op.inputs[:5], upstream, list(op.inputs[5:]), **_options(op, "similarity")
        )
    return _padded(op, *found)


@tf.RegisterGradient("CarlsRowLogSums")
def _log_sums_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    with tf.device("/CPU:0"):
        found = ops.carls_row_log_sums_gradient(*op.inputs, upstream, **_options(op, "similarity"))
    return _padded(op, *found)


@tf.RegisterGradient("CarlsScoreLoss")
def _score_loss_gradient(op: tf.Operation, upstream: tf.Tensor | None, *_: Any) -> Gradients:
    if upstream is None:
        return _padded(op)
    positives, negatives, offsets = op.outputs[2:]
    weights = tf.broadcast_to(upstream, tf.shape(offsets))
    # A masked example's weight may be anything.
    weights = tf.where(op.outputs[1] > 0, weights, 0.0)
    return _padded(
        op,
        positives * tf.gather(weights, op.inputs[7]),
        negatives * weights[:, None],
        tf.reduce_sum(offsets * weights),
    )

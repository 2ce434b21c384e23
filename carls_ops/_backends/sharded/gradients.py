"""The gradients of the ops that join a table's shards."""

from typing import Any

import tensorflow as tf

from carls_ops._base.native import ops

Gradients = list[tf.Tensor | None]


def _options(op: tf.Operation, *more: str) -> dict[str, Any]:
    return {name: op.get_attr(name) for name in ("config", "table_name", *more)}


def padded(op: tf.Operation, *gradients: tf.Tensor | None) -> Gradients:
    return [*gradients, *[None] * (len(op.inputs) - len(gradients))]


@tf.RegisterGradient("CarlsStitch")
def _stitch_gradient(op: tf.Operation, upstream: tf.Tensor | None, _: Any) -> Gradients:
    if upstream is None:
        return padded(op)
    shards = op.get_attr("shards")
    places = op.inputs[1 + shards : 1 + 2 * shards]
    return padded(op, None, *(tf.gather(upstream, own) for own in places))


@tf.RegisterGradient("CarlsFanOut")
def _fan_out_gradient(_: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return [upstream]


@tf.RegisterGradient("CarlsFetchedLoss")
def _fetched_loss_gradient(op: tf.Operation, upstream: tf.Tensor | None, *_: Any) -> Gradients:
    if upstream is None:
        return padded(op)
    with tf.device("/CPU:0"):
        found = ops.carls_fetched_loss_gradient(
            *op.inputs[3:6], op.outputs[2], upstream, **_options(op)
        )
    return padded(op, None, None, None, *found)


@tf.RegisterGradient("CarlsPairScores")
def _pair_scores_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    with tf.device("/CPU:0"):
        found = ops.carls_pair_scores_gradient(
            *op.inputs[:5], upstream, list(op.inputs[5:]), **_options(op, "similarity")
        )
    return padded(op, *found)


@tf.RegisterGradient("CarlsRowLogSums")
def _log_sums_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    with tf.device("/CPU:0"):
        found = ops.carls_row_log_sums_gradient(*op.inputs, upstream, **_options(op, "similarity"))
    return padded(op, *found)


@tf.RegisterGradient("CarlsScoreLoss")
def _score_loss_gradient(op: tf.Operation, upstream: tf.Tensor | None, *_: Any) -> Gradients:
    if upstream is None:
        return padded(op)
    positives, negatives, offsets = op.outputs[2:]
    weights = tf.broadcast_to(upstream, tf.shape(offsets))
    # A masked example's weight may be anything.
    weights = tf.where(op.outputs[1] > 0, weights, 0.0)
    return padded(
        op,
        positives * tf.gather(weights, op.inputs[7]),
        negatives * weights[:, None],
        tf.reduce_sum(offsets * weights),
    )

"""The ops' gradients. Each stages the rows' gradient on the table and gives its anchor a zero."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from carls_ops._backends.resource import gradient_handles
from carls_ops._base import internals
from carls_ops._base.native import ops
from carls_ops._training import passes

Gradients = list[tf.Tensor | None]
# What the gradient op takes over from the forward one.
_SHARED_ATTRIBUTES = (
    *("names", "feature_tables", "combiners", "prefixes", "column_counts", "weighted_columns"),
    *("ragged", "concatenate"),
)


def _padded(op: tf.Operation, *gradients: tf.Tensor | None) -> Gradients:
    return [*gradients, *[None] * (len(op.inputs) - len(gradients))]


@tf.RegisterGradient("CarlsLookup")
def _lookup_gradient(
    op: tf.Operation, upstream: tf.Tensor | None, *_: tf.Tensor | None
) -> Gradients:
    if upstream is None:
        return _padded(op)
    if not (ticket := passes.ticket_for_gradient(op)):
        return _padded(op, None, tf.zeros([]))
    inputs = *gradient_handles(op), op.outputs[1], upstream
    return _padded(op, None, ops.carls_lookup_gradient(*inputs, 1.0, [], ticket))


@tf.RegisterGradient("CarlsLookupFeatures")
def _features_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> Gradients:
    train = op.get_attr("train")
    tables, values = len(train), len(op.outputs) - len(train) - 1
    end = len(op.inputs) - op.get_attr("tickets")
    first_weights = end - sum(column >= 0 for column in op.get_attr("weighted_columns"))
    weights = list(op.inputs[first_weights:end])
    # A tape says which inputs it has no use for.
    skipped = getattr(op, "skip_input_indices", None) or ()
    wanted = [place not in skipped for place in range(first_weights, end)]
    gradients = _padded(op)
    if all(part is None for part in upstream[:values]):
        return gradients
    ticket = passes.ticket_for_gradient(op) if any(train) else []
    if not (ticket or any(wanted)):
        gradients[tables] = tf.zeros([])
        return gradients
    handles, order = zip(*(gradient_handles(op, table) for table in range(tables)), strict=True)
    gradients[tables], to_weights = ops.carls_lookup_features_gradient(
        handles,
        order,
        op.outputs[values:-1],
        [
            tf.zeros_like(output) if part is None else part
            for output, part in zip(op.outputs[:values], upstream, strict=False)
        ],
        weights,
        1.0,
        [],
        ticket,
        wanted=wanted,
        train=[trains and bool(ticket) for trains in train],
        **{name: op.get_attr(name) for name in _SHARED_ATTRIBUTES},
    )
    for number, gradient in enumerate(to_weights):
        if wanted[number]:
            gradient.set_shape(weights[number].shape)
            gradients[first_weights + number] = gradient
    return gradients


@tf.RegisterGradient("CarlsSampledLoss")
@tf.RegisterGradient("CarlsTrainedSoftmaxLoss")
def _loss_gradient(op: tf.Operation, upstream: tf.Tensor | None, *_: tf.Tensor | None) -> Gradients:
    if upstream is None:
        return _padded(op)
    ticket = passes.ticket_for_gradient(op) if op.get_attr("train") else []
    inputs = *gradient_handles(op), op.outputs[2], op.inputs[4], upstream
    to_inputs, zero, to_temperature, to_offset = ops.carls_sampled_loss_gradient(
        *inputs, 1.0, [], ticket, train=bool(ticket)
    )
    of_draw = [None, to_offset] if op.type == "CarlsSampledLoss" else []
    return _padded(op, None, zero, None, None, to_inputs, *of_draw, to_temperature)


@tf.RegisterGradient("CarlsSampledLogits")
def _logits_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> Gradients:
    to_logits, to_weights = upstream[0], upstream[5]
    if to_logits is None and to_weights is None:
        return _padded(op)
    ticket = passes.ticket_for_gradient(op) if op.get_attr("train") else []
    to_inputs, zero, to_temperature = ops.carls_sampled_logits_gradient(
        *gradient_handles(op),
        op.outputs[6],
        op.inputs[4],
        tf.zeros_like(op.outputs[0]) if to_logits is None else to_logits,
        1.0,
        [] if to_weights is None else to_weights,
        [],
        ticket,
        train=bool(ticket),
    )
    return _padded(op, None, zero, None, None, to_inputs, None, to_temperature)


@tf.RegisterGradient("CarlsUndifferentiated")
def _missing_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    message = op.get_attr("message").decode()
    if tf.executing_eagerly():
        if op.inputs[2].shape.rank == 0 and passes.asks_only_for_tensors():
            return _padded(op)  # It has no inputs, and nobody wants the rows' gradient.
        raise ValueError(message)
    # A function sends zeros back for a result that the loss does not use.
    return [None, *_refusal(op, message, tf.reduce_all(tf.equal(upstream, 0)))[1:]]


@tf.RegisterGradient("CarlsLookupFeaturesGradient")
def _second_pooled_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> Gradients:
    if all(part is None for part in upstream[1:]) or not any(op.get_attr("wanted")):
        return _padded(op)
    return _refusal(op, "The weights of a pooled lookup have no second derivative.")


@tf.RegisterGradient("CarlsSampledLossGradient")
@tf.RegisterGradient("CarlsSampledLogitsGradient")
@tf.RegisterGradient("CarlsFetchedLossGradient")
@tf.RegisterGradient("CarlsPairScoresGradient")
@tf.RegisterGradient("CarlsRowLogSumsGradient")
def _second_gradient(op: tf.Operation, *_: tf.Tensor | None) -> Gradients:
    return _refusal(op, "A table's sampled losses have no second derivative.")


def _refusal(op: tf.Operation, message: str, unless: tf.Tensor | bool = False) -> Gradients:
    # Fails when it runs and not when it is traced: a persistent tape traces it just in case.
    refusal = tf.debugging.Assert(unless, [message])
    with tf.control_dependencies([refusal]):
        return [tf.zeros_like(part) if part.dtype == tf.float32 else None for part in op.inputs]


# The ops that join a table's shards.


def _here(gradient: Callable[..., Any], op: tf.Operation, inputs: Any, *attributes: str) -> Any:
    """Runs the gradient op of `op` on the caller's CPU, with these of its attributes."""
    options = {name: op.get_attr(name) for name in ("config", "table_name", *attributes)}
    with tf.device("/CPU:0"):
        return gradient(*inputs, **options)


@tf.RegisterGradient("CarlsStitch")
def _stitch_gradient(op: tf.Operation, upstream: tf.Tensor | None, _: Any) -> Gradients:
    if upstream is None:
        return _padded(op)
    shards = op.get_attr("shards")
    places = op.inputs[1 + shards : 1 + 2 * shards]
    return _padded(op, None, *(tf.gather(upstream, own) for own in places))


@tf.RegisterGradient("CarlsFanOut")
def _fan_out_gradient(_: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return [upstream]


@tf.RegisterGradient("CarlsFetchedLoss")
def _fetched_loss_gradient(op: tf.Operation, upstream: tf.Tensor | None, *_: Any) -> Gradients:
    if upstream is None:
        return _padded(op)
    inputs = *op.inputs[3:6], op.outputs[2], upstream
    return _padded(op, None, None, None, *_here(ops.carls_fetched_loss_gradient, op, inputs))


@tf.RegisterGradient("CarlsPairScores")
def _pair_scores_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    inputs = *op.inputs[:5], upstream, list(op.inputs[5:])
    return _padded(op, *_here(ops.carls_pair_scores_gradient, op, inputs, "similarity"))


@tf.RegisterGradient("CarlsRowLogSums")
def _log_sums_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    inputs = *op.inputs, upstream
    return _padded(op, *_here(ops.carls_row_log_sums_gradient, op, inputs, "similarity"))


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


# No other op has a gradient.
for _name in set(dir(ops)) - set(internals.ops_with_gradients()):
    if _name.startswith("Carls"):
        tf.no_gradient(_name)

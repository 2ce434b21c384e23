"""The ops' gradients. Each stages the rows' gradient on the table and gives its anchor a zero."""

import tensorflow as tf

from carls_ops._backends.resource import gradient_handles
from carls_ops._backends.sharded.gradients import Gradients, padded
from carls_ops._base import internals
from carls_ops._base.native import ops
from carls_ops._training import passes

# What the gradient op takes over from the forward one.
_SHARED_ATTRIBUTES = (
    *("names", "feature_tables", "combiners", "prefixes", "column_counts", "weighted_columns"),
    *("ragged", "concatenate"),
)


@tf.RegisterGradient("CarlsLookup")
def _lookup_gradient(
    op: tf.Operation, upstream: tf.Tensor | None, *_: tf.Tensor | None
) -> Gradients:
    if upstream is None:
        return padded(op)
    if not (ticket := passes.ticket_for_gradient(op)):
        return padded(op, None, tf.zeros([]))
    inputs = *gradient_handles(op), op.outputs[1], upstream
    return padded(op, None, ops.carls_lookup_gradient(*inputs, 1.0, [], ticket))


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
    gradients = padded(op)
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
        return padded(op)
    ticket = passes.ticket_for_gradient(op) if op.get_attr("train") else []
    inputs = *gradient_handles(op), op.outputs[2], op.inputs[4], upstream
    to_inputs, zero, to_temperature, to_offset = ops.carls_sampled_loss_gradient(
        *inputs, 1.0, [], ticket, train=bool(ticket)
    )
    of_draw = [None, to_offset] if op.type == "CarlsSampledLoss" else []
    return padded(op, None, zero, None, None, to_inputs, *of_draw, to_temperature)


@tf.RegisterGradient("CarlsSampledLogits")
def _logits_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> Gradients:
    to_logits, to_weights = upstream[0], upstream[5]
    if to_logits is None and to_weights is None:
        return padded(op)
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
    return padded(op, None, zero, None, None, to_inputs, None, to_temperature)


@tf.RegisterGradient("CarlsUndifferentiated")
def _missing_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    message = op.get_attr("message").decode()
    if tf.executing_eagerly():
        if op.inputs[2].shape.rank == 0 and passes.asks_only_for_tensors():
            return padded(op)  # It has no inputs, and nobody wants the rows' gradient.
        raise ValueError(message)
    # A function sends zeros back for a result that the loss does not use.
    return [None, *_refusal(op, message, tf.reduce_all(tf.equal(upstream, 0)))[1:]]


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


def _refusal(op: tf.Operation, message: str, unless: tf.Tensor | bool = False) -> Gradients:
    # Fails when it runs and not when it is traced: a persistent tape traces it just in case.
    refusal = tf.debugging.Assert(unless, [message])
    with tf.control_dependencies([refusal]):
        return [tf.zeros_like(part) if part.dtype == tf.float32 else None for part in op.inputs]


# No other op has a gradient.
for _name in set(dir(ops)) - set(internals.ops_with_gradients()):
    if _name.startswith("Carls"):
        tf.no_gradient(_name)

"""Calls the ops that look up features, and differentiates them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from carls_ops._arguments.bagging import Bags, Flat
from carls_ops._arguments.conversions import Arguments
from carls_ops._backends.backend import Reading
from carls_ops._backends.resource import LocalResource, RemoteResource, gradient_handles
from carls_ops._base.native import ops
from carls_ops._training import passes

# What the gradient op takes over from the forward one.
_SHARED_ATTRIBUTES = (
    *("names", "feature_tables", "combiners", "prefixes", "column_counts", "weighted_columns"),
    *("ragged", "concatenate"),
)


class Source(NamedTuple):
    """A table, or a shard."""

    resource: LocalResource | RemoteResource
    trains: bool


def _describe(features: Sequence[Bags], tables: Sequence[int]) -> dict[str, Any]:
    columns = [column for bags in features for column in bags.columns]
    return {
        "keys": [column.keys for column in columns],
        "splits": [column.splits for column in columns if column.splits is not None],
        "weights": [bags.weights for bags in features if bags.weights is not None],
        "names": [bags.name for bags in features],
        "feature_tables": list(tables),
        "combiners": [bags.combiner or "" for bags in features],
        "prefixes": [bags.prefix for bags in features],
        "column_counts": [len(bags.columns) for bags in features],
        "weighted_columns": [
            -1 if bags.weights is None else bags.weighted_column for bags in features
        ],
        "ragged": [column.splits is not None for column in columns],
    }


def look_up(
    sources: Sequence[Source],
    features: Sequence[Bags],
    tables: Sequence[int],
    reading: Reading,
    concatenate: bool = False,
) -> list[tf.Tensor]:
    """`tables` has each feature's place in `sources`."""
    return ops.carls_lookup_features(
        [source.resource.resource_handle for source in sources],
        value_count=1 if concatenate else len(features),
        table_ids=[source.resource.id for source in sources],
        concatenate=concatenate,
        train=[source.trains for source in sources],
        **_describe(features, tables),
        **reading.op_arguments,
    ).values


def flatten(bags: Bags, table: Arguments) -> Flat:
    with tf.device("/CPU:0"):
        padding_key = tf.constant(table.padding_key, table.key_dtype)
        return Flat(*ops.carls_feature_keys(padding_key, **_describe([bags], [0])))


@tf.RegisterGradient("CarlsLookupFeatures")
def _gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> list[tf.Tensor | None]:
    train = op.get_attr("train")
    tables, values = len(train), len(op.outputs) - len(train) - 1
    end = len(op.inputs) - op.get_attr("tickets")
    first_weights = end - sum(column >= 0 for column in op.get_attr("weighted_columns"))
    weights = list(op.inputs[first_weights:end])
    # A tape says which inputs it has no use for.
    skipped = getattr(op, "skip_input_indices", None) or ()
    wanted = [place not in skipped for place in range(first_weights, end)]
    gradients: list[tf.Tensor | None] = [None] * len(op.inputs)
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

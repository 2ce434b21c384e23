"""Calls the ops that look up features, and differentiates them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from carls_ops import _strategies, _threads
from carls_ops._arguments import Arguments, Scalar
from carls_ops._bags import Bags, Flat
from carls_ops._native import ops
from carls_ops._resource import LocalResource, RemoteResource, gradient_handles

# What the gradient op takes over from the forward one.
_SHARED_ATTRIBUTES = (
    *("names", "feature_tables", "combiners", "prefixes", "column_counts", "weighted_columns"),
    *("ragged", "concatenate", "train", "sharded"),
)


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a lookup reads unknown keys, and what its gradient does."""

    # A tape records what depends on this zero. A plain number trains nothing.
    anchor: Scalar
    initial_values: bool
    count: bool = True

    def from_anchor(self, anchor: Scalar) -> "Reading":
        return dataclasses.replace(self, anchor=anchor)


class Source(NamedTuple):
    """A table, or a shard."""

    resource: LocalResource | RemoteResource
    trains: bool


class Found(NamedTuple):
    values: list[tf.Tensor]
    memos: list[tf.Tensor]
    probe: tf.Tensor
    arguments: dict[str, Any]

    def discard(self, handle: tf.Tensor) -> None:
        """Has a shard discard its step, as if this gradient were not finite."""
        ops.carls_lookup_features_gradient(
            *([handle], [handle], self.memos, self.values, self.arguments["weights"], -1.0),
            wanted=[False] * len(self.arguments["weights"]),
            thread=_threads.of_eager_pass(),
            **{name: self.arguments[name] for name in _SHARED_ATTRIBUTES},
        )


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
    sharded: bool = False,
) -> Found:
    """`tables` has each feature's place in `sources`."""
    arguments = {
        **_describe(features, tables),
        "concatenate": concatenate,
        "train": [source.trains for source in sources],
        "sharded": sharded,
    }
    found = ops.carls_lookup_features(
        [source.resource.resource_handle for source in sources],
        reading.anchor,
        value_count=1 if concatenate else len(features),
        unknown="initial_value" if reading.initial_values else "mean",
        count=reading.count,
        table_ids=[source.resource.id for source in sources],
        **arguments,
    )
    return Found(found.values, found.memos, found.probe, arguments)


def flatten(bags: Bags, table: Arguments) -> Flat:
    with tf.device("/CPU:0"):
        padding_key = tf.constant(table.padding_key, table.key_dtype)
        return Flat(*ops.carls_feature_keys(padding_key, **_describe([bags], [0])))


@tf.RegisterGradient("CarlsLookupFeatures")
def _gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> list[tf.Tensor | None]:
    train = op.get_attr("train")
    tables, values = len(train), len(op.outputs) - len(train) - 1
    first_weights = len(op.inputs) - sum(column >= 0 for column in op.get_attr("weighted_columns"))
    weights = list(op.inputs[first_weights:])
    # A tape says which inputs it has no use for.
    skipped = getattr(op, "skip_input_indices", None) or ()
    wanted = [place not in skipped for place in range(first_weights, len(op.inputs))]
    gradients: list[tf.Tensor | None] = [None] * len(op.inputs)
    if all(part is None for part in upstream[:values]) or not any([*train, *wanted]):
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
        1.0 if upstream[-1] is None else upstream[-1],
        wanted=wanted,
        thread=_threads.of_pass(op),
        **{name: op.get_attr(name) for name in _SHARED_ATTRIBUTES},
    )
    for number, gradient in enumerate(to_weights):
        if wanted[number]:
            gradient.set_shape(weights[number].shape)
            gradients[first_weights + number] = gradient
    for handle, trains in zip(handles, train, strict=True):
        if trains:
            _strategies.share_gradients(handle)
    return gradients

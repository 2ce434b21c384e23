"""Converts a feature's keys and weights, however they are arranged, to lists for the kernels."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments import conversions
from carls_ops._arguments.conversions import Arguments, Keys, KeysLike

COMBINERS = ("sum", "mean", "sqrtn")


class Column(NamedTuple):
    """One input. Without `splits`, its lists are along the last axis."""

    keys: tf.Tensor
    splits: tf.Tensor | None
    padding_key: bytes | int


class Flat(NamedTuple):
    """The table's keys of all bags. Without a combiner, padding keeps its place."""

    keys: tf.Tensor
    splits: tf.Tensor
    # For each key, its place among the weights, if there are any.
    sources: tf.Tensor


def unchanged(rows: tf.Tensor) -> tf.Tensor:
    return rows


@dataclasses.dataclass(frozen=True)
class Bags:
    """What one feature looks up. Each bag gives one row."""

    name: str
    columns: Sequence[Column]  # Several are crossed.
    combiner: str | None
    prefix: bytes = b""
    weights: tf.Tensor | None = None
    weighted_column: int = 0
    # Gives the rows the arrangement that the keys had.
    arrange: Callable[[tf.Tensor], Any] = unchanged

    @property
    def makes_keys(self) -> bool:
        return bool(self.prefix) or len(self.columns) > 1

    @property
    def static_shape(self) -> tf.TensorShape:
        """That of the rows before `arrange`, less their last axis."""
        keys, splits, _ = self.columns[0]
        if splits is not None:
            size = splits.shape.num_elements()
            return tf.TensorShape([size and size - 1])
        if len(self.columns) > 1:
            return keys.shape[:1].with_rank(1)
        return keys.shape if self.combiner is None else keys.shape[:-1]

    def shape(self) -> tf.Tensor:
        """The same, as it is when the graph runs."""
        keys, splits, _ = self.columns[0]
        if splits is not None:
            return tf.shape(splits) - 1
        if len(self.columns) > 1:
            return tf.shape(keys)[:1]
        return tf.shape(keys) if self.combiner is None else tf.shape(keys)[:-1]


def op_arguments(features: Sequence[Bags], tables: Sequence[int]) -> dict[str, Any]:
    """Describes features to an op. `tables` has the place of each one's table."""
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


def check_pooled_shape(name: str, shape: tf.TensorShape, combiner: str | None) -> None:
    if combiner is not None and shape.rank in (0, 1):
        raise ValueError(
            f"{name} has shape {shape}, but combiner {combiner!r} needs [batch, ..., "
            "keys], or it would pool the whole batch. For one key an example, leave it out."
        )


def check_crossed_shape(name: str, shape: tf.TensorShape) -> None:
    if shape.rank not in (1, 2, None):
        raise ValueError(f"{name} has shape {shape}, but a cross needs [batch] or [batch, keys].")


def check_weighted(combiner: str | None, weights: str) -> None:
    if combiner is None:
        raise ValueError(f"combiner is None, but {weights} needs one, such as 'sum'.")


def of(
    table: Arguments,
    name: str,
    inputs: Mapping[str, KeysLike],
    combiner: str | None,
    prefix: bytes = b"",
    weights: tuple[str, Any] | None = None,
) -> Bags:
    """`inputs` and `weights` come with their names, for errors."""
    crossed = len(inputs) > 1
    converted = {}
    for label, value in inputs.items():
        arguments, keys = convert(table, label, value, crossed or bool(prefix), crossed or combiner)
        if crossed:
            check_crossed_shape(label, keys.shape)
        else:
            check_pooled_shape(label, keys.shape, combiner)
        converted[label] = arguments, keys
    lists = [number for number, (_, keys) in enumerate(converted.values()) if keys.shape.rank != 1]
    weighted = lists[0] if lists else 0
    flat_weights = None
    if weights is not None:
        check_weighted(combiner, weights[0])
        label = list(converted)[weighted]
        flat_weights = _weights(*weights, label, converted[label][1])
    parts = [
        _column(keys, arguments.padding_key, crossed or combiner is not None)
        for arguments, keys in converted.values()
    ]
    arrange = unchanged if crossed else parts[0][1]
    columns = [column for column, _ in parts]
    return Bags(name, columns, combiner, prefix, flat_weights, weighted, arrange)


def convert(
    table: Arguments, name: str, value: KeysLike, of_any_type: bool, keep_sparse: object
) -> tuple[Arguments, Keys | tf.SparseTensor]:
    """Returns the keys, and the conversions of the type that they have."""

    def as_keys(arguments: Arguments) -> tuple[Arguments, Keys | tf.SparseTensor]:
        if keep_sparse and isinstance(value, tf.SparseTensor):
            keys = value.with_values(arguments.keys(name, value.values))
            return arguments, _in_order(keys)
        return arguments, arguments.keys(name, value)

    try:
        return as_keys(table)
    except TypeError as error:
        if not of_any_type:
            raise
        try:
            return as_keys(table.for_other_type())
        except TypeError:
            raise error from None


def _in_order(sparse: tf.SparseTensor) -> tf.SparseTensor:
    ordered = tf.sparse.reorder(sparse)
    ordered.set_shape(sparse.shape)
    return ordered


def _column(
    keys: Keys | tf.SparseTensor, padding_key: bytes | int, pooled: bool
) -> tuple[Column, Callable[[tf.Tensor], Any]]:
    """Also returns how to arrange the rows of its bags."""
    if isinstance(keys, tf.SparseTensor):
        return _sparse_column(keys, padding_key)
    if not isinstance(keys, tf.RaggedTensor):
        return Column(keys, None, padding_key), unchanged
    if not pooled or keys.flat_values.shape.rank != 1:
        return Column(keys.flat_values, None, padding_key), keys.with_flat_values
    *outer, splits = keys.nested_row_splits

    def arrange(rows: tf.Tensor) -> Keys:
        return tf.RaggedTensor.from_nested_row_splits(rows, outer, validate=False)

    column = Column(keys.flat_values, tf.cast(splits, tf.int64), padding_key)
    return column, arrange if outer else unchanged


def _sparse_column(
    keys: tf.SparseTensor, padding_key: bytes | int
) -> tuple[Column, Callable[[tf.Tensor], Any]]:
    # A crossed one of rank 1 has lists of one key or none.
    leading = keys.dense_shape if keys.shape.rank == 1 else keys.dense_shape[:-1]
    strides = tf.math.cumprod(leading, exclusive=True, reverse=True)
    lists = tf.reduce_sum(keys.indices[:, : tf.size(leading)] * strides, 1)
    splits = tf.searchsorted(lists, tf.range(tf.reduce_prod(leading) + 1), out_type=tf.int64)

    def arrange(rows: tf.Tensor) -> tf.Tensor:
        shaped = tf.reshape(rows, tf.concat([leading, [rows.shape[-1]]], 0))
        shaped.set_shape(keys.shape[:-1].concatenate(rows.shape[-1:]))
        return shaped

    lists_known = keys.shape[0] if keys.shape.rank == 2 else None
    splits.set_shape([None if lists_known is None else lists_known + 1])
    return Column(keys.values, splits, padding_key), unchanged if keys.shape.rank == 2 else arrange


def _weights(name: str, given: Any, keys_name: str, keys: Keys | tf.SparseTensor) -> tf.Tensor:
    """Returns them arranged as the column's keys are."""
    if isinstance(keys, tf.RaggedTensor) and not tf.is_tensor(given):
        try:
            given = tf.ragged.constant(given, tf.float32, ragged_rank=keys.ragged_rank)
        except (ValueError, TypeError) as error:
            raise _checks.wrong_type(name, given, f"numbers, shaped as {keys_name}") from error
    if (kind := _kind(given)) != _kind(keys):
        raise TypeError(f"{name} is {kind}, but must be {_kind(keys)}, as {keys_name} is.")
    if kind == "dense":
        given = conversions.floats(name, given)
    if not given.shape.is_compatible_with(keys.shape):
        raise ValueError(f"{name} has shape {given.shape}, but {keys_name} has {keys.shape}.")
    if kind == "dense":
        return given
    if kind == "sparse":
        given = _in_order(given)
        values, pairs = given.values, [(given.indices, keys.indices)]
    else:
        values = given.flat_values
        pairs = list(zip(given.nested_row_splits, keys.nested_row_splits, strict=False))
    message = f"The lists of {name} must be as long as those of {keys_name}."
    checks = [_require_equal(own, other, message) for own, other in pairs if own is not other]
    with tf.control_dependencies(checks):
        return tf.identity(conversions.floats(name, values))


def _kind(value: Any) -> str:
    if isinstance(value, tf.SparseTensor):
        return "sparse"
    return "ragged" if isinstance(value, tf.RaggedTensor) else "dense"


def _require_equal(own: tf.Tensor, other: tf.Tensor, message: str) -> tf.Operation | None:
    own, other = tf.cast(own, tf.int64), tf.cast(other, tf.int64)
    same = tf.reduce_all(tf.raw_ops.Equal(x=own, y=other, incompatible_shape_error=False))
    if tf.executing_eagerly() and not same:
        raise ValueError(f"{message} They are divided as {own}, and those as {other}.")
    return tf.raw_ops.Assert(condition=same, data=[message, own, other], summarize=8)


def pool(
    bags: Bags,
    flat: Flat,
    padding_key: bytes | int,
    add_up: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """Does the combiner's part in stock ops, for a table that one op cannot read.

    `add_up` gets each key's weight and the number of its bag, and returns the weighted sums.
    """
    present = tf.not_equal(flat.keys, padding_key)
    given = 1.0 if bags.weights is None else tf.gather(tf.reshape(bags.weights, [-1]), flat.sources)
    weights = tf.where(present, given, 0.0)
    owners = tf.ragged.row_splits_to_segment_ids(flat.splits)

    def by_bag(values: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(values, owners, tf.size(flat.splits) - 1)

    totals = by_bag(tf.square(weights) if bags.combiner == "sqrtn" else weights)
    if bags.combiner == "sum":
        factors = tf.ones_like(totals)
    else:
        safe = tf.where(totals == 0, 1.0, totals)
        factors = tf.where(totals == 0, 0.0, 1 / safe if bags.combiner == "mean" else safe**-0.5)
    # So a bad weight reaches the gradient of every shard, and an empty bag's reaches none.
    spoiled = by_bag(tf.cast(~tf.math.is_finite(weights), tf.int32)) > 0
    factors = tf.where(spoiled, float("nan"), factors)
    filled = by_bag(tf.cast(present, tf.int32)) > 0
    rows = tf.where(filled[:, None], add_up(weights, owners) * factors[:, None], 0.0)
    return tf.reshape(rows, tf.concat([bags.shape(), tf.shape(rows)[1:]], 0))

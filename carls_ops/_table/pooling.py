"""Looks up features in any mix of tables, in as few ops as those allow."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments import bagging
from carls_ops._arguments.bagging import Bags, Column
from carls_ops._arguments.conversions import Keys, KeysLike
from carls_ops._backends.backend import Reading, pool_together
from carls_ops._backends.core import Core
from carls_ops._base import strategies


class Request(NamedTuple):
    table: Core
    bags: Bags


def read(table: Core, keys: Keys, reading: Reading) -> Keys:
    """Returns a row for each key."""
    if isinstance(keys, tf.RaggedTensor):
        return keys.with_flat_values(read(table, keys.flat_values, reading))
    reading = reading.of_only([table])
    return reading.training.of_rows(table._backend.lookup(keys, reading))


def look_up(requests: Sequence[Request], reading: Reading, concatenate: bool = False) -> Any:
    """Returns each request's rows, or one matrix of all."""
    requests = [_with_combinations(request, concatenate) for request in requests]
    fused = [n for n, own in enumerate(requests) if own.table._backend.is_whole]
    if concatenate and len(fused) == len(requests):
        (joined,) = _in_one_op(requests, reading, True)
        batch = requests[0].bags.static_shape[:1].with_rank(1)
        joined.set_shape(batch.concatenate([sum(table.dim for table, _ in requests)]))
        return joined
    found = _in_one_op([requests[n] for n in fused], reading, False) if fused else []
    by_number = dict(zip(fused, found, strict=True))
    results = []
    for number, (table, bags) in enumerate(requests):
        if (rows := by_number.get(number)) is None:
            rows = table._backend.pool(bags, reading.of_only([table]))
        rows.set_shape(bags.static_shape.concatenate([table.dim]))
        if concatenate:
            results.append(tf.reshape(rows, [tf.shape(rows)[0], table.dim]))
        else:
            results.append(bags.arrange(rows))
    return tf.concat(results, 1) if concatenate else results


def look_up_nested(
    table: Core, keys: KeysLike, combiner: str | None, weights: Any, reading: Reading
) -> Any:
    """`Table.lookup`, of keys or a dict of them."""
    if combiner is not None:
        _checks.choice("combiner", combiner, bagging.COMBINERS)

    def rows_of(path: str, value: KeysLike, own_weights: Any) -> Any:
        name, weights_name = f"keys{path}", f"weights{path}"
        if isinstance(value, Mapping):
            parts = {} if own_weights is None else own_weights
            if not (isinstance(parts, Mapping) and set(parts) <= set(value)):
                wanted = f"a dict with some of the keys {list(value)}"
                raise _checks.wrong_type(weights_name, parts, wanted)
            return {key: rows_of(f"{path}[{key!r}]", value[key], parts.get(key)) for key in value}
        if combiner is None and own_weights is None:
            return read(table, table._args.keys(name, value), reading)
        named = None if own_weights is None else (weights_name, own_weights)
        bags = bagging.of(table._args, name, {name: value}, combiner, weights=named)
        return look_up([Request(table, bags)], reading)[0]

    return rows_of("", keys, weights)


def made_keys(table: Core, bags: Bags) -> Keys:
    """Returns the table's keys of a feature that has no combiner."""
    flat = table._backend.feature_keys(bags)
    if len(bags.columns) == 1 or all(_is_one_key(column) for column in bags.columns):
        keys = tf.reshape(flat.keys, bags.shape())
        keys.set_shape(bags.static_shape)
        return keys
    if any(column.splits is not None for column in bags.columns):
        return tf.RaggedTensor.from_row_splits(flat.keys, flat.splits, validate=False)
    lists = [column.keys for column in bags.columns if not _is_one_key(column)]
    width = tf.reduce_prod([tf.reduce_prod(tf.shape(keys)[1:]) for keys in lists])
    keys = tf.reshape(flat.keys, [tf.shape(lists[0])[0], width])
    widths = sum((part.shape[1:] for part in lists), tf.TensorShape([]))
    keys.set_shape([lists[0].shape[0] if lists[0].shape.rank else None, widths.num_elements()])
    return keys


def _is_one_key(column: Column) -> bool:
    return column.splits is None and column.keys.shape.rank == 1


def _with_combinations(request: Request, concatenate: bool) -> Request:
    """A cross of lists that is not pooled has a row for each combination."""
    table, bags = request
    if bags.combiner is not None or len(bags.columns) == 1 or all(map(_is_one_key, bags.columns)):
        return request
    dense = [column.keys.shape for column in bags.columns if column.splits is None]
    singles = sum(shape[1:].num_elements() == 1 for shape in dense)
    if concatenate and singles == len(bags.columns):
        return request
    keys = made_keys(table, bags)
    return Request(table, bagging.of(table._args, bags.name, {bags.name: keys}, None))


def _in_one_op(requests: Sequence[Request], reading: Reading, concatenate: bool) -> list[tf.Tensor]:
    tables = {id(table): table for table, _ in requests}
    places = {key: place for place, key in enumerate(tables)}
    reading = reading.of_only(list(tables.values()))
    strategies.meet()
    found = pool_together(
        [table._backend.resources[0] for table in tables.values()],
        [key in reading.training.tables for key in tables],
        [bags for _, bags in requests],
        [places[id(table)] for table, _ in requests],
        reading,
        concatenate,
    )
    strategies.meet()
    return found

"""What the kernels make of keys, in stock TensorFlow ops for an export: crosses and random bits."""

import re

import numpy as np
import tensorflow as tf

from carls_ops._arguments.bagging import Bags, Column, Flat
from carls_ops._arguments.conversions import Arguments

_SPECIAL, _ESCAPED = r"([\\:|])", r"\\\1"
_INCREMENT = 0x9E3779B97F4A7C15


def flatten(bags: Bags, table: Arguments) -> Flat:
    """Follows C++'s `KeyMaker`."""
    places, splits = zip(*(_kept(column, bags) for column in bags.columns), strict=True)
    lengths = [own[1:] - own[:-1] for own in splits]
    combinations = tf.ragged.range(tf.reduce_prod(tf.stack(lengths), 0))
    owners, rest = combinations.value_rowids(), combinations.flat_values
    sources: list[tf.Tensor] = []
    for kept, own, length in zip(places[::-1], splits[::-1], lengths[::-1], strict=True):
        length = tf.gather(length, owners)
        sources.insert(0, tf.gather(kept, tf.gather(own, owners) + rest % length))
        rest //= length
    parts = [
        tf.gather(tf.reshape(column.keys, [-1]), source)
        for column, source in zip(bags.columns, sources, strict=True)
    ]
    keys = parts[0]
    if bags.makes_keys:
        padding = [
            tf.equal(part, column.padding_key)
            for part, column in zip(parts, bags.columns, strict=True)
        ]
        make = _joined if table.key_dtype == tf.string else _hashed
        padding_key = tf.constant(table.padding_key, table.key_dtype)
        keys = tf.where(tf.reduce_any(padding, 0), padding_key, make(bags.prefix, parts))
    return Flat(keys, combinations.row_splits, sources[bags.weighted_column])


def _kept(column: Column, bags: Bags) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the places of the keys that take part, and the row splits of those."""
    present = tf.not_equal(tf.reshape(column.keys, [-1]), column.padding_key)
    places = tf.where(present | (bags.combiner is None))[:, 0]
    return places, tf.searchsorted(places, _splits_of(column, bags), out_type=tf.int64)


def _splits_of(column: Column, bags: Bags) -> tf.Tensor:
    if column.splits is not None:
        return column.splits
    shape = tf.shape(column.keys, tf.int64)
    if len(bags.columns) > 1:
        return tf.range(shape[0] + 1) * tf.reduce_prod(shape[1:])
    if bags.combiner is None:
        return tf.range(tf.reduce_prod(shape) + 1)
    return tf.range(tf.reduce_prod(shape[:-1]) + 1) * shape[-1]


def _joined(prefix: bytes, parts: list[tf.Tensor]) -> tf.Tensor:
    def as_text(part: tf.Tensor) -> tf.Tensor:
        if part.dtype == tf.int64:
            return tf.strings.as_string(part)
        return tf.strings.regex_replace(part, _SPECIAL, _ESCAPED) if len(parts) > 1 else part

    start = prefix and re.sub(_SPECIAL.encode(), _ESCAPED.encode(), prefix) + b":"
    return tf.strings.join([start, tf.strings.join([as_text(part) for part in parts], "|")])


def _hashed(prefix: bytes, parts: list[tf.Tensor]) -> tf.Tensor:
    state = _fingerprints(tf.constant(prefix))
    for part in parts:
        is_text = part.dtype == tf.string
        state = _fork(state, _fingerprints(part) if is_text else tf.bitcast(part, tf.uint64))
    return tf.bitcast(state, tf.int64)


def uniform_pairs(seed: int, keys: tf.Tensor, count: int) -> tf.Tensor:
    """Returns the numbers between 0 and 1 that the flattened keys' initial values are made of."""
    states = _fork(_fork(_bits(seed), _bits(0)), _fingerprints(keys))
    steps = tf.constant(np.arange(1, count + 1, dtype=np.uint64)) * _bits(_INCREMENT)
    halves = tf.bitcast(_mix(states[:, None] + steps), tf.uint32)
    return (tf.cast(tf.bitwise.right_shift(halves, 9), tf.float32) + 0.5) * 2.0**-23


def _bits(value: int) -> tf.Tensor:
    return tf.constant(np.uint64(value % 2**64))


def _mix(x: tf.Tensor) -> tf.Tensor:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, _bits(shift))) * _bits(factor)
    return x


def _fingerprints(keys: tf.Tensor) -> tf.Tensor:
    """Returns one for each of the flattened keys."""
    # With a last axis of one, TensorFlow hashes each key's own bytes.
    return tf.bitcast(tf.fingerprint(tf.reshape(keys, [-1, 1])), tf.uint64)


def _fork(state: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
    return _mix(tf.bitwise.bitwise_xor(_mix(state + _bits(_INCREMENT)), label))

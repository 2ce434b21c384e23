"""A search's filters in stock TensorFlow ops, for an export. Rows go by their places in it."""

from collections.abc import Callable

import tensorflow as tf

from carls_lite._filters import KINDS, Rule
from carls_ops._arguments.conversions import KeyLists


class FrozenTags(tf.Module):
    """Each row's tags, by their numbers."""

    def __init__(self, tags: tf.RaggedTensor) -> None:
        super().__init__()
        self.size = int(tags.nrows())
        names, numbers = tf.unique(tags.values, tf.int64)
        self._count = len(names)
        self._names = tf.Variable(names, trainable=False)
        self._numbers = tf.Variable(numbers, trainable=False)
        # One more list, for keys that have no row.
        splits = tf.concat([tags.row_splits, tags.row_splits[-1:]], 0)
        self._splits = tf.Variable(splits, trainable=False)
        self._by_name = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, self._count)
        self._by_name.insert(names, tf.range(self._count, dtype=tf.int64))

    def release(self) -> None:
        self._by_name.remove(self._names)

    def _lists(self) -> tf.RaggedTensor:
        numbers, splits = self._numbers.value(), self._splits.value()
        return tf.RaggedTensor.from_row_splits(numbers, splits, validate=False)

    def of(self, places: tf.Tensor) -> tf.RaggedTensor:
        found = tf.gather(self._lists(), places)
        return found.with_values(tf.gather(self._names.value(), found.values))

    def matches(self, wanted: tf.RaggedTensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns how many distinct tags each list has, and how many of those each row has."""
        names, columns = tf.unique(wanted.values, tf.int64)
        width = tf.size(names, tf.int64)
        asked = _marks(wanted.value_rowids(), columns, wanted.nrows(), width) & (names != "")
        numbers = tf.ensure_shape(self._by_name.lookup(names), [None])
        # Each of the table's tags gets its column, or a last one if it is not asked for.
        column_of = tf.tensor_scatter_nd_update(
            tf.fill([self._count + 1], width), numbers[:, None], tf.range(width)
        )
        lists = self._lists()
        held = _marks(
            lists.value_rowids(), tf.gather(column_of, lists.values), self.size, width + 1
        )
        asked, held = tf.cast(asked, tf.float32), tf.cast(held[:, :-1], tf.float32)
        return tf.reduce_sum(asked, 1, keepdims=True), tf.matmul(asked, held, transpose_b=True)


def passing(
    name: str,
    lists: KeyLists,
    inputs: tf.Tensor,
    find: Callable[[tf.Tensor], tf.Tensor],
    tags: FrozenTags,
) -> tf.Tensor:
    """Returns whether each row passes one filter, for all queries or for each."""
    has_tags, is_one_list, rule = KINDS["exclude" if name == "own" else name]
    if has_tags and lists.keys.shape.rank == 0:
        tf.debugging.Assert(lists.keys != "", [f'{name} is "", which is padding and no tag.'])
    if is_one_list or (has_tags and lists.splits.shape == [0] and lists.keys.shape.rank in (0, 1)):
        lists = KeyLists.one(lists.keys)
    given = as_ragged(lists, inputs)
    if has_tags:
        asked, held = tags.matches(given)
        return held > 0 if rule == Rule.ANY else held == (asked if rule == Rule.ALL else 0)
    listed = _marks(given.value_rowids(), find(given.values), given.nrows(), tags.size + 1)[:, :-1]
    return listed if rule == Rule.ANY else ~listed


def as_ragged(lists: KeyLists, inputs: tf.Tensor) -> tf.RaggedTensor:
    """Returns one list for all rows of `inputs`, or one for each."""
    keys, splits = lists
    if splits.shape != [0]:
        return tf.RaggedTensor.from_row_splits(keys, splits, validate=False)
    shape = tf.shape(keys if keys.shape.rank == inputs.shape.rank else keys[..., None], tf.int64)
    return tf.RaggedTensor.from_uniform_row_length(
        tf.reshape(keys, [-1]), shape[-1], tf.reduce_prod(shape[:-1]), validate=False
    )


def _marks(
    rows: tf.Tensor, columns: tf.Tensor, height: tf.Tensor | int, width: tf.Tensor | int
) -> tf.Tensor:
    shape = tf.stack([tf.cast(height, tf.int64), tf.cast(width, tf.int64)])
    return tf.scatter_nd(tf.stack([rows, columns], 1), tf.ones_like(rows, tf.int32), shape) > 0

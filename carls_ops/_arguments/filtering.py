"""Converts the arguments that limit a search, and the tags that they refer to."""

from collections.abc import Mapping

import tensorflow as tf

from carls_lite import _filters
from carls_ops._arguments.conversions import Arguments, KeyLists, KeysLike


def filters(
    args: Arguments, inputs: tf.Tensor, method: str, given: Mapping[str, object]
) -> dict[str, KeyLists]:
    """Returns those of a method's filters that set a condition on the queries `inputs`."""
    owner = "keys" if method == "neighbors" else ""  # What an error calls the queries.
    return {
        name: _filter(args, name, value, inputs, owner)
        for name, value in _filters.given(method, given).items()
    }


def _filter(args: Arguments, name: str, value: KeysLike, inputs: tf.Tensor, owner: str) -> KeyLists:
    kind = _filters.KINDS[name]
    if kind.is_one_list:
        keys = args.keys(name, value)
        if keys.shape.rank not in (1, None):
            raise ValueError(f"{name} has shape {keys.shape}, but must be one list of keys.")
        return KeyLists.padded(keys)
    if not kind.has_tags:
        shared = "allow" if kind.rule == _filters.Rule.ANY else "deny"
        advice = f" One list for all queries is {shared}."
        return args.broadcast_lists(name, value, inputs, owner, advice)
    tags = args.for_tags().keys(name, value)
    if tags.shape.rank == 0 and tf.get_static_value(tags) == b"":
        raise ValueError(f'{name} is "", which is padding and no tag. For no condition, pass None.')
    if tags.shape.rank in (0, 1, None):
        return KeyLists.padded(tags)
    return args.for_tags().broadcast_lists(name, tags, inputs, owner)


def tagged(args: Arguments, keys: KeysLike, tags: KeysLike) -> tuple[tf.Tensor, KeyLists]:
    """Returns dense keys, and one list of tags for all or one for each."""
    keys, tags = args.keys("keys", keys), args.for_tags().keys("tags", tags)
    if isinstance(keys, tf.RaggedTensor):
        if isinstance(tags, tf.RaggedTensor) and tags.shape.rank >= keys.shape.rank:
            tags = tags.merge_dims(0, keys.shape.rank - 1)
        keys = keys.merge_dims(0, -1)
    if tags.shape.rank == 0:
        return keys, KeyLists.one(tags)
    return keys, args.for_tags().broadcast_lists("tags", tags, keys[..., None], "keys")


def in_shape_of(keys: tf.Tensor, lists: tf.RaggedTensor) -> tf.Tensor | tf.RaggedTensor:
    """Gives a list for each of the flattened `keys` their shape. A scalar key's list is dense."""
    if keys.shape.rank == 0:
        return lists.values
    shape = tf.shape(keys, tf.int64)
    for axis in reversed(range(1, keys.shape.rank or 1)):
        length = shape[axis] if keys.shape[axis] is None else keys.shape[axis]
        lists = tf.RaggedTensor.from_uniform_row_length(
            lists, length, tf.reduce_prod(shape[:axis]), validate=False
        )
    return lists

"""Rankings that need no model: the keys that a list of events holds most often."""

import tensorflow as tf

from carls_ops._models import ranks


def commonest(keys: tf.Tensor) -> tf.Tensor:
    """Returns each key once, the commonest first, and of those the latest."""
    distinct, _, counts = tf.unique_with_counts(keys[::-1])
    return tf.gather(distinct, tf.argsort(-counts, stable=True))


def repeats(lists: tf.RaggedTensor, popular: tf.Tensor, k: int) -> tf.RaggedTensor:
    """Returns the `commonest` of each list. `popular` breaks ties, and its first `k` follow."""
    keys, ids = tf.unique(tf.concat([popular, lists.values[::-1]], 0), tf.int64)
    # One number stands for a list and a key.
    base, fillers = tf.size(keys, tf.int64) + 1, ids[: tf.minimum(k, tf.size(popular))]
    taken = lists.value_rowids()[::-1] * base + ids[tf.size(popular) :]
    filled = tf.reshape(tf.range(lists.nrows())[:, None] * base + fillers, [-1])
    pairs, places = tf.unique(tf.concat([taken, filled], 0))
    counts = tf.math.unsorted_segment_sum(
        tf.ones_like(taken), places[: tf.size(taken)], tf.size(pairs)
    )
    by_key = tf.argsort(pairs)
    by_count = pairs // base * (tf.size(taken, tf.int64) + 1) - counts
    pairs = tf.gather(
        pairs, tf.gather(by_key, tf.argsort(tf.gather(by_count, by_key), stable=True))
    )
    found = tf.gather(keys, pairs % base)
    return tf.RaggedTensor.from_value_rowids(found, pairs // base, lists.nrows(), validate=False)


def are_kept(keys: tf.Tensor, denied: tf.Tensor, padding_key: bytes | int) -> tf.Tensor:
    """Returns whether each key is neither denied nor padding."""
    one, joined = (tf.RaggedTensor.from_tensor(own[None]) for own in (denied, keys))
    return ~ranks.found_in(one, joined, padding_key)[0] & tf.not_equal(keys, padding_key)


def hits(
    ranked: tf.Tensor | tf.RaggedTensor,
    positives: tf.RaggedTensor,
    excluded: tf.RaggedTensor | None,
    k: int,
    padding_key: bytes | int,
) -> ranks.Hits:
    """Judges the first `k` keys that are not excluded, of a ranking for each or of one for all."""
    if not isinstance(ranked, tf.RaggedTensor):
        spare = 0 * positives.row_lengths() if excluded is None else excluded.row_lengths()
        ranked = tf.gather(
            ranked, tf.ragged.range(tf.minimum(k + spare, tf.size(ranked, tf.int64)))
        )
    if excluded is not None:
        is_left_out = ranks.found_in(excluded, ranked, padding_key)[0]
        ranked = tf.ragged.boolean_mask(ranked, ranked.with_values(~is_left_out))
    best = ranked.to_tensor(padding_key, shape=[None, k])
    return ranks.hits(best, tf.broadcast_to(-tf.range(k), tf.shape(best)), positives, padding_key)

"""Rankings that need no model: the keys that a list of events holds most often."""

import tensorflow as tf

from carls_ops._models import ranks


def by_count(
    lists: tf.RaggedTensor, padding_key: bytes | int, denied: tf.Tensor | None = None
) -> tf.RaggedTensor:
    """Returns each list's distinct keys, the commonest first, and of those the latest."""
    is_kept = tf.not_equal(lists.values, padding_key)
    if denied is not None:
        one, joined = (tf.RaggedTensor.from_tensor(own[None]) for own in (denied, lists.values))
        is_kept &= ~ranks.found_in(one, joined, padding_key)[0]
    keys, ids = tf.unique(lists.values[is_kept][::-1], tf.int64)
    base = tf.size(ids, tf.int64) + 1
    owners = lists.value_rowids()[is_kept][::-1]
    pairs, _, counts = tf.unique_with_counts(owners * base + ids, tf.int64)
    pairs = tf.gather(pairs, tf.argsort(pairs // base * base - counts, stable=True))
    found = tf.gather(keys, pairs % base)
    return tf.RaggedTensor.from_value_rowids(found, pairs // base, lists.nrows(), validate=False)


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
        ranked = tf.gather(ranked, tf.ragged.range(tf.minimum(k + spare, tf.size(ranked, tf.int64))))
    if excluded is not None:
        is_left_out = ranks.found_in(excluded, ranked, padding_key)[0]
        ranked = tf.ragged.boolean_mask(ranked, ranked.with_values(~is_left_out))
    best = ranked.to_tensor(padding_key, shape=[None, k])
    return ranks.hits(best, tf.broadcast_to(-tf.range(k), tf.shape(best)), positives, padding_key)

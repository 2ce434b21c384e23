"""Places an item that nobody has taken among the items that share its words."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from carls_ops._table.table import Table

_MOST_ITEMS_A_WORD = 1000


def place(table: Table, keys: tf.Tensor, texts: pa.Array, is_taken: np.ndarray) -> None:
    """A word's vector is the mean of its items' rows, and rare words weigh most."""
    has_text = pc.utf8_length(texts).fill_null(0).to_numpy() > 0
    if not (has_text & ~is_taken).any():
        return
    lists = pc.split_pattern_regex(pc.utf8_lower(texts), r"[^\pL\pM\pN]+")
    pairs = pa.table({"item": pc.list_parent_indices(lists), "word": pc.list_flatten(lists)})
    pairs = (
        pairs.filter(pc.not_equal(pairs["word"], ""))
        .group_by(["item", "word"], False)
        .aggregate([])
    )
    items = pairs["item"].to_numpy()
    wanted = pairs["word"].filter(~is_taken[items]).unique()
    words = pc.index_in(pairs["word"], wanted).fill_null(-1).to_numpy()
    known = np.flatnonzero(is_taken[items] & (words >= 0))
    known = known[np.argsort(words[known], kind="stable")]
    counts = np.bincount(words[known], minlength=len(wanted))
    bags = tf.RaggedTensor.from_row_lengths(items[known], counts)[:, :_MOST_ITEMS_A_WORD]
    bags = tf.gather(keys, bags)
    biases = tf.math.divide_no_nan(
        tf.reduce_sum(table.biases(bags), 1), counts.clip(0, _MOST_ITEMS_A_WORD).astype("f")
    )
    vectors = tf.concat([table.lookup(bags, False, combiner="mean"), biases[:, None]], 1)

    unknown = np.flatnonzero(~is_taken[items] & (np.append(counts, 0)[words] > 0))
    new, owners = np.unique(items[unknown], return_inverse=True)
    weights = np.log1p(is_taken.sum() / counts[words[unknown], None]).astype("f")
    sums = tf.math.unsorted_segment_sum(
        tf.gather(vectors, words[unknown]) * weights, owners, len(new)
    )
    totals = tf.math.unsorted_segment_sum(weights, owners, len(new))
    rows = tf.math.l2_normalize(sums[:, :-1], 1)
    table.assign(tf.gather(keys, new), rows, biases=sums[:, -1] / totals[:, 0])

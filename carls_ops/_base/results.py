"""The named tuples that a table returns."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from carls_lite import _frames


class SampledLogits(NamedTuple):
    """The slots of a draw. `mask` has an entry for each example, the others one for each slot."""

    logits: tf.Tensor
    labels: tf.Tensor
    keys: tf.Tensor
    mask: tf.Tensor
    log_expected_counts: tf.Tensor


class SampledNegatives(NamedTuple):
    """The keys of a draw, and what to subtract from each one's score."""

    keys: tf.Tensor
    log_expected_counts: tf.Tensor


class TopKResult(NamedTuple):
    """The best keys and their scores, best first."""

    keys: tf.Tensor
    scores: tf.Tensor

    def to_pandas(self, index: Any = None, *, as_bytes: bool = False) -> Any:
        """Returns a frame of `query`, `rank` (from 1), `key` and `score`, without the padding.

        Integer keys are int64. `frame["key"].astype("uint64")` turns unsigned ids back.

        Args:
            index: A label for each query. By default they are numbered.
            as_bytes: Leaves string keys as bytes, which those that are not UTF-8 need.
        """
        keys, scores = (getattr(part, "flat_values", part) for part in self)
        return _frames.of_search(np.asarray(keys), np.asarray(scores), index, as_bytes)


class MostCommon(NamedTuple):
    """The most counted keys and their counts, the most counted first."""

    keys: tf.Tensor
    counts: tf.Tensor


class SampleResult(NamedTuple):
    """Keys in the order drawn, and the log of each one's probability in the whole softmax."""

    keys: tf.Tensor
    log_probs: tf.Tensor


class Snapshot(NamedTuple):
    """A table's whole state in memory, for `Table.restore`. `parts` hold the bytes of a save."""

    parts: tf.Tensor

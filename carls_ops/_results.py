"""The named tuples that a table returns."""

import sys
from typing import NamedTuple

import tensorflow as tf

# Older pickles find the classes below under these names.
for _name in ("losses", "negatives", "saving", "search"):
    sys.modules[f"carls_ops._table.{_name}"] = sys.modules[__name__]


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

"""The named tuples that a table returns."""

from typing import NamedTuple

import tensorflow as tf

import carls_lite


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


class TopKResult(carls_lite.TopKResult):
    """The best keys and their scores, best first."""

    __slots__ = ()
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

"""Negatives for models that score them on their own, as with an item tower."""

from typing import Any, NamedTuple

import tensorflow as tf

from carls_ops import _arguments
from carls_ops._table.rows import Rows
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import (
    CandidateSamplerConfig,
    NegativeSamplerConfig,
)


class SampledNegatives(NamedTuple):
    """The keys of a draw, and what to subtract from each one's score."""

    keys: tf.Tensor
    log_expected_counts: tf.Tensor


class Negatives(Rows):
    def sample_negatives(
        self, n: int | tf.Tensor, *, sampler: CandidateSamplerConfig | None = None
    ) -> SampledNegatives:
        """Draws `n` stored keys, as the sampled losses draw their shared negatives.

        The sum of `exp(score - log_expected_count)` over them is an unbiased estimate of the sum of
        `exp(score)` over all stored keys. A short draw ends in the padding key and 0: leave those
        out. Train the keys' rows with `lookup(keys, count=False)`.

        >>> table = carls.Table(1)
        >>> table.add(["tea", "jam"])
        >>> drawn = table.sample_negatives(8, sampler=carls.samplers.uniform())
        >>> round(float(tf.exp(drawn.log_expected_counts[0])))
        4

        Args:
            n: At most 2**20.
            sampler: From `carls.samplers`. By default the config's, else `frequency()`.
        """
        return SampledNegatives(
            *self._ops.sample_negatives(
                _arguments.count("n", n),
                key_type=self._args.key_dtype,
                sampler=self._sampler_of(sampler),
            )
        )

    def log_expected_counts(
        self, keys: Any, n: int | tf.Tensor, *, sampler: CandidateSamplerConfig | None = None
    ) -> tf.Tensor | tf.RaggedTensor:
        """Returns the log of how often each key is expected in `n` draws with replacement.

        A batch's own labels are such a draw under `frequency(power=1)`, so this corrects in-batch
        negatives. An unknown key weighs as a new row would. The padding key, and every key of an
        empty table, gives 0. The sampler must not be `unique`.
        """
        serialized = self._sampler_of(sampler)
        if NegativeSamplerConfig.FromString(serialized).unique:
            raise ValueError(
                "sampler has unique=True, but log_expected_counts needs one with replacement: a "
                "unique sampler's counts depend on the draw. Take them from sample_negatives."
            )
        draws = tf.cast(_arguments.checked_count("n", n), tf.float64)

        def compute(flat: tf.Tensor) -> tf.Tensor:
            weights, total = self._ops.weigh(flat, sampler=serialized)
            drawable = tf.not_equal(flat, self.padding_key) & (total > 0)
            counts = tf.where(drawable, draws * weights / total, tf.ones_like(total))
            return tf.cast(tf.math.log(counts), tf.float32)

        return self._map_keys(compute, keys)

"""Searches all shards, and merges their answers."""

import math
from collections.abc import Sequence

import tensorflow as tf

from carls_ops._backend import Search
from carls_ops._native import ops
from carls_ops._results import SampleResult, TopKResult
from carls_ops._sharded.shards import Shards


class Searches(Shards):
    def top_k(self, search: Search) -> TopKResult:
        found = self._each(ops.carls_top_k, **search.top_k_arguments(self._key_dtype))
        keys, scores = _stacked(found)
        return TopKResult(*self._best(keys, scores, scores))

    def sample(self, search: Search) -> SampleResult:
        """A draw is the best keys by logit plus Gumbel noise, so draws merge as searches do."""
        found = self._each(
            ops.carls_sample, sharded=True, **search.sample_arguments(self._key_dtype)
        )
        keys, log_probs, ranks, log_totals = _stacked(found)
        log_shares = tf.cast(log_totals - tf.reduce_logsumexp(log_totals, 0), tf.float32)
        overall = tf.where(keys == self._padding, -math.inf, log_probs + log_shares[..., None])
        overall.set_shape(keys.shape)
        return SampleResult(*self._best(keys, ranks, overall))

    def _best(self, keys: tf.Tensor, ranks: tf.Tensor, scores: tf.Tensor) -> list[tf.Tensor]:
        places = self._here(ops.carls_merge_best, keys, ranks)
        return [tf.gather(tf.reshape(part, [-1]), places) for part in (keys, scores)]


def _stacked(results: Sequence[Sequence[tf.Tensor]]) -> list[tf.Tensor]:
    return [tf.stack(parts) for parts in zip(*results, strict=True)]

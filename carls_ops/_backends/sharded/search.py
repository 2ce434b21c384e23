"""Searches all shards, and merges their answers."""

import math
from collections.abc import Sequence

import tensorflow as tf

from carls_ops._arguments.conversions import Count, KeyLists
from carls_ops._backends.backend import Search
from carls_ops._backends.sharded.shards import Shards, in_parallel
from carls_ops._base.native import ops
from carls_ops._base.results import SampleResult, TopKResult


class Searches(Shards):
    def top_k(self, search: Search) -> TopKResult:
        if own := search.filters.get("own"):  # Only one shard has each key's row.
            rows = self.stored_rows(own.keys)
            known = ~tf.math.is_nan(rows[..., 0])
            search = search._replace(
                inputs=tf.where(known[..., None], rows, 0.0),
                filters={
                    **search.filters,
                    "own": KeyLists.padded(tf.where(known, own.keys, self._padding)),
                },
            )
        found = self.on_each(ops.carls_search, sharded=1, **search.top_k_arguments(self._key_dtype))
        keys, scores, ranks = _stacked([(keys, scores, ranks) for keys, scores, (ranks,) in found])
        return TopKResult(*self._best(keys, ranks, scores))

    def most_common(self, n: Count) -> tuple[tf.Tensor, tf.Tensor]:
        keys, counts = _stacked(self.on_each(ops.carls_most_common, n, key_type=self._key_dtype))
        keys, counts = self._best(keys, tf.cast(counts, tf.float64), counts)
        return keys, counts

    build_index = in_parallel(Shards.build_index)

    def sample(self, search: Search) -> SampleResult:
        """A draw is the best keys by logit plus Gumbel noise, so draws merge as searches do."""
        found = self.on_each(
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

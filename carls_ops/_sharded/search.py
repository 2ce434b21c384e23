"""Searches all shards, and merges their answers."""

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from carls_ops._arguments import Count, KeyLists
from carls_ops._backend import Search
from carls_ops._native import ops
from carls_ops._results import SampleResult, TopKResult
from carls_ops._sharded.shards import Shards, in_parallel


class Searches(Shards):
    def top_k(self, search: Search) -> TopKResult:
        found = self._each(ops.carls_search, **search.top_k_arguments(self._key_dtype))
        keys, scores = _stacked(found)
        ranks = scores
        if search.popular:
            counted = self._map(ops.carls_counts, [own.keys for own in found])
            counts = tf.cast(tf.stack([own.counts for own in counted]), tf.float64)
            is_zero = tf.reduce_all(tf.equal(search.inputs, 0), -1, keepdims=True)
            ranks = tf.where(is_zero, counts, tf.cast(scores, tf.float64))
        return TopKResult(*self._best(keys, ranks, scores))

    def score(self, inputs: tf.Tensor, keys: KeyLists, similarity: str) -> tf.Tensor:
        """The shards that lack a key give it -inf."""
        found = self._each(ops.carls_score, inputs, *keys, similarity=similarity)
        return functools.reduce(lambda a, b: tf.where(a == -math.inf, b, a), found)

    def most_common(self, n: Count) -> tuple[tf.Tensor, tf.Tensor]:
        keys, counts = _stacked(self._each(ops.carls_most_common, n, key_type=self._key_dtype))
        keys, counts = self._best(keys, tf.cast(counts, tf.float64), counts)
        return keys, counts

    @in_parallel
    def build_index(self) -> None:
        self._each(ops.carls_build_index)

    def change_tags(self, keys: tf.Tensor, tags: KeyLists, change: str) -> None:
        """Every shard gets all keys, so that bad input changes none of them."""
        self._each(ops.carls_change_tags, keys, *tags, change=change)

    def tags(self, keys: tf.Tensor) -> tf.RaggedTensor:
        found = self._each(ops.carls_tags, keys)
        return tf.concat(
            [tf.RaggedTensor.from_row_splits(*own, validate=False) for own in found], 1
        )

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

"""Searches all shards, and merges their answers."""

import math
from typing import Any

import tensorflow as tf

from carls_ops._native import ops
from carls_ops._sharded.shards import Shards


class Search(Shards):
    def top_k(self, *inputs: Any, **attributes: Any) -> list[tf.Tensor]:
        keys, scores = _stacked(self._each(ops.carls_top_k, *inputs, **attributes))
        return self._best(keys, scores, scores)

    def sample(self, *inputs: Any, **attributes: Any) -> list[tf.Tensor]:
        """A draw is the best keys by logit plus Gumbel noise, so draws merge as searches do."""
        found = self._each(ops.carls_sample, *inputs, sharded=True, **attributes)
        keys, log_probs, ranks, log_totals = _stacked(found)
        log_shares = tf.cast(log_totals - tf.reduce_logsumexp(log_totals, 0), tf.float32)
        overall = tf.where(keys == self._padding, -math.inf, log_probs + log_shares[..., None])
        overall.set_shape(keys.shape)
        return self._best(keys, ranks, overall)

    def _best(self, keys: tf.Tensor, ranks: tf.Tensor, scores: tf.Tensor) -> list[tf.Tensor]:
        places = self._here(ops.carls_merge_best, keys, ranks)
        return [tf.gather(tf.reshape(part, [-1]), places) for part in (keys, scores)]


def _stacked(results: list[Any]) -> list[tf.Tensor]:
    return [tf.stack(parts) for parts in zip(*results, strict=True)]

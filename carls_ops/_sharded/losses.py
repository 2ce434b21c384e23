"""The losses, on shards.

Every shard offers negatives, and the caller chooses among them. It fetches shared negatives' rows.
Per-example negatives are too many for that, so their shards score them.
"""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from carls_ops._native import kernels, ops
from carls_ops._sharded.rows import Rows
from carls_ops._sharded.shards import shaped_as
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import NegativeSamplerConfig


class Loss(NamedTuple):
    loss: tf.Tensor
    positive_counts: tf.Tensor
    probe: tf.Tensor | float = 0.0


class _Draw(NamedTuple):
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    offers: list[tf.Tensor]
    chosen: Any


class _Batch(NamedTuple):
    """A loss's arguments. `listed` is the result of CarlsListPositives."""

    listed: Any
    inputs: tf.Tensor  # A matrix.
    temperature: Any
    similarity: str
    anchor: tf.Tensor | None = None  # None if the rows are frozen.
    unknown: str = "mean"


class Losses(Rows):
    def sampled_loss(
        self,
        anchor: Any,
        keys: tf.Tensor,
        splits: tf.Tensor,
        inputs: tf.Tensor,
        num_samples: Any,
        offset: Any,
        temperature: Any,
        *,
        similarity: str,
        sampler: bytes,
        train: bool,
        inference: bool = False,
        **objective: Any,
    ) -> Loss:
        batch = self._batch(keys, splits, inputs, num_samples, temperature, similarity, offset)
        batch = batch._replace(
            anchor=anchor if train else None, unknown="mean" if inference else "initial_value"
        )
        listed = batch.listed
        draw = self._draw(listed.keys, listed.starts, num_samples, sampler, inference=inference)
        own_rows, own_probe = self._rows(batch, listed.keys, count=True)
        negatives = NegativeSamplerConfig.FromString(sampler)
        if negatives.shared:
            rows, probe = self._rows(batch, self._only(draw.chosen.negatives, draw.chosen.trained))
            result = self._here(
                ops.carls_fetched_loss,
                *(*draw.inputs, batch.inputs, own_rows, rows, offset, temperature, draw.offers),
                similarity=similarity,
                **draw.attributes,
                **objective,
            )
        else:
            scores, probe = self._scores_on_shards(batch, draw.chosen)
            result = self._here(
                ops.carls_score_loss,
                *(self._scores(batch, own_rows, listed.examples, listed.sources), scores, offset),
                *(draw.chosen.positive_log_counts, draw.chosen.log_counts),
                *(listed.keys, listed.starts, listed.examples, num_samples, draw.chosen.table_size),
                with_replacement=not negatives.unique,
                **objective,
            )
        return _shaped_loss(result, inputs, objective["reduction"], own_probe + probe)

    def softmax_loss(
        self,
        keys: tf.Tensor,
        splits: tf.Tensor,
        inputs: tf.Tensor,
        temperature: Any,
        *,
        similarity: str,
        reduction: str,
    ) -> Loss:
        """Each shard's other rows stand in the loss as one negative."""
        batch = self._batch(keys, splits, inputs, None, temperature, similarity)
        listed = batch.listed
        others = self._each(
            ops.carls_log_sums,
            listed.keys,
            listed.starts,
            batch.inputs,
            temperature,
            similarity=similarity,
        )
        scores = self._scores(
            batch, self._rows(batch, listed.keys)[0], listed.examples, listed.sources
        )
        both = tf.stop_gradient(scores), tf.stack(others, 1)
        result = self._here(
            ops.carls_score_loss,
            *(*both, 0.0, *map(tf.zeros_like, both), listed.keys, listed.starts, listed.examples),
            num_samples=1,
            table_size=0,
            objective="softmax",
            reduction=reduction,
        )
        return _shaped_loss(result, inputs, reduction)

    def sampled_logits(
        self,
        anchor: Any,
        keys: tf.Tensor,
        splits: tf.Tensor,
        inputs: tf.Tensor,
        num_samples: Any,
        temperature: Any,
        *,
        similarity: str,
        sampler: bytes,
        train: bool,
        with_weights: bool,
        dim: int,
    ) -> list[tf.Tensor | None]:
        batch = self._batch(keys, splits, inputs, num_samples, temperature, similarity)
        batch = batch._replace(anchor=anchor if train else None, unknown="initial_value")
        listed = batch.listed
        chosen = self._draw(listed.keys, listed.starts, num_samples, sampler, lay_out=True).chosen
        trained = self._rows(batch, self._only(chosen.negatives, chosen.trained))[0]
        others = self._rows(
            batch._replace(anchor=None), self._only(chosen.negatives, ~chosen.trained)
        )[0]
        # A void slot takes the first row.
        rows = tf.concat(
            [tf.zeros([1, dim]), self._rows(batch, listed.keys, count=True)[0], trained + others], 0
        )
        places = chosen.slots + 1
        places.set_shape([None, num_samples if isinstance(num_samples, int) else None])
        examples = tf.broadcast_to(tf.range(tf.shape(places)[0])[:, None], tf.shape(places))
        unmasked = listed.counts > 0

        def of_unmasked(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
            return tf.where(mask, values, tf.stop_gradient(values))

        scores = of_unmasked(self._scores(batch, rows, examples, places), unmasked[:, None])
        results = [
            tf.where(places > 0, scores - chosen.log_counts, kernels.VOID_LOGIT),
            tf.sequence_mask(listed.counts, tf.shape(places)[1], tf.float32),
            tf.gather(self._after_padding(listed.keys, chosen.negatives), places),
            tf.cast(unmasked, tf.float32),
            chosen.log_counts,
        ]
        for per_slot in (*results[:3], results[4]):
            per_slot.set_shape(places.shape)
        weights = None
        if with_weights:
            slot_rows = of_unmasked(tf.gather(rows, places), unmasked[:, None, None])
            weights = shaped_as(slot_rows, inputs, last=True)
        return [*(shaped_as(result, inputs, last=True) for result in results), weights, None]

    def sample_negatives(self, n: Any, key_type: tf.DType, sampler: bytes) -> list[tf.Tensor]:
        shared = NegativeSamplerConfig.FromString(sampler)
        shared.shared = True
        chosen = self._draw(tf.constant([], key_type), [0], n, shared.SerializeToString()).chosen
        keys = tf.gather(self._after_padding(chosen.negatives), chosen.slots + 1)
        return [tf.reshape(part, [n]) for part in (keys, chosen.log_counts)]

    def add_positives(
        self, keys: tf.Tensor, splits: tf.Tensor, inputs: tf.Tensor, num_samples: Any
    ) -> None:
        self.add(self._batch(keys, splits, inputs, num_samples, 1.0, "dot").listed.keys)

    def _batch(
        self,
        keys: tf.Tensor,
        splits: tf.Tensor,
        inputs: tf.Tensor,
        num_samples: Any,
        temperature: Any,
        similarity: str,
        offset: Any = 0.0,
    ) -> _Batch:
        sampled = num_samples is not None
        listed = self._here(
            ops.carls_list_positives,
            keys,
            splits,
            inputs,
            num_samples if sampled else 1,
            temperature,
            offset,
            sampled=sampled,
        )
        # The number of rows comes from the op, so that its errors come first.
        matrix = tf.reshape(inputs, [tf.size(listed.counts), self._dim])
        return _Batch(listed, matrix, temperature, similarity)

    def _draw(
        self,
        keys: tf.Tensor,
        starts: Any,
        num_samples: Any,
        sampler: bytes,
        inference: bool = False,
        lay_out: bool = False,
    ) -> _Draw:
        inputs = keys, starts, num_samples
        attributes = {"sampler": sampler, "fill_masked": lay_out, "inference": inference}
        offers = self._each(ops.carls_offer, *inputs, **attributes)
        chosen = self._here(ops.carls_choose, *inputs, offers, lay_out=lay_out, **attributes)
        return _Draw(inputs, attributes, offers, chosen)

    def _rows(self, batch: _Batch, keys: tf.Tensor, count: bool = False) -> tuple[tf.Tensor, Any]:
        anchor = 0.0 if batch.anchor is None else batch.anchor
        rows, _, probe = self.lookup(
            anchor, keys, dim=self._dim, unknown=batch.unknown, count=count
        )
        return (tf.stop_gradient(rows), 0.0) if batch.anchor is None else (rows, probe)

    def _scores(
        self, batch: _Batch, rows: tf.Tensor, examples: tf.Tensor, places: tf.Tensor
    ) -> tf.Tensor:
        pairs = batch.inputs, rows, batch.temperature, examples, places
        return self._here(ops.carls_pair_scores, *pairs, [], similarity=batch.similarity)

    def _scores_on_shards(self, batch: _Batch, chosen: Any) -> tuple[tf.Tensor, Any]:
        keys = tf.gather(self._after_padding(chosen.negatives), chosen.slots + 1)
        parts, places = self._route(keys)
        frozen = batch.anchor is None
        lookups = self._read(
            0.0 if frozen else batch.anchor,
            parts,
            dim=self._dim,
            unknown=batch.unknown,
            count=False,
        )
        scores = []
        for handle, device, lookup, own in zip(
            self.handles, self.devices, lookups, places, strict=True
        ):
            examples = own[:, None] // tf.shape(keys)[1]
            with tf.device(device):
                rows = tf.stop_gradient(lookup.values) if frozen else lookup.values
                pairs = batch.inputs, rows, batch.temperature, examples, tf.range(tf.size(examples))
                scores.append(
                    ops.carls_pair_scores(
                        *pairs, [handle], similarity=batch.similarity, **self._options
                    )
                )
        if frozen:
            lookups = [lookup._replace(probe=0.0) for lookup in lookups]
        stitched, probe = self._stitch(keys, scores, places, lookups, 1)
        return tf.where(chosen.slots >= 0, stitched[..., 0], -math.inf), probe

    def _only(self, keys: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        return tf.where(wanted, keys, tf.constant(self._padding, keys.dtype))

    def _after_padding(self, *keys: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.constant([self._padding], keys[0].dtype), *keys], 0)


def _shaped_loss(result: Any, inputs: tf.Tensor, reduction: str, probe: Any = 0.0) -> Loss:
    loss = shaped_as(result.loss, inputs, last=True) if reduction == "none" else result.loss
    return Loss(loss, shaped_as(result.positive_counts, inputs, last=True), probe)

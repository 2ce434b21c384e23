"""The losses, on shards.

Every shard offers negatives, and the caller chooses among them. It fetches shared negatives' rows.
Per-example negatives are too many for that, so their shards score them.
"""

import functools
import math
from typing import Any, NamedTuple

import tensorflow as tf

from carls_ops._arguments.conversions import Count, Scalar, Similarity
from carls_ops._backends.backend import (
    UNTRAINED,
    Draw,
    Examples,
    Loss,
    Objective,
    Reading,
    Training,
)
from carls_ops._backends.sharded.shards import Shards, shaped_as
from carls_ops._base.native import kernels, ops
from carls_ops._base.results import SampledLogits, SampledNegatives
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import NegativeSamplerConfig


class _Batch(NamedTuple):
    """A loss's arguments. `listed` is the result of CarlsListPositives."""

    listed: Any
    inputs: tf.Tensor  # A matrix.
    similarity: Similarity
    biased: tuple[Scalar, ...]
    training: Training = UNTRAINED
    initial_values: bool = False

    def reading(self, count: bool = False) -> Reading:
        training = UNTRAINED if self.training.ticket is None else self.training
        return Reading(training, self.initial_values, count, self.biased)


class Losses(Shards):
    def sampled_loss(
        self, examples: Examples, draw: Draw, objective: Objective, training: Training
    ) -> Loss:
        offset = objective.offset_input
        batch = self._batch(examples, draw.num_samples, offset, objective.hardest)
        batch = batch._replace(training=training, initial_values=not draw.inference)
        listed = batch.listed
        offers, chosen = self._draw(listed.keys, listed.starts, draw)
        own_rows = self._listed_rows(batch, objective.hardest)
        sampler = NegativeSamplerConfig.FromString(draw.sampler)
        if sampler.shared:
            rows = self._rows(batch, self._only(chosen.negatives, chosen.trained))
            similarity, temperature = examples.similarity
            result = self._here(
                ops.carls_fetched_loss,
                *(listed.keys, listed.starts, draw.num_samples),
                *(batch.inputs, own_rows, rows, offset, temperature, offers),
                similarity=similarity,
                sampler=draw.sampler,
                fill_masked=False,
                inference=draw.inference,
                **objective.attributes,
            )
        else:
            scores = self._scores_on_shards(batch, chosen)
            result = self._here(
                ops.carls_score_loss,
                *(self._scores(batch, own_rows, listed.examples, listed.sources), scores, offset),
                *(chosen.positive_log_counts, chosen.log_counts),
                *(listed.keys, listed.starts, listed.examples, draw.num_samples, chosen.table_size),
                with_replacement=not sampler.unique,
                **objective.attributes,
            )
        return _shaped_loss(result, examples.inputs, objective.reduction)

    def softmax_loss(self, examples: Examples, reduction: str, training: Training | None) -> Loss:
        """Each shard's other rows stand in the loss as one negative."""
        batch, trains = self._batch(examples, None), training is not None
        batch = batch._replace(training=training or UNTRAINED, initial_values=trains)
        listed, own_rows = batch.listed, self._rows(batch, batch.listed.keys, count=trains)
        log_sums = tf.stack(self._log_sums(batch, trains), 1)
        scores = self._scores(batch, own_rows, listed.examples, listed.sources)
        both = scores if trains else tf.stop_gradient(scores), log_sums
        result = self._here(
            ops.carls_score_loss,
            *(*both, 0.0, *map(tf.zeros_like, both), listed.keys, listed.starts, listed.examples),
            num_samples=1,
            table_size=0,
            objective="softmax",
            reduction=reduction,
        )
        return _shaped_loss(result, examples.inputs, reduction)

    def _log_sums(self, batch: _Batch, trains: bool) -> list[tf.Tensor]:
        """To train, each shard looks all its own keys up, so that no other row leaves it."""
        listed, (similarity, temperature) = batch.listed, batch.similarity
        if not trains:
            inputs = listed.keys, listed.starts, batch.inputs, temperature
            return self.on_each(ops.carls_log_sums, *inputs, similarity=similarity)
        parts, sums = [], []
        for handle, device in zip(self.handles, self.devices, strict=True):
            with tf.device(device):  # A batch without positives touches no row.
                read = functools.partial(self._all_keys, handle)
                none = functools.partial(tf.constant, [], self._key_dtype)
                parts.append(tf.cond(tf.size(listed.sources) > 0, read, none))
        shards = self.handles, self.devices, parts, self._read(parts, batch.reading())
        for handle, device, keys, lookup in zip(*shards, strict=True):
            with tf.device(device):
                rows = batch.training.of_rows(lookup)
                own = batch.inputs, rows, temperature, keys, listed.keys, listed.starts, handle
                sums += [ops.carls_row_log_sums(*own, similarity=similarity, **self._options)]
        return sums

    def _all_keys(self, handle: tf.Tensor) -> tf.Tensor:
        return ops.carls_to_tensors(handle, key_type=self._key_dtype, dim=self._dim).keys

    def sampled_logits(
        self, examples: Examples, draw: Draw, training: Training, with_weights: bool = False
    ) -> tuple[SampledLogits, tf.Tensor]:
        inputs, num_samples = examples.inputs, draw.num_samples
        batch = self._batch(examples, num_samples)._replace(training=training, initial_values=True)
        listed = batch.listed
        _, chosen = self._draw(listed.keys, listed.starts, draw, lay_out=True)
        trained = self._rows(batch, self._only(chosen.negatives, chosen.trained))
        others = self._rows(
            batch._replace(training=UNTRAINED), self._only(chosen.negatives, ~chosen.trained)
        )
        own_rows = self._rows(batch, listed.keys, count=True)
        # A void slot takes the first row.
        rows = tf.concat([tf.zeros([1, self._width]), own_rows, trained + others], 0)
        places = chosen.slots + 1
        places.set_shape([None, num_samples if isinstance(num_samples, int) else None])
        owners = tf.broadcast_to(tf.range(tf.shape(places)[0])[:, None], tf.shape(places))
        unmasked = listed.counts > 0

        def of_unmasked(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
            return tf.where(mask, values, tf.stop_gradient(values))

        scores = of_unmasked(self._scores(batch, rows, owners, places), unmasked[:, None])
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
        logits, *constants = (shaped_as(part, inputs, last=True) for part in results)
        return SampledLogits(logits, *map(tf.stop_gradient, constants)), weights

    def sample_negatives(self, draw: Draw) -> SampledNegatives:
        sampler = NegativeSamplerConfig.FromString(draw.sampler)
        sampler.shared = True
        shared = draw._replace(sampler=sampler.SerializeToString())
        _, chosen = self._draw(tf.constant([], self._key_dtype), [0], shared)
        keys = tf.gather(self._after_padding(chosen.negatives), chosen.slots + 1)
        return SampledNegatives(
            *(tf.reshape(part, [draw.num_samples]) for part in (keys, chosen.log_counts))
        )

    def add_positives(self, examples: Examples, draw: Draw) -> None:
        self.add(self._batch(examples, draw.num_samples).listed.keys)

    def _batch(
        self, examples: Examples, num_samples: Count | None, offset: Scalar = 0.0, hardest: int = 0
    ) -> _Batch:
        positives, inputs, similarity = examples
        sampled = num_samples is not None
        scalars = num_samples if sampled else 1, similarity.temperature, offset
        listed = self._here(
            ops.carls_list_positives, *positives, inputs, *scalars, sampled=sampled, hardest=hardest
        )
        # The number of rows comes from the op, so that its errors come first.
        matrix = tf.reshape(inputs, [tf.size(listed.counts), self._width])
        biased = (similarity.temperature,) * (self._width - self._dim)
        return _Batch(listed, matrix, similarity, biased)

    def _draw(
        self, keys: tf.Tensor, starts: tf.Tensor, draw: Draw, lay_out: bool = False
    ) -> tuple[list[tf.Tensor], Any]:
        """Returns each shard's own draw, and the result of CarlsChoose."""
        inputs = keys, starts, draw.num_samples
        attributes = {"sampler": draw.sampler, "fill_masked": lay_out, "inference": draw.inference}
        offers = self.on_each(ops.carls_offer, *inputs, **attributes)
        return offers, self._here(ops.carls_choose, *inputs, offers, lay_out=lay_out, **attributes)

    def _rows(self, batch: _Batch, keys: tf.Tensor, count: bool = False) -> tf.Tensor:
        return batch.training.of_rows(self.lookup(keys, batch.reading(count)))

    def _listed_rows(self, batch: _Batch, hardest: int) -> tf.Tensor:
        """Reads the positives, and the hardest negatives without counting them."""
        keys, starts = batch.listed.keys, batch.listed.starts
        if hardest == 0:
            return self._rows(batch, keys, count=True)
        ends = tf.repeat(starts[1:], starts[1:] - starts[:-1])
        hard = tf.range(starts[-1]) >= ends - hardest
        own = self._rows(batch, self._only(keys, ~hard), count=True)
        return own + self._rows(batch, self._only(keys, hard))

    def _scores(
        self, batch: _Batch, rows: tf.Tensor, examples: tf.Tensor, places: tf.Tensor
    ) -> tf.Tensor:
        pairs = batch.inputs, rows, batch.similarity.temperature, examples, places
        return self._here(ops.carls_pair_scores, *pairs, [], similarity=batch.similarity.name)

    def _scores_on_shards(self, batch: _Batch, chosen: Any) -> tf.Tensor:
        keys = tf.gather(self._after_padding(chosen.negatives), chosen.slots + 1)
        parts, places = self._route(keys)
        similarity, temperature = batch.similarity
        lookups = self._read(parts, batch.reading())
        scores = []
        for handle, device, lookup, own in zip(
            self.handles, self.devices, lookups, places, strict=True
        ):
            examples = own[:, None] // tf.shape(keys)[1]
            with tf.device(device):
                rows = batch.training.of_rows(lookup)
                pairs = batch.inputs, rows, temperature, examples, tf.range(tf.size(examples))
                scores.append(
                    ops.carls_pair_scores(*pairs, [handle], similarity=similarity, **self._options)
                )
        stitched = self._stitch(keys, scores, places, 1)
        return tf.where(chosen.slots >= 0, stitched[..., 0], -math.inf)

    def _only(self, keys: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        return tf.where(wanted, keys, tf.constant(self._padding, keys.dtype))

    def _after_padding(self, *keys: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.constant([self._padding], keys[0].dtype), *keys], 0)


def _shaped_loss(result: Any, inputs: tf.Tensor, reduction: str) -> Loss:
    loss = shaped_as(result.loss, inputs, last=True) if reduction == "none" else result.loss
    return Loss(loss, shaped_as(result.positive_counts, inputs, last=True))

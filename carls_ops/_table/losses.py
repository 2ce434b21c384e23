"""A table's losses."""

from typing import Any, NamedTuple

import tensorflow as tf

from carls_ops import _arguments, _checks
from carls_ops._arguments import Similarity
from carls_ops._table.base import Base
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import CandidateSamplerConfig

_DOT = Similarity()
_REDUCTIONS = ("mean", "sum", "none")


class SampledLogits(NamedTuple):
    """The slots of a draw. `mask` has an entry for each example, the others one for each slot."""

    logits: tf.Tensor
    labels: tf.Tensor
    keys: tf.Tensor
    mask: tf.Tensor
    log_expected_counts: tf.Tensor


class Losses(Base):
    def sampled_softmax_loss(
        self,
        positive_keys: Any,
        inputs: Any,
        num_samples: int,
        *,
        sampler: CandidateSamplerConfig | None = None,
        reduction: str = "mean",
        similarity: str = "dot",
        temperature: float | tf.Tensor = 1.0,
    ) -> tf.Tensor:
        """Returns the cross entropy of the positives against negatives drawn from the rows.

        Args:
            positive_keys: `[..., P]`, padded or ragged, or `[...]` for one positive each. An
                example without positives adds nothing.
            inputs: `[..., dim]`.
            num_samples: Positives and negatives together, at most 2**20.
            sampler: From `carls.samplers`. By default the config's, else `frequency()`.
            reduction: `"mean"` over the examples with positives, `"sum"`, or `"none"`.
            similarity: A key's score is the `"dot"` product or `"cosine"` of the input and its row.
            temperature: Divides the scores. It may be a variable, which then gets a gradient.
        """
        return self._sampled_loss(
            *("softmax", positive_keys, inputs, num_samples, self._sampler_of(sampler), reduction),
            similarity=Similarity.of(similarity, temperature),
        ).loss

    def sampled_sigmoid_loss(
        self,
        positive_keys: Any,
        inputs: Any,
        num_samples: int,
        *,
        sampler: CandidateSamplerConfig | None = None,
        reduction: str = "mean",
        offset: float | tf.Tensor | None = None,
        correct: bool = True,
        similarity: str = "dot",
        temperature: float | tf.Tensor = 1.0,
    ) -> tf.Tensor:
        """Returns the mean sigmoid cross entropy over an example's slots.

        `sigmoid(score + offset)` then estimates the probability of each label on its own. The other
        arguments are those of `sampled_softmax_loss`.

        Args:
            offset: A scalar added to every logit. By default `-log(max(len(table), 1))`.
            correct: `False` leaves out the correction for sampling and the default offset, which
                is word2vec's objective.
        """
        return self._sampled_loss(
            *("sigmoid", positive_keys, inputs, num_samples, self._sampler_of(sampler), reduction),
            offset=offset,
            similarity=Similarity.of(similarity, temperature),
            correct=_checks.flag("correct", correct),
        ).loss

    def sampled_logits(
        self,
        positive_keys: Any,
        inputs: Any,
        num_samples: int,
        *,
        sampler: CandidateSamplerConfig | None = None,
        similarity: str = "dot",
        temperature: float | tf.Tensor = 1.0,
    ) -> SampledLogits:
        """Returns the slots of a draw, for a loss of your own. Gradients flow through `logits`.

        An example's positives come first. A logit is `score - log_expected_count`. A void slot has
        the padding key and the logit -1e30. The arguments are `sampled_softmax_loss`'s.
        """
        draw = positive_keys, inputs, num_samples, self._sampler_of(sampler)
        return self._sampled_logits(*draw, Similarity.of(similarity, temperature))[0]

    def softmax_loss(
        self,
        positive_keys: Any,
        inputs: Any,
        *,
        reduction: str = "mean",
        similarity: str = "dot",
        temperature: float | tf.Tensor = 1.0,
    ) -> tf.Tensor:
        """Returns the exact softmax loss over all rows, for evaluation. It has no gradient."""
        scoring = Similarity.of(similarity, temperature)
        return self._softmax_loss(positive_keys, inputs, reduction, scoring).loss

    def _examples(self, positive_keys: Any, inputs: Any) -> tuple[tf.Tensor, ...]:
        inputs = self._args.rows("inputs", inputs)
        return *self._args.key_lists("positive_keys", positive_keys, inputs), inputs

    def _softmax_loss(
        self, positive_keys: Any, inputs: Any, reduction: str, similarity: Similarity
    ) -> Any:
        """Returns the op's outputs, `loss` and `positive_counts`."""
        reduction = _checks.choice("reduction", reduction, _REDUCTIONS)
        examples = self._examples(positive_keys, inputs)
        return self._ops.softmax_loss(
            *examples,
            similarity.temperature,
            reduction=reduction,
            similarity=similarity.name,
        )

    def _sampled_loss(
        self,
        objective: str,
        positive_keys: Any,
        inputs: Any,
        num_samples: int,
        sampler: bytes,
        reduction: str,
        similarity: Similarity = _DOT,
        offset: Any = None,
        anchor: tf.Tensor | None = None,
        train: bool = True,
        **attributes: bool,
    ) -> Any:
        """Returns the op's outputs, among them `loss`, `positive_counts` and `probe`."""
        return self._ops.sampled_loss(
            self._anchor_value if anchor is None else anchor,
            *self._examples(positive_keys, inputs),
            _arguments.count("num_samples", num_samples),
            0.0
            if offset is None
            else _arguments.scalar("offset", _arguments.floats("offset", offset)),
            similarity.temperature,
            similarity=similarity.name,
            sampler=sampler,
            objective=objective,
            reduction=_checks.choice("reduction", reduction, _REDUCTIONS),
            train=train and self.trainable,
            has_offset=offset is not None,
            **attributes,
        )

    def _sampled_logits(
        self,
        positive_keys: Any,
        inputs: Any,
        num_samples: int,
        sampler: bytes,
        similarity: Similarity = _DOT,
        with_weights: bool = False,
    ) -> tuple[SampledLogits, tf.Tensor]:
        """Also returns each slot's row, `with_weights`."""
        logits, *constants, weights, _ = self._ops.sampled_logits(
            self._anchor_value,
            *self._examples(positive_keys, inputs),
            _arguments.count("num_samples", num_samples),
            similarity.temperature,
            similarity=similarity.name,
            dim=self.dim,
            sampler=sampler,
            with_weights=with_weights,
            train=self.trainable,
        )
        return SampledLogits(logits, *map(tf.stop_gradient, constants)), weights

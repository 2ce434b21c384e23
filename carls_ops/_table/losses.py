"""The losses, and the draws of their negatives."""

import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments import configs, conversions
from carls_ops._arguments.conversions import Count, KeysLike, NumbersLike, Scalar, Similarity
from carls_ops._backends.backend import Draw, Examples, Objective, Training
from carls_ops._backends.core import Core
from carls_ops._base.results import SampledLogits, SampledNegatives
from carls_ops._table.hardest import Hardest
from carls_ops._training import tickets
from carls_ops._training.forward import BARE, Trainee
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import (
    CandidateSamplerConfig,
    NegativeSamplerConfig,
)


class Losses(Core):
    def sampled_softmax_loss(
        self,
        positive_keys: KeysLike,
        inputs: NumbersLike,
        num_samples: Count,
        *,
        sampler: CandidateSamplerConfig | None = None,
        reduction: str = "mean",
        similarity: str = "dot",
        temperature: Scalar = 1.0,
        hardest: int = 0,
        hardest_recall: float = 1.0,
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
            temperature: Divides the scores, before any biases are added. It may be a variable,
                which then gets a gradient.
            hardest: This many of the slots go to each example's best-scoring keys, which a search
                finds. They count once each, and the drawn negatives estimate the rest.
            hardest_recall: That search's `recall`. Below 1 it is faster on a large table and the
                estimate stays unbiased, but training no longer repeats bit for bit.
        """
        examples = self._examples(positive_keys, inputs, Similarity.of(similarity, temperature))
        reduction = _checks.choice("reduction", reduction, conversions.REDUCTIONS)
        draw = self._draw(num_samples, sampler)
        mined = Hardest(hardest, hardest_recall).checked(draw.num_samples)
        examples = mined.appended(examples, self._backend, self._args)
        objective = Objective("softmax", reduction, hardest=mined.keys)
        return self._backend.sampled_loss(examples, draw, objective, self._training(examples)).loss

    def sampled_sigmoid_loss(
        self,
        positive_keys: KeysLike,
        inputs: NumbersLike,
        num_samples: Count,
        *,
        sampler: CandidateSamplerConfig | None = None,
        reduction: str = "mean",
        offset: Scalar | None = None,
        correct: bool = True,
        similarity: str = "dot",
        temperature: Scalar = 1.0,
    ) -> tf.Tensor:
        """Returns the mean sigmoid cross entropy over an example's slots.

        `sigmoid(score + offset)` then estimates the probability of each label on its own. The other
        arguments are those of `sampled_softmax_loss`.

        Args:
            offset: A scalar added to every logit. By default `-log(max(len(table), 1))`.
            correct: `False` leaves out the correction for sampling and the default offset, which
                is word2vec's objective.
        """
        examples = self._examples(positive_keys, inputs, Similarity.of(similarity, temperature))
        if offset is not None:
            offset = conversions.scalar("offset", conversions.floats("offset", offset))
        reduction = _checks.choice("reduction", reduction, conversions.REDUCTIONS)
        objective = Objective("sigmoid", reduction, offset, _checks.flag("correct", correct))
        draw = self._draw(num_samples, sampler)
        return self._backend.sampled_loss(examples, draw, objective, self._training(examples)).loss

    def sampled_logits(
        self,
        positive_keys: KeysLike,
        inputs: NumbersLike,
        num_samples: Count,
        *,
        sampler: CandidateSamplerConfig | None = None,
        similarity: str = "dot",
        temperature: Scalar = 1.0,
    ) -> SampledLogits:
        """Returns the slots of a draw, for a loss of your own. Gradients flow through `logits`.

        An example's positives come first. A logit is `score - log_expected_count`. A void slot has
        the padding key and the logit -1e30. The arguments are `sampled_softmax_loss`'s.
        """
        examples = self._examples(positive_keys, inputs, Similarity.of(similarity, temperature))
        draw = self._draw(num_samples, sampler)
        return self._backend.sampled_logits(examples, draw, self._training(examples))[0]

    def softmax_loss(
        self,
        positive_keys: KeysLike,
        inputs: NumbersLike,
        *,
        reduction: str = "mean",
        similarity: str = "dot",
        temperature: Scalar = 1.0,
        training: bool | None = None,
    ) -> tf.Tensor:
        """Returns the exact softmax loss over all rows. It never holds a batch's worth of scores.

        The other arguments are those of `sampled_softmax_loss`.

        Args:
            training: With `True`, the gradient reaches the inputs and every row, and the positives
                are counted and get rows. With `False` there is no gradient. By default it is
                `True` while a tape records, and else `False`.
        """
        examples = self._examples(positive_keys, inputs, Similarity.of(similarity, temperature))
        reduction = _checks.choice("reduction", reduction, conversions.REDUCTIONS)
        if training is not None and not _checks.flag("training", training):
            return self._backend.softmax_loss(examples, reduction, None).loss
        own, backend = self._training(examples), self._backend
        if training is not None or tickets.is_recorded():
            return backend.softmax_loss(examples, reduction, own).loss
        if own.ticket is None:
            return backend.softmax_loss(examples, reduction, None).loss
        # Only a call of this function can tell. The loss that is not wanted gets no positives, and
        # so reads no row: TensorFlow cannot differentiate a tf.cond that holds strings.
        recorded, lists = tickets.has(own.ticket, tickets.RECORDED), examples.positives
        keys = tf.where(recorded, lists.keys, tf.constant(self.padding_key, self.key_dtype))
        masked = examples._replace(positives=lists._replace(keys=keys))
        trained = backend.softmax_loss(masked, reduction, own).loss
        plain = tf.cond(
            recorded,
            lambda: tf.zeros_like(trained),
            lambda: backend.softmax_loss(examples, reduction, None).loss,
        )
        return trained + tf.stop_gradient(plain)

    def _examples(
        self, positive_keys: KeysLike, inputs: NumbersLike, similarity: Similarity
    ) -> Examples:
        inputs = self._args.rows("inputs", inputs)
        positives = self._args.key_lists("positive_keys", positive_keys, inputs)
        if self._args.bias:
            inputs = tf.concat([inputs, tf.ones_like(inputs[..., :1])], -1)
        return Examples(positives, inputs, similarity)

    def _training(self, examples: Examples, trainee: Trainee = BARE) -> Training:
        return trainee.of([self], examples.similarity.name, examples.inputs)

    def _draw(self, num_samples: Count, sampler: CandidateSamplerConfig | None) -> Draw:
        return Draw(conversions.count("num_samples", num_samples), self._sampler_of(sampler))

    def _sampler_of(self, sampler: CandidateSamplerConfig | None) -> bytes:
        return self._sampler if sampler is None else configs.serialize_sampler(sampler)

    def sample_negatives(
        self, n: Count, *, sampler: CandidateSamplerConfig | None = None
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
        draw = Draw(conversions.count("n", n), self._sampler_of(sampler))
        return self._backend.sample_negatives(draw)

    def log_expected_counts(
        self, keys: KeysLike, n: Count, *, sampler: CandidateSamplerConfig | None = None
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
        draws = tf.cast(conversions.checked_count("n", n), tf.float64)

        def compute(flat: tf.Tensor) -> tf.Tensor:
            weights, total = self._backend.weigh(flat, serialized)
            drawable = tf.not_equal(flat, self.padding_key) & (total > 0)
            counts = tf.where(drawable, draws * weights / total, tf.ones_like(total))
            return tf.cast(tf.math.log(counts), tf.float32)

        return self._map_keys(compute, keys)

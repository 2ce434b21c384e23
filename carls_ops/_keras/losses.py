"""The layers that compute a loss, and their ranking metrics."""

import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments import configs, conversions
from carls_ops._arguments.conversions import KeysLike, NumbersLike
from carls_ops._backends.backend import UNTRAINED, Draw, Examples, Loss, Objective, Training
from carls_ops._base import internals
from carls_ops._base.native import kernels
from carls_ops._keras import key_casts
from carls_ops._keras.base import TrainingLayer, register
from carls_ops._models import ranks
from carls_ops._table.hardest import Hardest
from carls_ops._table.table import Table
from carls_ops._training import tickets
from carls_ops._training.forward import Trainee
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import CandidateSamplerConfig


class Ranking(keras.metrics.Mean):
    """The weighted mean of one of `ranks.MEASURES` over an example's best `k` keys.

    It is computed at inference alone, and elsewhere reports nothing in place of a zero.
    """

    def __init__(self, measure: str, k: int) -> None:
        self.measure, self.k = measure, k
        self.plain_name = f"{measure}_at_{k}"
        super().__init__(name=self.plain_name, dtype="float32")
        # Whether the step that is being traced updates it.
        self.traced = False

    def result(self) -> Any:
        measured = bool(self.count.value != 0) if tf.executing_eagerly() else self.traced
        return super().result() if measured else {}


@dataclasses.dataclass(eq=False)
class Added:
    """What one call of a loss layer has added to the model's loss."""

    loss: tf.Tensor
    # The layer's result, and the same as one dense tensor.
    result: tf.Tensor | tf.RaggedTensor
    losses: tf.Tensor
    positive_counts: tf.Tensor
    has_weights: bool


class LossLayer(TrainingLayer):
    def __init__(
        self,
        table: Table,
        num_samples: int | None,
        sampler: CandidateSamplerConfig | None,
        cutoffs: Sequence[Sequence[int]],
        similarity: str,
        temperature: float,
        loss_weight: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(table, **kwargs)
        self.loss_weight = _checks.number("loss_weight", loss_weight)
        kernels.check_finite("loss_weight", self.loss_weight)
        self.num_samples = None if num_samples is None else _checked_samples(num_samples)
        self.similarity = _checks.choice("similarity", similarity, conversions.SIMILARITIES)
        self.temperature = _checks.number("temperature", temperature)
        kernels.check_positive("temperature", self.temperature)
        self._sampler = table._sampler_of(sampler)
        self._given_sampler = sampler and configs.to_text(sampler)
        # Keras's weight files know the metrics by this attribute's name, and by their order.
        self._recalls = [
            Ranking(measure, k)
            for measure, given in zip(ranks.MEASURES, cutoffs, strict=True)
            for k in ranks.cutoffs(f"{measure}_at", given)
        ]
        self._calls = SimpleNamespace(added=[])  # Hidden from Keras's tracking.

    @property
    def recall_at(self) -> tuple[int, ...]:
        return self._cutoffs("recall")

    @property
    def ndcg_at(self) -> tuple[int, ...]:
        return self._cutoffs("ndcg")

    @property
    def mrr_at(self) -> tuple[int, ...]:
        return self._cutoffs("mrr")

    def _cutoffs(self, measure: str) -> tuple[int, ...]:
        return tuple(metric.k for metric in self._recalls if metric.measure == measure)

    def call(
        self,
        inputs: NumbersLike,
        positive_keys: KeysLike,
        sample_weight: NumbersLike | None = None,
        exclude: KeysLike | None = None,
        training: bool | None = None,
        inputs_mask: tf.Tensor | None = None,
    ) -> tf.Tensor | tf.RaggedTensor:
        training = self._mode(training)
        positive_keys = self.table._args.keys("positive_keys", positive_keys)
        if exclude is not None and self._recalls:
            exclude = self.table._args.keys("exclude", exclude)
        if isinstance(inputs, tf.RaggedTensor):
            keys, weights, excluded = (
                _strip_rows(inputs, part) for part in (positive_keys, sample_weight, exclude)
            )
            losses = inputs.with_values(self.call(inputs.values, keys, weights, excluded, training))
            self._calls.added[-1].result = losses
            return losses
        inputs = self.table._args.rows("inputs", inputs)
        positives = self.table._args.key_matrix("positive_keys", positive_keys, inputs)
        if inputs_mask is not None:
            padding = tf.constant(self.table.padding_key, positives.dtype)
            positives = tf.where(inputs_mask[..., None], positives, padding)
        weights = _weights(sample_weight, inputs)

        inference = training is False
        scoring = conversions.Similarity(self.similarity, self.temperature)
        examples, own = self.table._examples(positives, inputs, scoring), UNTRAINED
        if not inference:
            own = self.table._training(examples, Trainee(self._own_anchor))
        losses, positive_counts = self._losses_of(examples, own, inference)
        positive_counts = tf.stop_gradient(positive_counts)
        for metric in self._recalls:
            metric.traced = inference
        if inference and self._recalls:
            self._rank(inputs, positives, positive_counts > 0, weights, exclude)
        if sample_weight is not None:
            losses *= tf.where(positive_counts > 0, weights, 0.0)
        loss = self._mean(losses, positive_counts, self.loss_weight)
        added = Added(loss, losses, losses, positive_counts, sample_weight is not None)
        self._calls.added = [*self._added_losses(), added]
        self.add_loss(loss)
        return losses

    def _rank(
        self, inputs: tf.Tensor, positives: tf.Tensor, kept: tf.Tensor, weights: Any, exclude: Any
    ) -> None:
        """Updates the metrics from the `kept` examples. `positives` is `[..., P]`."""
        table = self.table
        queries = tf.where(kept[..., None], inputs, 0.0)  # A masked example's may be anything.
        most = ranks.depth(max(metric.k for metric in self._recalls), tf.shape(positives)[-1])
        best = table.top_k(
            queries, most, similarity=self.similarity, exclude=exclude, fallback=None
        )
        lists = table._args.listed(conversions.KeyLists.padded(positives), best.keys)
        keys, scores = (tf.reshape(part, [-1, tf.shape(part)[-1]]) for part in best)
        hits = ranks.hits(keys, scores, lists, table.padding_key)
        weights = tf.reshape(tf.where(kept, weights, 0.0), [-1])
        for metric in self._recalls:
            metric.update_state(hits.measure(metric.measure, metric.k), weights)

    def _mean(self, losses: tf.Tensor, positive_counts: tf.Tensor, factor: Any) -> tf.Tensor:
        zero = tickets.probe(self._own_anchor)
        if isinstance(factor, int | float) and factor == 0:
            return zero  # Even a gradient of zeros would count the keys, and give them rows.
        examples = tf.reduce_sum(tf.sign(positive_counts))
        return factor * tf.reduce_sum(losses) / tf.maximum(examples, 1.0) + zero

    def _added_losses(self) -> list[Added]:
        """Returns those that are still among the model's `losses`."""
        current = set(map(id, internals.added_losses(self)))
        return [added for added in self._calls.added if id(added.loss) in current]

    def _weigh(self, added: Added, sample_weight: Any, factor: Any) -> None:
        """Replaces what a call has added by the same under the weights that Keras was given."""
        losses = added.losses
        if sample_weight is not None:
            losses *= tf.where(added.positive_counts > 0, _of_batch(sample_weight, added), 0.0)
        listed = internals.added_losses(self)
        place = next(at for at, loss in enumerate(listed) if loss is added.loss)
        added.loss = self._mean(losses, added.positive_counts, factor * self.loss_weight)
        listed[place] = added.loss

    def _losses_of(self, examples: Examples, training: Training, inference: bool) -> Loss:
        raise NotImplementedError

    def compute_output_spec(
        self,
        inputs: keras.KerasTensor,
        positive_keys: keras.KerasTensor,
        sample_weight: keras.KerasTensor | None = None,
        exclude: keras.KerasTensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> keras.KerasTensor:
        key_casts.mark([positive_keys, exclude], self.table.padding_key)
        self.table._args.check_rows("inputs", tf.TensorShape(inputs.shape))
        return keras.KerasTensor(
            inputs.shape[:-1], "float32", ragged=getattr(inputs, "ragged", False)
        )

    def get_config(self) -> dict[str, Any]:
        cutoffs = {f"{measure}_at": list(self._cutoffs(measure)) for measure in ranks.MEASURES}
        plain = self._config_of("num_samples", "similarity", "temperature", "loss_weight")
        return super().get_config() | plain | cutoffs | {"sampler": self._given_sampler}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        sampler = config["sampler"] and configs.from_text(CandidateSamplerConfig, config["sampler"])
        return super().from_config({**config, "sampler": sampler})


@register
class SampledSoftmax(LossLayer):
    """`Table.sampled_softmax_loss` as a layer. With `training=False` the loss is the exact one.

    Call it as `layer(inputs, positive_keys, sample_weight=None, exclude=None)`. It returns each
    example's weight times its loss, and adds their mean over the unmasked examples to the model's
    loss. Weights have the shape of `inputs` less its last axis.

    >>> user = keras.Input([], dtype="string", name="user")
    >>> item = keras.Input([], dtype="string", name="item")
    >>> query = carls.layers.DynamicEmbedding(carls.Table(8, seed=0))(user)
    >>> loss = carls.layers.SampledSoftmax(carls.Table(8, seed=1), 16, recall_at=[1])(query, item)
    >>> model = keras.Model({"user": user, "item": item}, loss)
    >>> model.compile()
    >>> data = {"user": tf.constant(["ada", "bo"]), "item": tf.constant(["tea", "jam"])}
    >>> _ = model.fit(data, epochs=10, verbose=0)
    >>> model.evaluate(data, verbose=0, return_dict=True)["recall_at_1"]
    1.0

    Args:
        table: The rows that are scored.
        num_samples: Positives and negatives together. With `None` it trains on the exact loss.
        sampler: From `carls.samplers`. By default the table's.
        recall_at: For each `K`, a metric `recall_at_K`. It is updated with `training=False`, and
            leaves the keys of `exclude` out of the ranking. If two layers of a model have the same
            `K`, each puts its name in front: `movies_recall_at_K`.
        ndcg_at: The same for `ndcg_at_K`.
        mrr_at: The same for `mrr_at_K`, the mean reciprocal rank of the first hit.
        similarity: `"dot"` or `"cosine"`, for the loss and the metrics.
        temperature: A number that divides the scores.
        loss_weight: Multiplies what the layer adds to the model's loss, but not its result.
        hardest: As in `Table.sampled_softmax_loss`.
        hardest_recall: The same.
    """

    def __init__(
        self,
        table: Table,
        num_samples: int | None,
        *,
        sampler: CandidateSamplerConfig | None = None,
        recall_at: Sequence[int] = (),
        ndcg_at: Sequence[int] = (),
        mrr_at: Sequence[int] = (),
        similarity: str = "dot",
        temperature: float = 1.0,
        loss_weight: float = 1.0,
        hardest: int = 0,
        hardest_recall: float = 1.0,
        **kwargs: Any,
    ) -> None:
        if num_samples is None and sampler is not None:
            raise ValueError("A sampler is given, but with num_samples=None nothing is drawn.")
        cutoffs = recall_at, ndcg_at, mrr_at
        super().__init__(
            table, num_samples, sampler, cutoffs, similarity, temperature, loss_weight, **kwargs
        )
        mined = Hardest(hardest, hardest_recall).checked(self.num_samples)
        self.hardest, self.hardest_recall = mined

    def _losses_of(self, examples: Examples, training: Training, inference: bool) -> Loss:
        backend = self.table._backend
        if inference or self.num_samples is None:
            return backend.softmax_loss(examples, "none", None if inference else training)
        mined = Hardest(self.hardest, self.hardest_recall)
        examples = mined.appended(examples, backend, self.table._args)
        draw = Draw(self.num_samples, self._sampler)
        objective = Objective("softmax", "none", hardest=self.hardest)
        return backend.sampled_loss(examples, draw, objective, training)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._config_of("hardest", "hardest_recall")


@register
class SampledSigmoid(LossLayer):
    """`Table.sampled_sigmoid_loss` as a layer, called as `SampledSoftmax` is.

    With `training=False` it still samples, from a stream that leaves training unaffected.

    >>> layer = carls.layers.SampledSigmoid(carls.Table(2), 4, offset=0.0)
    >>> losses = layer(tf.zeros([1, 2]), tf.constant([["tea", "jam"]]))
    >>> round(float(losses[0]), 3)  # Two of four slots are filled, each with a loss of log 2.
    0.347

    Args:
        offset: A number added to every logit. By default `-log(max(len(table), 1))`.
        correct: `False` leaves out the correction for sampling and the default offset.
    """

    def __init__(
        self,
        table: Table,
        num_samples: int,
        *,
        sampler: CandidateSamplerConfig | None = None,
        recall_at: Sequence[int] = (),
        ndcg_at: Sequence[int] = (),
        mrr_at: Sequence[int] = (),
        offset: float | None = None,
        correct: bool = True,
        similarity: str = "dot",
        temperature: float = 1.0,
        loss_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        cutoffs = recall_at, ndcg_at, mrr_at
        num_samples = _checked_samples(num_samples)
        super().__init__(
            table, num_samples, sampler, cutoffs, similarity, temperature, loss_weight, **kwargs
        )
        self.offset = None if offset is None else _checks.number("offset", offset)
        self.correct = _checks.flag("correct", correct)

    def _losses_of(self, examples: Examples, training: Training, inference: bool) -> Loss:
        draw = Draw(self.num_samples, self._sampler, inference)
        objective = Objective("sigmoid", "none", self.offset, self.correct)
        return self.table._backend.sampled_loss(examples, draw, objective, training)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._config_of("offset", "correct")


def _checked_samples(num_samples: int) -> int:
    return _checks.integer("num_samples", num_samples, 1, kernels.MAX_COUNT)


def _weights(sample_weight: Any, inputs: tf.Tensor) -> tf.Tensor:
    if sample_weight is None:
        return tf.constant(1.0)
    weights = conversions.floats("sample_weight", sample_weight)
    if not weights.shape.is_compatible_with(inputs.shape[:-1]):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but for inputs of shape {inputs.shape} it "
            f"must have shape {inputs.shape[:-1]}."
        )
    return weights


def _of_batch(sample_weight: Any, added: Added) -> tf.Tensor:
    """Returns Keras's weights, of each example or of each place in it, to multiply losses by."""
    weights, result = tf.cast(sample_weight, tf.float32), added.result
    if isinstance(weights, tf.RaggedTensor):
        return weights.flat_values
    if weights.shape.rank == result.shape.rank + 1:
        weights = tf.squeeze(weights, -1)
    spread = weights[(..., *[None] * (result.shape.rank - weights.shape.rank))]
    if isinstance(result, tf.RaggedTensor):
        return (tf.ones_like(result) * spread).flat_values
    return spread


def _strip_rows(inputs: tf.RaggedTensor, argument: Any) -> Any:
    """Returns the values of an argument that has the same ragged rows as `inputs`."""
    if argument is None:
        return None
    _checks.instance("An argument beside ragged inputs", argument, tf.RaggedTensor)
    message = "inputs and the other arguments must have rows of the same lengths."
    splits = [tf.cast(tensor.row_splits, tf.int64) for tensor in (inputs, argument)]
    tf.debugging.assert_equal(*splits, message=message)
    return argument.values

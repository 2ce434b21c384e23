"""The backend of a table that is in one piece, in this process or on a server."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from carls_ops._arguments.conversions import Arguments, Count, KeyLists
from carls_ops._backends import backend
from carls_ops._backends.backend import Draw, Examples, Loss, Search, Training
from carls_ops._backends.resource import LocalResource, RemoteResource
from carls_ops._base import strategies
from carls_ops._base.eager import without_autograph
from carls_ops._base.native import ops
from carls_ops._base.results import SampledLogits, SampledNegatives, SampleResult, TopKResult

T = TypeVar("T")


@without_autograph
class SingleBackend:
    def __init__(
        self,
        resource: LocalResource | RemoteResource,
        arguments: Arguments,
        workers: tf.distribute.Strategy | None = None,
    ) -> None:
        self._resource = resource
        self._args = arguments
        self._workers = workers

    def _run(self, op: Callable[..., T], *inputs: Any, **attributes: Any) -> T:
        handle = self._resource.resource_handle
        strategies.meet()
        if op in (ops.carls_apply_gradients, ops.carls_gradient_norm):  # They need the whole step.
            strategies.share_gradients(handle, self._workers)
        result = op(handle, *inputs, **attributes)
        strategies.meet()
        return result

    @property
    def handles(self) -> list[tf.Tensor]:
        return [self._resource.resource_handle]

    def stats(self) -> backend.Stats:
        return backend.Stats(*self._run(ops.carls_stats_v2))

    def lookup(self, keys: tf.Tensor, reading: backend.Reading) -> tf.Tensor:
        attributes = {"dim": self._args.dim, "table_id": self._resource.id}
        return self._run(ops.carls_lookup, keys=keys, **attributes, **reading.op_arguments).values

    def counts(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self._run(ops.carls_counts, keys)

    def slots(self, keys: tf.Tensor) -> tf.Tensor:
        return self._run(ops.carls_slots, keys)

    def to_tensors(self) -> tuple[tf.Tensor, tf.Tensor]:
        return self._run(ops.carls_to_tensors, key_type=self._args.key_dtype, dim=self._args.dim)

    def contents(self, most: int = 0, with_tags: bool = False) -> backend.Contents:
        attributes = {"key_type": self._args.key_dtype, "dim": self._args.dim}
        found = self._run(ops.carls_contents, most, with_tags=with_tags, **attributes)
        return backend.Contents.of(found)

    def stored_rows(self, keys: tf.Tensor) -> tf.Tensor:
        return self._run(ops.carls_stored_rows, keys, dim=self._args.dim)

    def add(self, keys: tf.Tensor) -> None:
        self._run(ops.carls_add, keys)

    def assign(self, assignment: backend.Assignment) -> None:
        self._run(ops.carls_assign, *assignment)

    def remove(self, keys: tf.Tensor) -> None:
        self._run(ops.carls_remove, keys)

    def last_seen(self, keys: tf.Tensor) -> tf.Tensor:
        return self._run(ops.carls_last_seen, keys)

    def set_clock(self, value: Count) -> None:
        self._run(ops.carls_set_clock, value)

    def prune(self, before: Count, min_count: Count) -> tf.Tensor:
        return self._run(ops.carls_prune, before, min_count)

    def scale_counts(self, factor: tf.Tensor) -> None:
        self._run(ops.carls_scale_counts, factor)

    def sampled_loss(
        self, examples: Examples, draw: Draw, objective: backend.Objective, training: Training
    ) -> Loss:
        result = self._run(
            ops.carls_sampled_loss,
            offset=objective.offset_input,
            inference=draw.inference,
            **objective.attributes,
            **self._of_draw(examples, draw, training),
        )
        return Loss(result.loss, result.positive_counts)

    def sampled_logits(
        self, examples: Examples, draw: Draw, training: Training, with_weights: bool
    ) -> tuple[SampledLogits, tf.Tensor]:
        *slots, weights, _ = self._run(
            ops.carls_sampled_logits,
            dim=self._args.dim,
            with_weights=with_weights,
            **self._of_draw(examples, draw, training),
        )
        return SampledLogits(*slots), weights

    def _of_draw(self, examples: Examples, draw: Draw, training: Training) -> dict[str, Any]:
        return {
            **examples.op_arguments,
            **training.op_arguments,
            "num_samples": draw.num_samples,
            "sampler": draw.sampler,
            "table_id": self._resource.id,
        }

    def softmax_loss(self, examples: Examples, reduction: str) -> Loss:
        result = self._run(ops.carls_softmax_loss, reduction=reduction, **examples.op_arguments)
        return Loss(*result)

    def trained_softmax_loss(self, examples: Examples, reduction: str, training: Training) -> Loss:
        result = self._run(
            ops.carls_trained_softmax_loss,
            reduction=reduction,
            table_id=self._resource.id,
            **examples.op_arguments,
            **training.op_arguments,
        )
        return Loss(result.loss, result.positive_counts)

    def add_positives(self, examples: Examples, draw: Draw) -> None:
        self._run(ops.carls_add_positives, *examples.positives, examples.inputs, draw.num_samples)

    def sample_negatives(self, draw: Draw) -> SampledNegatives:
        attributes = {"key_type": self._args.key_dtype, "sampler": draw.sampler}
        drawn = self._run(ops.carls_sample_negatives, draw.num_samples, **attributes)
        return SampledNegatives(*drawn)

    def weigh(self, keys: tf.Tensor, sampler: bytes) -> tuple[tf.Tensor, tf.Tensor]:
        return self._run(ops.carls_weigh, keys, sampler=sampler)

    def top_k(self, search: Search) -> TopKResult:
        arguments = search.top_k_arguments(self._args.key_dtype)
        found = self._run(ops.carls_search, reads_own="own" in search.filters, **arguments)
        return TopKResult(found.keys, found.scores)

    def sample(self, search: Search) -> SampleResult:
        drawn = self._run(ops.carls_sample, **search.sample_arguments(self._args.key_dtype))
        return SampleResult(drawn.keys, drawn.log_probs)

    def score(self, inputs: tf.Tensor, keys: KeyLists, similarity: str) -> tf.Tensor:
        return self._run(ops.carls_score, inputs, *keys, similarity=similarity)

    def most_common(self, n: Count) -> tuple[tf.Tensor, tf.Tensor]:
        return self._run(ops.carls_most_common, n, key_type=self._args.key_dtype)

    def build_index(self) -> None:
        self._run(ops.carls_build_index)

    def tag(self, keys: tf.Tensor, tags: KeyLists) -> tf.Tensor:
        return self._run(ops.carls_change_tags, keys, *tags, change="add", reports=1)[0]

    def untag(self, keys: tf.Tensor, tags: KeyLists, change: str) -> None:
        self._run(ops.carls_change_tags, keys, *tags, change=change)

    def tags(self, keys: tf.Tensor) -> tf.RaggedTensor:
        return tf.RaggedTensor.from_row_splits(*self._run(ops.carls_tags, keys), validate=False)

    def flush(self) -> None:
        self._run(ops.carls_flush)

    def apply_gradients(self, scale: tf.Tensor) -> None:
        self._run(ops.carls_apply_gradients, scale)

    def gradient_norm(self) -> tf.Tensor:
        return self._run(ops.carls_gradient_norm)

    def rate_factor(self) -> tf.Tensor:
        return self._run(ops.carls_rate_factor)

    def set_learning_rate(self, rate: tf.Tensor) -> None:
        self._run(ops.carls_set_learning_rate, rate)

    def take_report(self, want_next: bool) -> backend.StepReport:
        return backend.StepReport(*self._run(ops.carls_exchange_report, want_next))

    def save(self, path: tf.Tensor) -> None:
        self._run(ops.carls_save, path)

    def snapshot(self) -> tf.Tensor:
        return self._run(ops.carls_snapshot)

    def restore(self, source: tf.Tensor, optimizer_state: bool) -> None:
        self._run(ops.carls_restore, source, optimizer_state=optimizer_state)

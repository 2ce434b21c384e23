"""What `Table` asks of its rows, once it has checked and converted its arguments."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from carls_ops._arguments import bagging
from carls_ops._arguments.bagging import Bags, Flat
from carls_ops._arguments.conversions import Arguments, Count, KeyLists, Scalar, Similarity
from carls_ops._backends.resource import Handle
from carls_ops._base import strategies
from carls_ops._base.native import ops
from carls_ops._base.results import SampledLogits, SampledNegatives, SampleResult, TopKResult

T = TypeVar("T")


class Examples(NamedTuple):
    """A loss's batch, and how it is scored."""

    positives: KeyLists
    inputs: tf.Tensor  # For a table with biases, each ends in a 1.
    similarity: Similarity

    @property
    def op_arguments(self) -> dict[str, Any]:
        return {
            "positive_keys": self.positives.keys,
            "positive_splits": self.positives.splits,
            "inputs": self.inputs,
            "temperature": self.similarity.temperature,
            "similarity": self.similarity.name,
        }


class Draw(NamedTuple):
    """Which negatives a loss takes."""

    num_samples: Count
    sampler: bytes  # A serialized NegativeSamplerConfig.
    # Whether to leave the random numbers of training alone.
    inference: bool = False


class Objective(NamedTuple):
    """Which sampled loss. `offset` and the two flags are for the sigmoid alone."""

    objective: str
    reduction: str
    offset: Scalar | None = None
    correct: bool = True
    divide_labels: bool = False
    # So many entries at the end of each list of positives are the example's hardest negatives.
    hardest: int = 0

    @property
    def offset_input(self) -> Scalar:
        return 0.0 if self.offset is None else self.offset

    @property
    def attributes(self) -> dict[str, str | int]:
        """Those that the ops of a sampled loss have in common."""
        attributes = self._asdict()
        attributes["has_offset"] = attributes.pop("offset") is not None
        return attributes


class Training(NamedTuple):
    """A tape records what depends on `anchor`. With a ticket, the gradient may train rows."""

    anchor: Scalar
    # An entry for each of `tables`, which are ids. See `_training/tickets.py`.
    ticket: tf.Tensor | None = None
    tables: tuple[int, ...] = ()

    @property
    def tickets(self) -> list[tf.Tensor]:
        """An op's input `ticket`."""
        return [] if self.ticket is None else [self.ticket]

    @property
    def op_arguments(self) -> dict[str, Any]:
        return {"anchor": self.anchor, "train": self.ticket is not None, "ticket": self.tickets}

    def of_rows(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(rows) if self.ticket is None else rows

    def of_only(self, tables: Sequence[object]) -> "Training":
        """Returns that of a lookup in some of the tables."""
        wanted = tuple(id(table) for table in tables if id(table) in self.tables)
        if not wanted:
            return UNTRAINED
        if wanted == self.tables:
            return self
        places = [self.tables.index(table) for table in wanted]
        return Training(self.anchor, tf.gather(self.ticket, places), wanted)


UNTRAINED = Training(0.0)


class Reading(NamedTuple):
    """How a lookup reads unknown keys, and what its gradient does."""

    training: Training
    # With `None`, only in the calls that a tape records. That needs a ticket.
    initial_values: bool | None
    counted: bool = True
    # With a loss's temperature here, each row ends in its bias. Not for features.
    biased: tuple[Scalar, ...] = ()

    @property
    def op_arguments(self) -> dict[str, Any]:
        unknown = {True: "initial_value", False: "mean", None: "by_ticket"}[self.initial_values]
        anchor, ticket = self.training.anchor, self.training.tickets
        return {"anchor": anchor, "ticket": ticket, "unknown": unknown, "count": self.counted}

    def of_only(self, tables: Sequence[object]) -> "Reading":
        return self._replace(training=self.training.of_only(tables))


class Search(NamedTuple):
    """What `top_k` and `sample` are asked."""

    inputs: tf.Tensor
    k: Count
    similarity: Similarity
    # By their names in CarlsSearch. `sample` takes only "exclude". With "own", the queries are
    # those keys' rows, and `inputs` only gives their shape.
    filters: Mapping[str, KeyLists]
    recall: Scalar = 1.0
    popular: bool = False
    # In place of the temperature that a table with biases remembers.
    loss_temperature: tuple[Scalar, ...] = ()

    def top_k_arguments(self, key_dtype: tf.DType) -> dict[str, Any]:
        """For CarlsSearch."""
        return {
            "inputs": self.inputs,
            "k": self.k,
            "recall": self.recall,
            "filters": [tensor for lists in self.filters.values() for tensor in lists],
            "filter_names": list(self.filters),
            "loss_temperature": self.loss_temperature,
            "key_type": key_dtype,
            "similarity": self.similarity.name,
            "popular": self.popular,
        }

    def sample_arguments(self, key_dtype: tf.DType) -> dict[str, Any]:
        """For CarlsSample."""
        keys, splits = self.filters.get("exclude") or (tf.constant([], key_dtype), [])
        return {
            "inputs": self.inputs,
            "n": self.k,
            "temperature": self.similarity.temperature,
            "similarity": self.similarity.name,
            "exclude": keys,
            "exclude_splits": splits,
            "has_exclude": "exclude" in self.filters,
        }


class Assignment(NamedTuple):
    """`counts` and `state` may be empty. `state` is the optimizer's, from `first_state` on."""

    keys: tf.Tensor
    values: tf.Tensor
    counts: tf.Tensor
    state: tf.Tensor
    first_state: int
    biased: bool  # Whether each row of `values` ends in its bias.


class Contents(NamedTuple):
    """Rows, which end in any bias, and the table's similarity, as they were at one instant."""

    cosine: tf.Tensor
    temperature: tf.Tensor
    keys: tf.Tensor
    values: tf.Tensor
    counts: tf.Tensor
    tags: tf.RaggedTensor | None = None


class Loss(NamedTuple):
    loss: tf.Tensor
    positive_counts: tf.Tensor


class Stats(NamedTuple):
    rows: tf.Tensor
    step: tf.Tensor
    seed: tf.Tensor
    bytes: tf.Tensor
    admissions: tf.Tensor
    evictions: tf.Tensor
    learning_rate: tf.Tensor
    index_bytes: tf.Tensor
    search_recall: tf.Tensor
    clock: tf.Tensor
    turned_away: tf.Tensor
    disk_error: tf.Tensor
    shard_rows: tf.Tensor | None = None


class Backend:
    """Runs the ops of a table in one piece. Shards and exports override what differs.

    `Table` passes an op that needs no method here to `on_each` or `by_key`. Where a method has no
    docstring, `Table`'s of that name describes it.
    """

    # Whether a gradient or a write can reach the rows.
    is_live = True
    # What a shard may send in one tensor, or -1 for any size.
    _most_bytes = -1

    def __init__(
        self,
        arguments: Arguments,
        resources: Sequence[Handle] = (),
        workers: tf.distribute.Strategy | None = None,
    ) -> None:
        self._dim, self._key_dtype = arguments.dim, arguments.key_dtype
        self._padding, self._width = arguments.padding_key, arguments.dim + arguments.bias
        self._resources, self._workers = resources, workers

    @property
    def is_whole(self) -> bool:
        """Whether one op can reach all rows, in this process or on a server."""
        return type(self) is Backend

    @property
    def resources(self) -> Sequence[Handle]:
        """That of each shard, or of the whole."""
        return self._resources

    @property
    def handles(self) -> list[tf.Tensor]:
        return [resource.resource_handle for resource in self.resources]

    @property
    def _table_id(self) -> str:
        return self.resources[0].id

    def _run(self, op: Callable[..., T], *inputs: Any, **attributes: Any) -> T:
        """Runs an op that needs the whole table."""
        (resource,) = self.resources
        strategies.meet()
        if op in (ops.carls_apply_gradients, ops.carls_gradient_norm):  # They need the whole step.
            strategies.share_gradients(resource.resource_handle, self._workers)
        result = op(resource.resource_handle, *inputs, **attributes)
        strategies.meet()
        return result

    def on_each(self, op: Callable[..., T], *inputs: Any, **attributes: Any) -> list[T]:
        """Runs an op on the whole, or on every shard. In a graph, none waits for another."""
        return [self._run(op, *inputs, **attributes)]

    def by_key(self, op: Callable[..., T], keys: tf.Tensor, **attributes: Any) -> T:
        """Runs an op that answers for each key, and with zeros for padding, where its row is."""
        return self._run(op, keys, **attributes)

    def stats(self) -> Stats:
        return Stats(*self._run(ops.carls_stats_v2))

    def size(self) -> tf.Tensor:
        return self.stats().rows

    def contains(self, keys: tf.Tensor) -> tf.Tensor:
        return self.by_key(ops.carls_counts, keys)[1]

    def lookup(self, keys: tf.Tensor, reading: Reading) -> tf.Tensor:
        arguments = self._of_lookup(reading)
        return self._run(ops.carls_lookup, keys=keys, table_id=self._table_id, **arguments).values

    def _of_lookup(self, reading: Reading) -> dict[str, Any]:
        dim = self._dim + len(reading.biased)
        return {"dim": dim, "temperature": reading.biased, **reading.op_arguments}

    def biases(self, keys: tf.Tensor) -> tf.Tensor:
        return self.lookup(keys, Reading(UNTRAINED, True, biased=(1.0,)))[..., -1]

    def feature_keys(self, bags: Bags) -> Flat:
        """Returns the table's keys of a feature, with their prefix and crossed."""
        with tf.device("/CPU:0"):
            padding_key = tf.constant(self._padding, self._key_dtype)
            return Flat(*ops.carls_feature_keys(padding_key, **bagging.op_arguments([bags], [0])))

    def pool(self, bags: Bags, reading: Reading) -> tf.Tensor:
        """Returns a row for each bag. Whole tables have the quicker `pool_together`."""
        if bags.combiner is None:
            keys = bags.columns[0].keys
            if bags.makes_keys:
                keys = tf.reshape(self.feature_keys(bags).keys, bags.shape())
            return reading.training.of_rows(self.lookup(keys, reading))
        flat = self.feature_keys(bags)
        add_up = functools.partial(self._add_up, flat, reading)
        return bagging.pool(bags, flat, self._padding, add_up)

    def _add_up(
        self, flat: Flat, reading: Reading, weights: tf.Tensor, owners: tf.Tensor
    ) -> tf.Tensor:
        """Returns the weighted sum of each bag's rows. `owners` has each key's bag."""
        rows = self.lookup(flat.keys, reading) * weights[:, None]
        return tf.math.unsorted_segment_sum(rows, owners, tf.size(flat.splits) - 1)

    def to_tensors(self) -> tuple[tf.Tensor, tf.Tensor]:
        attributes = {"key_type": self._key_dtype, "dim": self._dim, "most_bytes": self._most_bytes}
        keys, values = zip(*self.on_each(ops.carls_to_tensors, **attributes), strict=True)
        return tf.concat(keys, 0), tf.concat(values, 0)

    def contents(self, most: int = 0, with_tags: bool = False) -> Contents:
        """Returns all rows as `to_tensors` orders them, or the `most` counted. It is eager."""
        attributes = {"key_type": self._key_dtype, "dim": self._dim, "most_bytes": self._most_bytes}
        found = self.on_each(ops.carls_contents, most, with_tags=with_tags, **attributes)
        *columns, tags, splits, cosine, temperature = zip(*found, strict=True)
        if with_tags:
            columns.append(tuple(map(tf.RaggedTensor.from_row_splits, tags, splits)))
        joined = [tf.concat(parts, 0) for parts in columns]
        if most and len(found) > 1:
            order = np.argsort(joined[0].numpy())
            order = order[np.argsort(-joined[2].numpy()[order], kind="stable")[:most]]
            joined = [tf.gather(column, order) for column in joined]
        return Contents(cosine[0], temperature[0], *joined)

    def stored_rows(self, keys: tf.Tensor) -> tf.Tensor:
        """Returns each key's row, or NaNs if it has none. Padding reads as zeros."""
        return self.by_key(ops.carls_stored_rows, keys, dim=self._dim)

    def add(self, keys: tf.Tensor) -> None:
        self._run(ops.carls_add, keys)

    def assign(self, assignment: Assignment) -> None:
        self._run(ops.carls_assign, *assignment)

    def remove(self, keys: tf.Tensor) -> None:
        self._run(ops.carls_remove, keys)

    def last_seen(self, keys: tf.Tensor) -> tf.Tensor:
        return self.by_key(lambda *inputs: ops.carls_last_seen(*inputs) + 1, keys) - 1

    def sampled_loss(
        self, examples: Examples, draw: Draw, objective: Objective, training: Training
    ) -> Loss:
        arguments = self._of_loss(examples, training) | draw._asdict() | objective.attributes
        result = self._run(ops.carls_sampled_loss, offset=objective.offset_input, **arguments)
        return Loss(result.loss, result.positive_counts)

    def sampled_logits(
        self, examples: Examples, draw: Draw, training: Training, with_weights: bool = False
    ) -> tuple[SampledLogits, tf.Tensor]:
        """Also returns each slot's row, `with_weights`."""
        logits, *constants, weights, _ = self._run(
            ops.carls_sampled_logits,
            num_samples=draw.num_samples,
            sampler=draw.sampler,
            dim=self._width,
            with_weights=with_weights,
            **self._of_loss(examples, training),
        )
        return SampledLogits(logits, *map(tf.stop_gradient, constants)), weights

    def softmax_loss(self, examples: Examples, reduction: str, training: Training | None) -> Loss:
        """With `training` it has a gradient, and unknown positives read as their initial values."""
        op, arguments = ops.carls_softmax_loss, examples.op_arguments
        if training is not None:
            op, arguments = ops.carls_trained_softmax_loss, self._of_loss(examples, training)
        result = self._run(op, reduction=reduction, **arguments)
        return Loss(result.loss, result.positive_counts)

    def _of_loss(self, examples: Examples, training: Training) -> dict[str, Any]:
        return examples.op_arguments | training.op_arguments | {"table_id": self._table_id}

    def add_positives(self, examples: Examples, draw: Draw) -> None:
        """Adds the positives of a loss, but only if its arguments are good."""
        self._run(ops.carls_add_positives, *examples.positives, examples.inputs, draw.num_samples)

    def sample_negatives(self, draw: Draw) -> SampledNegatives:
        attributes = {"key_type": self._key_dtype, "sampler": draw.sampler}
        drawn = self._run(ops.carls_sample_negatives, draw.num_samples, **attributes)
        return SampledNegatives(*drawn)

    def weigh(self, keys: tf.Tensor, sampler: bytes) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each key's weight in a draw, and that of all rows."""
        return self._run(ops.carls_weigh, keys, sampler=sampler)

    def top_k(self, search: Search) -> TopKResult:
        arguments = search.top_k_arguments(self._key_dtype)
        found = self._run(ops.carls_search, reads_own="own" in search.filters, **arguments)
        return TopKResult(found.keys, found.scores)

    def sample(self, search: Search) -> SampleResult:
        drawn = self._run(ops.carls_sample, **search.sample_arguments(self._key_dtype))
        return SampleResult(drawn.keys, drawn.log_probs)

    def score(self, inputs: tf.Tensor, keys: KeyLists, similarity: str) -> tf.Tensor:
        """A shard that lacks a key gives it -inf."""
        found = self.on_each(ops.carls_score, inputs, *keys, similarity=similarity)
        return functools.reduce(lambda a, b: tf.where(a == -math.inf, b, a), found)

    def most_common(self, n: Count) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `n` keys and counts, which end in padding and -1 if the table has fewer."""
        return self._run(ops.carls_most_common, n, key_type=self._key_dtype)

    def build_index(self, similarity: str) -> None:
        self.on_each(ops.carls_build_index, similarity=similarity)

    def tags(self, keys: tf.Tensor) -> tf.RaggedTensor:
        """Returns a list for each of the flattened keys."""
        found = self.on_each(ops.carls_tags, keys)
        lists = [tf.RaggedTensor.from_row_splits(*own, validate=False) for own in found]
        return tf.concat(lists, 1)

    def flush(self) -> None:
        self.on_each(ops.carls_flush)

    def gradient_norm(self) -> tf.Tensor:
        return self._run(ops.carls_gradient_norm)

    def take_report(self, want_next: bool) -> dict[str, tf.Tensor]:
        """Returns the selection from a step that the last call asked for, or an empty one."""
        reports = self.on_each(ops.carls_exchange_report, want_next)
        joined = (tf.concat(parts, 0) for parts in zip(*reports, strict=True))
        return dict(zip(("values", "gradients", "updates"), joined, strict=True))

    def save(self, path: tf.Tensor) -> None:
        self._run(ops.carls_save, path)

    def snapshot(self) -> tf.Tensor:
        return self._run(ops.carls_snapshot)

    def restore(self, source: tf.Tensor, optimizer_state: bool) -> None:
        """`source` is a path, or a vector of the parts of a snapshot."""
        self._run(ops.carls_restore, source, optimizer_state=optimizer_state)


def pool_together(
    resources: Sequence[Handle],
    trained: Sequence[bool],
    features: Sequence[Bags],
    tables: Sequence[int],
    reading: Reading,
    concatenate: bool = False,
) -> list[tf.Tensor]:
    """Reads features in one op. `tables` has each feature's place in `resources`."""
    return ops.carls_lookup_features(
        [resource.resource_handle for resource in resources],
        value_count=1 if concatenate else len(features),
        table_ids=[resource.id for resource in resources],
        concatenate=concatenate,
        train=trained,
        **bagging.op_arguments(features, tables),
        **reading.op_arguments,
    ).values

"""What `Table` asks of its rows, once it has checked and converted its arguments.

`single.py` answers with one op for each method, and `sharded/` with a graph over the shards.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from carls_ops._arguments.conversions import Count, KeyLists, Scalar, Similarity
from carls_ops._base.results import SampledLogits, SampledNegatives, SampleResult, TopKResult


class Examples(NamedTuple):
    """A loss's batch, and how it is scored."""

    positives: KeyLists
    inputs: tf.Tensor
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

    name: str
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
        return {
            "objective": self.name,
            "reduction": self.reduction,
            "has_offset": self.offset is not None,
            "correct": self.correct,
            "divide_labels": self.divide_labels,
            "hardest": self.hardest,
        }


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

    def of_only(self, tables: Sequence[object]) -> "Training":
        """Returns that of a lookup in some of the tables."""
        wanted = tuple(id(table) for table in tables if id(table) in self.tables)
        if not wanted:
            return Training(0.0)
        if wanted == self.tables:
            return self
        places = [self.tables.index(table) for table in wanted]
        return Training(self.anchor, tf.gather(self.ticket, places), wanted)


class Reading(NamedTuple):
    """How a lookup reads unknown keys, and what its gradient does."""

    training: Training
    # With `None`, only in the calls that a tape records. That needs a ticket.
    initial_values: bool | None
    counted: bool = True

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

    def top_k_arguments(self, key_dtype: tf.DType) -> dict[str, Any]:
        """For CarlsSearch."""
        return {
            "inputs": self.inputs,
            "k": self.k,
            "recall": self.recall,
            "filters": [tensor for lists in self.filters.values() for tensor in lists],
            "filter_names": list(self.filters),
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


class Contents(NamedTuple):
    """Rows, and the table's similarity, as they were at one instant."""

    keys: tf.Tensor
    values: tf.Tensor
    counts: tf.Tensor
    tags: tf.RaggedTensor | None
    cosine: tf.Tensor

    @classmethod
    def of(cls, outputs: Any) -> "Contents":
        """Takes those of CarlsContents, in eager mode."""
        keys, values, counts, names, splits, cosine = outputs
        tags = tf.RaggedTensor.from_row_splits(names, splits) if len(splits) > len(keys) else None
        return cls(keys, values, counts, tags, cosine)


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


class StepReport(NamedTuple):
    """A selection of rows before a step, and of its gradients and updates."""

    values: tf.Tensor
    gradients: tf.Tensor
    updates: tf.Tensor


class Backend(Protocol):
    """Where a method has no docstring, `Table`'s of that name describes it."""

    @property
    def handles(self) -> list[tf.Tensor]:
        """The resource of each shard, or of the whole."""

    def stats(self) -> Stats: ...
    def lookup(self, keys: tf.Tensor, reading: Reading) -> tf.Tensor: ...
    def counts(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each key's count, and whether it has a row."""

    def slots(self, keys: tf.Tensor) -> tf.Tensor:
        """Returns all of each key's optimizer state."""

    def to_tensors(self) -> tuple[tf.Tensor, tf.Tensor]: ...
    def contents(self, most: int = 0, with_tags: bool = False) -> Contents:
        """Returns all rows as `to_tensors` orders them, or the `most` counted. It is eager."""

    def stored_rows(self, keys: tf.Tensor) -> tf.Tensor:
        """Returns each key's row, or NaNs if it has none. Padding reads as zeros."""

    def add(self, keys: tf.Tensor) -> None: ...
    def assign(self, assignment: Assignment) -> None: ...
    def remove(self, keys: tf.Tensor) -> None: ...
    def last_seen(self, keys: tf.Tensor) -> tf.Tensor: ...
    def set_clock(self, value: Count) -> None: ...
    def prune(self, before: Count, min_count: Count) -> tf.Tensor:
        """Removes the rows that fall short of either. Returns how many."""

    def scale_counts(self, factor: tf.Tensor) -> None: ...
    def sampled_loss(
        self, examples: Examples, draw: Draw, objective: Objective, training: Training
    ) -> Loss: ...
    def sampled_logits(
        self, examples: Examples, draw: Draw, training: Training, with_weights: bool
    ) -> tuple[SampledLogits, tf.Tensor]:
        """Also returns each slot's row, `with_weights`."""

    def softmax_loss(self, examples: Examples, reduction: str) -> Loss: ...
    def trained_softmax_loss(self, examples: Examples, reduction: str, training: Training) -> Loss:
        """The same loss with a gradient. Unknown positives read as their initial values."""

    def add_positives(self, examples: Examples, draw: Draw) -> None:
        """Adds the positives of a loss, but only if its arguments are good."""

    def sample_negatives(self, draw: Draw) -> SampledNegatives: ...
    def weigh(self, keys: tf.Tensor, sampler: bytes) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each key's weight in a draw, and that of all rows."""

    def top_k(self, search: Search) -> TopKResult: ...
    def sample(self, search: Search) -> SampleResult: ...
    def score(self, inputs: tf.Tensor, keys: KeyLists, similarity: str) -> tf.Tensor: ...
    def most_common(self, n: Count) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `n` keys and counts, which end in padding and -1 if the table has fewer."""

    def build_index(self) -> None: ...
    def tag(self, keys: tf.Tensor, tags: KeyLists) -> tf.Tensor: ...
    def untag(self, keys: tf.Tensor, tags: KeyLists, change: str) -> None:
        """`change` is "remove" or "clear"."""

    def tags(self, keys: tf.Tensor) -> tf.RaggedTensor:
        """Returns a list for each of the flattened keys."""

    def flush(self) -> None: ...
    def apply_gradients(self, scale: tf.Tensor) -> None: ...
    def gradient_norm(self) -> tf.Tensor: ...
    def rate_factor(self) -> tf.Tensor:
        """Returns the share of its rate at which a model's optimizer last stepped it."""

    def set_learning_rate(self, rate: tf.Tensor) -> None: ...
    def take_report(self, want_next: bool) -> StepReport:
        """Returns the report that the last call asked for, or an empty one."""

    def save(self, path: tf.Tensor) -> None: ...
    def snapshot(self) -> tf.Tensor: ...
    def restore(self, source: tf.Tensor, optimizer_state: bool) -> None:
        """`source` is a path, or a vector of the parts of a snapshot."""

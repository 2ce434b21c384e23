"""The table."""

import itertools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from carls_ops import _arguments, _checks, _config, _gradients, _keras_saving, _stock, _vector_files  # noqa: F401 - registers them.
from carls_ops._eager import outside_traces
from carls_ops._native import ops
from carls_ops._remote import Credentials, Place
from carls_ops._resource import Handle, LocalResource, RemoteResource
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import CandidateSamplerConfig
from carls_ops.dynamic_embedding_config_pb2 import (
    DynamicEmbeddingConfig,
    EmbeddingInitializer,
    GradientDescentConfig,
)

_REDUCTIONS = ("mean", "sum", "none")
_SIMILARITIES = ("dot", "cosine")
_unnamed = itertools.count(1)


class SampledLogits(NamedTuple):
    """The slots of a draw. `mask` has an entry for each example, the others one for each slot."""

    logits: tf.Tensor
    labels: tf.Tensor
    keys: tf.Tensor
    mask: tf.Tensor
    log_expected_counts: tf.Tensor


class TopKResult(NamedTuple):
    """The best keys and their scores, best first."""

    keys: tf.Tensor
    scores: tf.Tensor


class Snapshot(NamedTuple):
    """A table's whole state in memory, for `Table.restore`. `parts` hold the bytes of a save."""

    parts: tf.Tensor


@keras.saving.register_keras_serializable(package="carls_ops")
class Table(tf.Module, _keras_saving.Saveable):
    """Maps keys to trainable float32 rows, and grows as it is trained.

    Every `tape.gradient` trains the table with its own optimizer: all gradients of a backward pass
    are summed by key, and the table's next call applies them as one step.

    >>> table = carls.Table(8, seed=1)
    >>> with tf.GradientTape() as tape:
    ...     query = table.lookup(["cat", "dog"])
    ...     loss = table.sampled_softmax_loss(["purrs", "barks"], query, num_samples=4)
    >>> _ = tape.gradient(loss, table.trainable_variables)
    >>> len(table)
    4

    Args:
        dim: The number of values in a row, at most 16,384.
        name: Appears in error messages. Tables on one server share their rows if they have one
            name; tables in this process never do.
        key_dtype: `"string"` (any bytes, up to 64 KiB) or `"int64"`.
        padding_key: The key that reads as zeros and is never stored. By default `""` or -1.
        initializer: From `carls.initializers`. By default `uniform()`.
        optimizer: From `carls.optimizers`. By default `adagrad()`.
        seed: Decides initial values and negatives. By default it is drawn from Python's `random`.
        service_address: `HOST:PORT` of the server that holds the table, which then needs a `name`.
            If the table is there already, the other arguments must describe it.
        timeout_ms: The deadline of each call to that server. A negative one is no limit.
        credentials: A `carls.Credentials`, if the server needs a token or TLS.
    """

    def __init__(
        self,
        dim: int,
        *,
        name: str | None = None,
        key_dtype: str | tf.DType = "string",
        padding_key: str | bytes | int | None = None,
        initializer: EmbeddingInitializer | None = None,
        optimizer: GradientDescentConfig | None = None,
        seed: int | None = None,
        service_address: str = "",
        timeout_ms: int = -1,
        credentials: Credentials | None = None,
    ) -> None:
        config = _config.from_options(dim, key_dtype, padding_key, initializer, optimizer, seed)
        self._create(config, name, Place(service_address, timeout_ms, credentials))

    @classmethod
    def from_proto(
        cls,
        de_config: DynamicEmbeddingConfig,
        *,
        name: str | None = None,
        service_address: str = "",
        timeout_ms: int = -1,
        credentials: Credentials | None = None,
    ) -> "Table":
        """Returns a table with this config. What it leaves unset takes `Table`'s default."""
        _checks.instance("de_config", de_config, DynamicEmbeddingConfig)
        table = cls.__new__(cls)
        table._create(de_config, name, Place(service_address, timeout_ms, credentials))
        return table

    @classmethod
    def load(cls, path: Any) -> "Table":
        """Returns a local table with the name, options and state that `save` wrote to `path`."""
        return cls._from_source(_arguments.path("path", path))

    @classmethod
    def load_word2vec(cls, path: str | os.PathLike[str], **table_options: Any) -> "Table":
        """Returns a new table of the vectors in a word2vec or GloVe file, in their order.

        The file may be text or binary, and gzipped. `table_options` are `Table`'s but for `dim`.
        """
        with _vector_files.Reader(path) as reader:
            table = cls(reader.dim, **table_options)
            reader.fill(table)
        return table

    @classmethod
    def _from_source(cls, source: Any) -> "Table":
        with tf.init_scope():
            header = ops.carls_inspect(source, verify=False)
            config = DynamicEmbeddingConfig.FromString(header.config.numpy())
            table = cls.from_proto(config, name=header.name.numpy().decode())
            ops.carls_restore(table._handle, source, optimizer_state=True)
        return table

    def _create(self, config: DynamicEmbeddingConfig, name: str | None, place: Place) -> None:
        super().__init__(name="table")
        if place.address and name is None:
            raise ValueError(f"name is None, but a table on the server {place.address} needs one.")
        name = f"table_{next(_unnamed)}" if name is None else _checks.table_name("name", name)
        self._config = _config.with_defaults(config)
        self._sampler = _config.default_sampler(self._config)
        self._args = _arguments.Arguments(
            name,
            self._config.embedding_dimension,
            _config.key_dtype(self._config),
            _config.padding_key(self._config),
        )
        outside_traces(lambda: self._create_state(config, place))

    def _create_state(self, given: DynamicEmbeddingConfig, place: Place) -> None:
        if place.address:
            self._resource = RemoteResource(Handle(self._config, self.name, place))
            self._open(given, place)
        else:
            self._resource = LocalResource(self._config, self.name, place)
        # A tape records only what depends on a variable. This one stays zero.
        self._anchor = keras.Variable(0.0, dtype="float32", autocast=False, name="anchor")
        # tf.Module looks for TensorFlow's variables, not Keras's.
        self._anchor_value = self._anchor.value

    def _open(self, given: DynamicEmbeddingConfig, place: Place) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError(
                f'Table "{self.name}" is remote, so it cannot be made in a tf.Graph.'
            )
        credentials = place.credentials or Credentials()
        found = ops.carls_open(
            self._resource.resource_handle, credentials._token, credentials._root_certificates
        )
        existing = DynamicEmbeddingConfig.FromString(found.config.numpy())
        _config.check_same(
            given, existing, int(found.seed), f'Table "{self.name}" at {place.address}'
        )
        self._config.seed = existing.seed

    @property
    def name(self) -> str:
        return self._args.table_name

    @property
    def dim(self) -> int:
        return self._args.dim

    @property
    def key_dtype(self) -> str:
        """`"string"` or `"int64"`."""
        return self._args.key_dtype.name

    @property
    def padding_key(self) -> bytes | int:
        return self._args.padding_key

    @property
    def config(self) -> DynamicEmbeddingConfig:
        """A copy of the config, with every default filled in, the seed too."""
        config = DynamicEmbeddingConfig()
        config.CopyFrom(self._config)
        with tf.init_scope():
            if tf.executing_eagerly():  # A restore brings its own seed.
                config.seed = int(ops.carls_stats(self._resource.resource_handle).seed)
        return config

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """What to pass to `tape.gradient` when a model has no other weights."""
        return [self._anchor]

    @property
    def step(self) -> tf.Tensor:
        """The number of optimizer steps applied so far."""
        return ops.carls_stats(self._handle).step

    @property
    def _handle(self) -> tf.Tensor:
        _stock.refuse_while_exporting(self.name)
        return self._resource.resource_handle

    def size(self) -> tf.Tensor:
        """Returns the number of rows, as a scalar tensor."""
        if frozen := _stock.frozen(self):
            return frozen.size()
        return ops.carls_stats(self._handle).rows

    def __len__(self) -> int:
        if not tf.executing_eagerly():
            raise TypeError("len(table) has no value while a graph is traced. Use table.size().")
        return int(self.size())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<carls_ops.Table {self.name!r}, dim={self.dim}, key_dtype={self.key_dtype!r}>"

    def flush(self) -> None:
        """Applies the waiting step now. Any other call would do so first."""
        ops.carls_flush(self._handle)

    def lookup(
        self, keys: Any, training: bool | None = True, *, count: bool = True
    ) -> tf.Tensor | tf.RaggedTensor:
        """Returns a row for each key, `[..., dim]`, ragged if `keys` is. It adds no row.

        Args:
            keys: A tensor of any rank, or a ragged tensor.
            training: With `True`, an unknown key reads as its initial value and gets a row when its
                gradient arrives. With `False` it reads as the initializer's mean, and there is no
                gradient. `None` reads as `False` does and trains as `True` does.
            count: With `False`, the keys train as negatives do: none is counted or gets a row.
        """
        trains = training is None or _checks.flag("training", training)
        anchor = self._anchor_value if trains else None
        return self._lookup(keys, bool(training), anchor, _checks.flag("count", count))[0]

    def add(self, keys: Any) -> None:
        """Gives each key that has no row one with its initial value."""
        ops.carls_add(self._handle, self._args.flat_keys("keys", keys))

    def assign(self, keys: Any, values: Any) -> None:
        """Creates or overwrites rows. Of duplicates the last wins.

        An existing row keeps its count and its optimizer state. `values` must be finite.
        """
        ops.carls_assign(self._handle, *self._args.keyed_rows(keys, values))

    def remove(self, keys: Any) -> None:
        """Removes these keys' rows, with their counts and optimizer state. Ignores unknown keys."""
        ops.carls_remove(self._handle, self._args.flat_keys("keys", keys))

    def contains(self, keys: Any) -> tf.Tensor | tf.RaggedTensor:
        """Returns whether each key has a row."""
        if frozen := _stock.frozen(self):
            return self._map_keys(frozen.contains, keys)
        return self._map_keys(lambda flat: ops.carls_counts(self._handle, flat).stored, keys)

    def counts(self, keys: Any) -> tf.Tensor | tf.RaggedTensor:
        """Returns how often each key was trained as a lookup or a positive; 0 without a row."""
        return self._map_keys(lambda flat: ops.carls_counts(self._handle, flat).counts, keys)

    def to_tensors(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns all keys and their rows, in the order added until a row is removed."""
        keys, values = ops.carls_to_tensors(
            self._handle, key_type=self._args.key_dtype, dim=self.dim
        )
        return keys, values

    def sampled_softmax_loss(
        self,
        positive_keys: Any,
        inputs: Any,
        num_samples: int,
        *,
        sampler: CandidateSamplerConfig | None = None,
        reduction: str = "mean",
    ) -> tf.Tensor:
        """Returns the cross entropy of the positives against negatives drawn from the rows.

        Args:
            positive_keys: `[..., P]`, padded or ragged, or `[...]` for one positive each. An
                example without positives adds nothing.
            inputs: `[..., dim]`. A key's score is the dot product of this and its row.
            num_samples: Positives and negatives together, at most 2**20.
            sampler: From `carls.samplers`. By default the config's, else `frequency()`.
            reduction: `"mean"` over the examples with positives, `"sum"`, or `"none"`.
        """
        return self._sampled_loss(
            "softmax", positive_keys, inputs, num_samples, self._sampler_of(sampler), reduction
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
    ) -> tf.Tensor:
        """Returns the mean sigmoid cross entropy over an example's slots.

        `sigmoid(inputs · row + offset)` then estimates the probability of each label on its own.
        The first five arguments are those of `sampled_softmax_loss`.

        Args:
            offset: A scalar added to every logit. By default `-log(max(len(table), 1))`.
            correct: `False` leaves out the correction for sampling and the default offset, which
                is word2vec's objective.
        """
        return self._sampled_loss(
            *("sigmoid", positive_keys, inputs, num_samples, self._sampler_of(sampler), reduction),
            offset=offset,
            correct=_checks.flag("correct", correct),
        ).loss

    def sampled_logits(
        self,
        positive_keys: Any,
        inputs: Any,
        num_samples: int,
        *,
        sampler: CandidateSamplerConfig | None = None,
    ) -> SampledLogits:
        """Returns the slots of a draw, for a loss of your own. Gradients flow through `logits`.

        An example's positives come first. A logit is `inputs · row - log_expected_count`. A void
        slot has the padding key and the logit -1e30. The arguments are `sampled_softmax_loss`'s.
        """
        return self._sampled_logits(positive_keys, inputs, num_samples, self._sampler_of(sampler))[
            0
        ]

    def softmax_loss(
        self, positive_keys: Any, inputs: Any, *, reduction: str = "mean"
    ) -> tf.Tensor:
        """Returns the exact softmax loss over all rows, for evaluation. It has no gradient."""
        return self._softmax_loss(positive_keys, inputs, reduction).loss

    def top_k(
        self,
        inputs: Any,
        k: int | tf.Tensor,
        *,
        similarity: str = "dot",
        exclude: Any = None,
        allow: Any = None,
    ) -> TopKResult:
        """Returns the exact `k` best keys for each row of `inputs`, and their scores.

        Of equal scores the smaller key is first. A short result ends in the padding key and -inf.

        Args:
            inputs: `[..., dim]`, finite.
            k: At most 2**20.
            similarity: `"dot"` or `"cosine"`.
            exclude: Keys to leave out for each query, padded or ragged.
            allow: One list of keys, to which all queries are limited.
        """
        inputs = self._args.rows("inputs", inputs)
        nothing = tf.constant([], self._args.key_dtype)
        allowed = nothing if allow is None else self._args.keys("allow", allow)
        if allowed.shape.rank not in (1, None):
            raise ValueError(f"allow has shape {allowed.shape}, but must be one list of keys.")
        k = _arguments.count("k", k)
        similarity = _checks.choice("similarity", similarity, _SIMILARITIES)
        if frozen := _stock.frozen(self):
            allowed = None if allow is None else allowed
            return TopKResult(*frozen.top_k(inputs, k, similarity == "cosine", exclude, allowed))
        keys, scores = ops.carls_top_k(
            self._handle,
            inputs,
            k,
            *(
                (nothing, [])
                if exclude is None
                else self._args.key_lists("exclude", exclude, inputs)
            ),
            allowed,
            similarity=similarity,
            has_exclude=exclude is not None,
            has_allow=allow is not None,
        )
        return TopKResult(keys, scores)

    def save(self, path: Any) -> None:
        """Writes the table's whole state to one file, in any of TensorFlow's file systems.

        It streams, so it needs little memory. A file at `path` is replaced whole or not at all.
        """
        ops.carls_save(self._handle, _arguments.path("path", path))

    def snapshot(self) -> Snapshot:
        """Returns what `save` would write, in memory."""
        return Snapshot(ops.carls_snapshot(self._handle))

    def restore(self, path_or_snapshot: Any, *, optimizer_state: bool = True) -> None:
        """Replaces the rows, counts, seed and random state by saved ones, or else changes nothing.

        The table keeps its own options. `dim` and the key type must be the saved table's.

        Args:
            path_or_snapshot: A path that `save` wrote, or a result of `snapshot`.
            optimizer_state: Also takes the slots, the step and the learning rate, and so needs the
                same kind of optimizer. With `False` these start anew.
        """
        if isinstance(path_or_snapshot, Snapshot):
            source = tf.reshape(path_or_snapshot.parts, [-1])
        else:
            source = _arguments.path("path_or_snapshot", path_or_snapshot)
        optimizer_state = _checks.flag("optimizer_state", optimizer_state)
        ops.carls_restore(self._handle, source, optimizer_state=optimizer_state)

    def save_word2vec(self, path: str | os.PathLike[str], *, binary: bool = False) -> None:
        """Writes the keys and rows in word2vec's format, gzipped if `path` ends in `.gz`.

        A key that is empty or holds white space is a `ValueError`, as the format cannot hold it.
        """
        keys, values = self.to_tensors()
        _vector_files.write(path, keys.numpy(), np.asarray(values), _checks.flag("binary", binary))

    # What follows serves SavedModel, pickle, deepcopy and Keras's saving.

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        if save_type == "savedmodel" and isinstance(self._resource, RemoteResource):
            children["_resource"] = self._resource.handle
        return children

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (list(self.snapshot().parts.numpy()),)

    def get_config(self) -> dict[str, str]:
        """Returns the name and options for Keras, without the rows."""
        _keras_saving.refuse_legacy_format(self.name)
        return {"name": self.name, "config": _config.to_text(self._config)}

    @classmethod
    def from_config(cls, config: dict[str, str]) -> "Table":
        """Returns an empty, local table from a result of `get_config`."""
        proto = _config.from_text(DynamicEmbeddingConfig, config["config"])
        return cls.from_proto(proto, name=config["name"])

    def save_own_variables(self, store: Any) -> None:
        """Keras calls this to save the table."""
        _keras_saving.write(self.snapshot().parts, store)

    def load_own_variables(self, store: Any) -> None:
        """Keras calls this to restore the table."""
        _keras_saving.read(self._handle, self.name, store)

    def _lookup(
        self, keys: Any, initial_values: bool, anchor: tf.Tensor | None, count: bool = True
    ) -> tuple[tf.Tensor | tf.RaggedTensor, tf.Tensor | None]:
        """Returns the rows, and the op's probe if it trains, which it does with an `anchor`."""
        keys = self._args.keys("keys", keys)
        if isinstance(keys, tf.RaggedTensor):
            values, probe = self._lookup(keys.flat_values, initial_values, anchor, count)
            return keys.with_flat_values(values), probe
        if frozen := _stock.frozen(self):
            return frozen.lookup(keys, initial_values), None
        values, _, probe = ops.carls_lookup(
            self._handle,
            0.0 if anchor is None else anchor,
            keys,
            dim=self.dim,
            unknown="initial_value" if initial_values else "mean",
            count=count,
            table_id=self._resource.id,
        )
        return (tf.stop_gradient(values), None) if anchor is None else (values, probe)

    def _map_keys(
        self, function: Callable[[tf.Tensor], tf.Tensor], keys: Any
    ) -> tf.Tensor | tf.RaggedTensor:
        keys = self._args.keys("keys", keys)
        if isinstance(keys, tf.RaggedTensor):
            return keys.with_flat_values(function(keys.flat_values))
        return function(keys)

    def _examples(self, positive_keys: Any, inputs: Any) -> tuple[tf.Tensor, ...]:
        inputs = self._args.rows("inputs", inputs)
        return *self._args.key_lists("positive_keys", positive_keys, inputs), inputs

    def _sampler_of(self, sampler: CandidateSamplerConfig | None) -> bytes:
        return self._sampler if sampler is None else _config.serialize_sampler(sampler)

    def _softmax_loss(self, positive_keys: Any, inputs: Any, reduction: str) -> Any:
        """Returns the op's outputs, `loss` and `positive_counts`."""
        reduction = _checks.choice("reduction", reduction, _REDUCTIONS)
        examples = self._examples(positive_keys, inputs)
        return ops.carls_softmax_loss(self._handle, *examples, reduction=reduction)

    def _sampled_loss(
        self,
        objective: str,
        positive_keys: Any,
        inputs: Any,
        num_samples: int,
        sampler: bytes,
        reduction: str,
        offset: Any = None,
        anchor: tf.Tensor | None = None,
        train: bool = True,
        **attributes: bool,
    ) -> Any:
        """Returns the op's outputs, among them `loss`, `positive_counts` and `probe`."""
        return ops.carls_sampled_loss(
            self._handle,
            self._anchor_value if anchor is None else anchor,
            *self._examples(positive_keys, inputs),
            _arguments.count("num_samples", num_samples),
            0.0
            if offset is None
            else _arguments.scalar("offset", _arguments.floats("offset", offset)),
            sampler=sampler,
            objective=objective,
            reduction=_checks.choice("reduction", reduction, _REDUCTIONS),
            train=train,
            table_id=self._resource.id,
            has_offset=offset is not None,
            **attributes,
        )

    def _sampled_logits(
        self,
        positive_keys: Any,
        inputs: Any,
        num_samples: int,
        sampler: bytes,
        with_weights: bool = False,
    ) -> tuple[SampledLogits, tf.Tensor]:
        """Also returns each slot's row, `with_weights`."""
        logits, *constants, weights, _ = ops.carls_sampled_logits(
            self._handle,
            self._anchor_value,
            *self._examples(positive_keys, inputs),
            _arguments.count("num_samples", num_samples),
            dim=self.dim,
            sampler=sampler,
            with_weights=with_weights,
            train=True,
            table_id=self._resource.id,
        )
        return SampledLogits(logits, *map(tf.stop_gradient, constants)), weights


def _unpickle(parts: list[bytes]) -> Table:
    """Pickles refer to this function by its module and name, so both must stay."""
    return Table._from_source(tf.constant(parts))


def tables_in(model: Any) -> list[Table]:
    """Returns the tables that a checkpoint of a Keras model or a `tf.Module` would hold."""
    return [
        found for found in tf.train.TrackableView(model).descendants() if isinstance(found, Table)
    ]

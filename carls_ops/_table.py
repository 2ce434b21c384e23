"""The table. Its methods check and convert their arguments, and leave the work to its backend."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from carls_lite import _checks, _paths, _progress
from carls_ops import (
    _arguments,
    _config,
    _errors,
    _filters,
    _gradients,  # noqa: F401 - registers them.
    _keras_saving,
    _parquet,
    _pooling,
    _projector,
    _row_state,
    _stock,
    _strategies,
    _vector_files,
)
from carls_ops._arguments import (
    Count,
    KeyLists,
    KeysLike,
    NumbersLike,
    PathLike,
    Scalar,
    Similarity,
)
from carls_ops._backend import Assignment, Backend, Draw, Examples, Objective, Search, Training
from carls_ops._eager import outside_traces
from carls_ops._feature_ops import Reading
from carls_ops._freezing import Freezing
from carls_ops._hardest import Hardest
from carls_ops._native import kernels, ops
from carls_ops._remote import Credentials, Place
from carls_ops._resource import Handle, LocalResource, RemoteResource
from carls_ops._results import (
    MostCommon,
    SampledLogits,
    SampledNegatives,
    SampleResult,
    Snapshot,
    TopKResult,
)
from carls_ops._sharded import ShardedResource
from carls_ops._single import SingleBackend
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import (
    CandidateSamplerConfig,
    NegativeSamplerConfig,
)
from carls_ops.dynamic_embedding_config_pb2 import (
    DynamicEmbeddingConfig,
    EmbeddingInitializer,
    GradientDescentConfig,
)

_STATS = (
    "rows",
    "bytes",
    "step",
    "admissions",
    "evictions",
    "index_bytes",
    "search_recall",
    "shard_rows",
)
_unnamed = itertools.count(1)
_HERE = Place()


@keras.saving.register_keras_serializable(package="carls_ops")
class Table(tf.Module, _keras_saving.Saveable):
    """Maps keys to trainable rows, and grows as it is trained.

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
        dtype: How values are stored: `"float32"`, `"float16"` or `"bfloat16"`. All that goes in or
            out is float32. A step rounds at random, so that small updates add up.
        padding_key: The key that reads as zeros and is never stored. By default `""` or -1.
        initializer: From `carls.initializers`. By default `uniform()`.
        optimizer: From `carls.optimizers`. By default `adagrad()`.
        seed: Decides initial values and negatives. By default it is drawn from Python's `random`.
        min_count: How often training must count a key before it gets a row, at most 65,535.
        sketch_bytes: The most memory for those counts, a power of two. The default, 32 MiB, counts
            about a million keys at a time. Fewer keys take less.
        max_size: The most rows to keep. Those counted, added or assigned longest ago go first.
        auto_apply: With `False`, gradients add up until `apply_gradients`.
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
        dtype: str | tf.DType = "float32",
        padding_key: str | bytes | int | None = None,
        initializer: EmbeddingInitializer | None = None,
        optimizer: GradientDescentConfig | None = None,
        seed: int | None = None,
        min_count: int = 1,
        sketch_bytes: int | None = None,
        max_size: int | None = None,
        auto_apply: bool = True,
        service_address: str = "",
        timeout_ms: int = -1,
        credentials: Credentials | None = None,
    ) -> None:
        config = _config.from_options(dim, key_dtype, padding_key, initializer, optimizer, seed)
        _config.set_sizes(config, dtype, min_count, max_size, sketch_bytes)
        self._create(config, name, Place(service_address, timeout_ms, credentials), auto_apply)

    @classmethod
    def from_proto(
        cls,
        de_config: DynamicEmbeddingConfig,
        *,
        name: str | None = None,
        auto_apply: bool = True,
        service_address: str = "",
        timeout_ms: int = -1,
        credentials: Credentials | None = None,
    ) -> "Table":
        """Returns a table with this config. What it leaves unset takes `Table`'s default."""
        _checks.instance("de_config", de_config, DynamicEmbeddingConfig)
        table = cls.__new__(cls)
        table._create(de_config, name, Place(service_address, timeout_ms, credentials), auto_apply)
        return table

    @classmethod
    def connect(
        cls,
        address: str,
        name: str,
        *,
        timeout_ms: int = -1,
        credentials: Credentials | None = None,
    ) -> "Table":
        """Returns a server's table, with the options that it has there. It never creates one.

        If the server has no such table, the `NotFoundError` lists those that it has.

        >>> with carls.Server() as server:
        ...     trainer = carls.Table(2, name="items", service_address=server.address)
        ...     carls.Table.connect(server.address, "items").dim
        2
        """
        place = Place(address, timeout_ms, credentials)
        with _errors.as_tensorflows():
            config = place.client().config(_checks.table_name("name", name).encode())
        table = cls.__new__(cls)
        place = dataclasses.replace(place, creates=False)
        table._create(DynamicEmbeddingConfig.FromString(config), name, place, True)
        return table

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        optimizer: GradientDescentConfig | None = None,
        service_address: str = "",
        name: str | None = None,
        credentials: Credentials | None = None,
    ) -> "Table":
        """Returns a table with the name, options and state that `save` wrote to `path`.

        Args:
            path: In any of TensorFlow's file systems.
            optimizer: If it is not the saved one, the slots, the step and the rate start anew.
            service_address: Fills a table on this server. One that is there under the name must
                have the same options, and loses its rows.
            name: In place of the saved one.
            credentials: For that server.
        """
        source, place = _arguments.path("path", path), Place(service_address, -1, credentials)
        with _showing_progress("Loading", path):
            return cls._from_source(source, optimizer, name, place)

    @classmethod
    def load_word2vec(
        cls, path: str | os.PathLike[str], *, limit: int | None = None, **table_options: Any
    ) -> "Table":
        """Returns a new table of the vectors in a word2vec or GloVe file, in their order.

        The file may be text or binary, and compressed with gzip, bzip2, xz or Zstandard, or the
        one file in a `.zip`. With a `limit`, only so many are read. `table_options` are `Table`'s
        but for `dim`.
        """
        limit = None if limit is None else _checks.integer("limit", limit, 0)
        with _vector_files.Reader(path) as reader:
            table = cls(reader.dim, **table_options)
            reader.fill(table, limit)
        return table

    @classmethod
    def load_parquet(
        cls,
        path: str | os.PathLike[str],
        *,
        key: str = "key",
        vector: str = "vector",
        **table_options: Any,
    ) -> "Table":
        """Returns a new table of the rows of a Parquet file, or of a folder of them.

        Args:
            path: As pandas, Polars, Spark or `save_parquet` write it. It needs PyArrow.
            key: The column of the keys, which are distinct. Its type decides `key_dtype`.
            vector: The column of lists of numbers. A column `count` gives the counts.
            **table_options: `Table`'s, but for `dim`.
        """
        return _parquet.read(_paths.checked("path", path), key, vector, cls, table_options)

    @classmethod
    def _from_source(
        cls,
        source: tf.Tensor,
        optimizer: GradientDescentConfig | None = None,
        name: str | None = None,
        place: Place = _HERE,
    ) -> "Table":
        with tf.init_scope():
            # A damaged file must not leave an empty table on a server.
            header = ops.carls_inspect(source, verify=bool(place.address))
            config = DynamicEmbeddingConfig.FromString(header.config.numpy())
            is_saved_optimizer = _config.set_optimizer(config, optimizer)
            if place.address:  # The restore brings the seed, whichever the table there has.
                config.ClearField("seed")
            table = cls.__new__(cls)
            name = header.name.numpy().decode() if name is None else name
            table._create(config, name, place, bool(header.auto_apply))
            table._backend.restore(source, optimizer_state=is_saved_optimizer)
        return table

    def _create(
        self, config: DynamicEmbeddingConfig, name: str | None, place: Place, auto_apply: bool
    ) -> None:
        super().__init__(name="table")
        if place.address and name is None:
            raise ValueError(f"name is None, but a table on the server {place.address} needs one.")
        name = f"table_{next(_unnamed)}" if name is None else _checks.table_name("name", name)
        self._auto_apply = _checks.flag("auto_apply", auto_apply)
        self._freezing = Freezing()
        self._address = place.address
        self._config = _config.with_defaults(config)
        self._sampler = _config.default_sampler(self._config)
        self._args = _arguments.Arguments(
            name,
            self._config.embedding_dimension,
            _config.key_dtype(self._config),
            _config.padding_key(self._config),
        )
        self._answers = functools.partial(place.answers_for, name)
        workers = _strategies.multi_worker()
        if workers and not place.address:
            raise ValueError(
                f"service_address is '', but under MultiWorkerMirroredStrategy table \"{name}\" "
                "needs a server, or each worker would train rows of its own."
            )
        devices = _strategies.shard_devices()
        outside_traces(lambda: self._create_state(config, place, devices, workers))

    def _create_state(
        self,
        given: DynamicEmbeddingConfig,
        place: Place,
        shard_devices: list[str],
        workers: tf.distribute.Strategy | None,
    ) -> None:
        self._resource: LocalResource | RemoteResource | ShardedResource
        self._own_backend: Backend
        arguments = self._config, self.name, place, self._auto_apply
        if place.address:
            self._resource = RemoteResource(Handle(*arguments))
            self._own_backend = SingleBackend(self._resource, self._args, workers)
            self._open(self._resource, given, place)
        elif shard_devices:
            self._resource = ShardedResource(*arguments, shard_devices)
            self._own_backend = self._resource.backend
        else:
            self._resource = LocalResource(*arguments)
            self._own_backend = SingleBackend(self._resource, self._args, workers)
        # A tape records only what depends on a variable. This one stays zero.
        with tf.device("/CPU:0"):  # Where the table's ops are.
            if keras.backend.backend() == "tensorflow":
                self._anchor = keras.Variable(0.0, dtype="float32", autocast=False, name="anchor")
                # tf.Module looks for TensorFlow's variables, not Keras's.
                self._anchor_value = self._anchor.value
            else:  # A tape would not watch another backend's variable.
                self._anchor = self._anchor_value = tf.Variable(0.0, name="anchor")

    def _open(self, resource: RemoteResource, given: DynamicEmbeddingConfig, place: Place) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError(
                f'Table "{self.name}" is remote, so it cannot be made in a tf.Graph.'
            )
        credentials = place.credentials or Credentials()
        found = ops.carls_open(
            resource.resource_handle,
            credentials._token,
            credentials._root_certificates,
            create=place.creates,
        )
        existing = _config.with_defaults(DynamicEmbeddingConfig.FromString(found.config.numpy()))
        _config.check_same(
            given, existing, int(found.seed), f'Table "{self.name}" at {place.address}'
        )
        self._config.seed = existing.seed

    # What it is

    @property
    def name(self) -> str:
        """As given, or else `table_` and a number."""
        return self._args.table_name

    @property
    def dim(self) -> int:
        """The number of values in a row."""
        return self._args.dim

    @property
    def key_dtype(self) -> str:
        """`"string"` or `"int64"`."""
        return self._args.key_dtype.name

    @property
    def dtype(self) -> str:
        """How values are stored."""
        return _config.dtype(self._config)

    @property
    def padding_key(self) -> bytes | int:
        """The key that reads as zeros and is never stored."""
        return self._args.padding_key

    @property
    def config(self) -> DynamicEmbeddingConfig:
        """A copy of the config, with every default filled in, the seed too."""
        config = DynamicEmbeddingConfig()
        config.CopyFrom(self._config)
        with tf.init_scope():
            if tf.executing_eagerly():  # A restore brings its own seed.
                config.seed = int(self._own_backend.stats().seed)
        return config

    def __repr__(self) -> str:
        rows = "" if (count := self._rows_at_a_glance()) is None else f"rows={count:_}, "
        return (
            f"<carls_ops.Table {self.name!r}, {rows}dim={self.dim}, key_dtype={self.key_dtype!r}>"
        )

    def _rows_at_a_glance(self) -> int | None:
        """Returns `None` in a trace, in a replica, or if the server does not answer at once."""
        in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        if in_replica or not tf.executing_eagerly() or not self._answers():
            return None
        return int(self._own_backend.stats().rows)

    @property
    def _backend(self) -> Backend:
        _stock.refuse_while_exporting(self.name)
        return self._own_backend

    @property
    def _whole_resource(self) -> LocalResource | RemoteResource:
        assert not isinstance(self._resource, ShardedResource)
        return self._resource

    # Rows

    def size(self) -> tf.Tensor:
        """Returns the number of rows, as a scalar tensor."""
        if frozen := _stock.frozen(self):
            return frozen.size()
        return self._backend.stats().rows

    def __len__(self) -> int:
        _require_eager("len(table)", "size()")
        return int(self.size())

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key: KeysLike) -> bool:
        _require_eager("`key in table`", "contains")
        if (found := self.contains(key)).shape.rank != 0:
            raise _checks.wrong_type("key", key, "one key")
        return bool(found)

    def __getitem__(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        _require_eager("table[key]", "lookup")
        flat = tf.reshape(self._args.flat_keys("key", keys), [-1])
        for missing in flat[~self.contains(flat)][:1].numpy().tolist():
            raise KeyError(keys if isinstance(keys, str) else missing)
        return self.lookup(keys, training=False)

    __iter__ = None  # Python would else ask for the keys 0, 1 and so on.

    def lookup(
        self,
        keys: KeysLike,
        training: bool | None = True,
        *,
        count: bool = True,
        combiner: str | None = None,
        weights: Any = None,
    ) -> Any:
        """Returns a row for each key, `[..., dim]`, ragged if `keys` is. It adds no row.

        >>> table = carls.Table(2)
        >>> table.assign(["tea", "jam"], [[1, 0], [0, 1]])
        >>> keys, weights = [["tea", "jam"], []], [[3, 1], []]
        >>> table.lookup(keys, combiner="mean", weights=weights).numpy().tolist()
        [[0.75, 0.25], [0.0, 0.0]]

        Args:
            keys: A tensor of any rank, a ragged or sparse tensor, an array, a list, a set or a
                pandas column; or a dict of any of these, which gives a dict of rows. A missing
                value is padding, and so is a gap in a sparse tensor, whose rows come back dense.
            training: With `True`, an unknown key reads as its initial value and gets a row when its
                gradient arrives. With `False` it reads as the initializer's mean, and there is no
                gradient. `None` reads as `False` does and trains as `True` does.
            count: With `False`, the keys train as negatives do: none is counted or gets a row.
            combiner: Pools the last axis of the keys, which then need a batch axis before it:
                `"sum"` of the weighted rows, `"mean"`, that over the sum of the weights, or
                `"sqrtn"`, that over the root of the sum of their squares. Unknown keys count and
                padding does not. An empty list gives zeros.
            weights: For a combiner, a number for each key, arranged as the keys are. By default
                each is 1. They get their gradient, whether or not the rows train.
        """
        trains = training is None or _checks.flag("training", training)
        anchor = self._anchor_value if trains else None
        count = _checks.flag("count", count)
        reading = Reading(0.0 if anchor is None else anchor, bool(training), count)
        return _pooling.look_up_nested(self, keys, combiner, weights, reading)[0]

    def add(self, keys: KeysLike) -> None:
        """Gives each key that has no row one with its initial value."""
        self._backend.add(self._args.flat_keys("keys", keys))

    def assign(
        self,
        keys: KeysLike,
        values: NumbersLike,
        *,
        counts: NumbersLike | None = None,
        slots: Mapping[str, NumbersLike] | None = None,
    ) -> None:
        """Creates or overwrites rows. Of duplicates the last wins.

        An existing row keeps its count and its optimizer state, unless they are given.

        Args:
            keys: Of any shape, or ragged.
            values: A finite row for each key.
            counts: An integer for each key, or one for all.
            slots: For some of `slot_names`, what `slot` would return, or one number for all.
        """
        keys, values = self._args.keyed_rows(keys, values)
        counted = _row_state.counts(counts, keys)
        state, first = _row_state.slots(slots, keys, self._config)
        self._backend.assign(Assignment(keys, values, counted, state, first))

    def remove(self, keys: KeysLike) -> None:
        """Removes these keys' rows, with their counts and optimizer state. Ignores unknown keys."""
        self._backend.remove(self._args.flat_keys("keys", keys))

    def contains(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns whether each key has a row."""
        if frozen := _stock.frozen(self):
            return self._map_keys(frozen.contains, keys)
        return self._map_keys(lambda flat: self._backend.counts(flat)[1], keys)

    def counts(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns how often each key was trained as a lookup or a positive; 0 without a row."""
        return self._map_keys(lambda flat: self._backend.counts(flat)[0], keys)

    def most_common(self, n: Count) -> MostCommon:
        """Returns the `n` most counted keys and their counts, or all if the table has fewer.

        Of equal counts the smaller key is first. `n` is at most 2**20.
        """
        keys, counts = (_stock.frozen(self) or self._backend).most_common(_arguments.count("n", n))
        found = tf.math.count_nonzero(counts >= 0)
        return MostCommon(keys[:found], counts[:found])

    def tag(self, keys: KeysLike, tags: KeysLike) -> None:
        """Adds tags to rows, for `top_k` to filter by. It adds the keys as `add` does.

        >>> table = carls.Table(2)
        >>> table.tag(["tea", "milk"], "drink")
        >>> table.tag(["tea", "milk"], [["hot", "dry"], []])
        >>> table.tags(["tea", "milk", "soap"]).to_list()
        [[b'drink', b'dry', b'hot'], [b'drink'], []]

        Args:
            keys: Of any shape, or ragged.
            tags: Strings of up to 64 KiB: one for all keys, one for each key, or a padded or ragged
                list for each. Shape `[1, n]` is one list for all. `""` is padding.
        """
        self._backend.change_tags(*_filters.tagged(self._args, keys, tags), "add")

    def untag(self, keys: KeysLike, tags: KeysLike | None = None) -> None:
        """Takes these tags off the keys' rows, or all of their tags. See `tag`."""
        given = _filters.tagged(self._args, keys, "" if tags is None else tags)
        self._backend.change_tags(*given, "clear" if tags is None else "remove")

    def tags(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns each key's tags, ragged and sorted. A single key gets a plain list."""
        source = _stock.frozen(self) or self._backend
        return self._map_keys(lambda flat: _filters.in_shape_of(flat, source.tags(flat)), keys)

    def to_tensors(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns all keys and their rows, in the order added until a row is removed."""
        keys, values = self._backend.to_tensors()
        return keys, values

    def to_pandas(self, *, as_bytes: bool = False) -> Any:
        """Returns a frame of `key`, `count` and `vector`, in the order of `to_tensors`.

        String keys are `str`. One that is not UTF-8 needs `as_bytes`, which leaves all as bytes.
        """
        return _parquet.to_pandas(self, as_bytes)

    def _lookup(
        self, keys: KeysLike, initial_values: bool, anchor: tf.Tensor | None, count: bool = True
    ) -> tuple[tf.Tensor | tf.RaggedTensor, tf.Tensor | None]:
        """Returns the rows, and the op's probe if it trains, which it does with an `anchor`."""
        keys = self._args.keys("keys", keys)
        if isinstance(keys, tf.RaggedTensor):
            values, probe = self._lookup(keys.flat_values, initial_values, anchor, count)
            return keys.with_flat_values(values), probe
        if frozen := _stock.frozen(self):
            return frozen.lookup(keys, initial_values), None
        anchor = anchor if self.trainable else None
        values, probe = self._backend.lookup(
            keys, 0.0 if anchor is None else anchor, initial_values, count
        )
        return (tf.stop_gradient(values), None) if anchor is None else (values, probe)

    def _map_keys(
        self, function: Callable[[tf.Tensor], tf.Tensor], keys: KeysLike
    ) -> tf.Tensor | tf.RaggedTensor:
        keys = self._args.keys("keys", keys)
        if isinstance(keys, tf.RaggedTensor):
            return keys.with_flat_values(function(keys.flat_values))
        return function(keys)

    # Time

    @property
    def clock(self) -> tf.Tensor:
        """The table's time, as a scalar tensor. It is the step until `set_clock` is called."""
        return self._backend.stats().clock

    def set_clock(self, value: Count) -> None:
        """Sets the time by which rows are dated: Unix seconds, a day's number, or the like.

        It is below 2**32, and cannot fall. Only the first may be below the step, and then no row
        counts as seen later than that.

        >>> table = carls.Table(2)
        >>> for day, keys in enumerate([["tea", "soap"], ["tea"], ["milk"]]):
        ...     table.set_clock(day)
        ...     table.add(keys)
        >>> table.last_seen(["tea", "soap", "rice"]).numpy().tolist()
        [1, 0, -1]
        >>> int(table.expire(before=1))
        1
        """
        self._backend.set_clock(_arguments.integer("value", value, 0, kernels.MAX_CLOCK))

    def last_seen(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns the clock when each key was last counted, added or assigned; -1 without a row."""
        return self._map_keys(self._backend.last_seen, keys)

    def expire(self, before: Count) -> tf.Tensor:
        """Removes the rows that were last seen before this time. Returns how many."""
        return self._backend.prune(_arguments.integer("before", before), 0)

    def prune(self, min_count: Count) -> tf.Tensor:
        """Removes the rows that were counted less often than this. Returns how many."""
        return self._backend.prune(0, _arguments.integer("min_count", min_count, 0))

    def scale_counts(self, factor: Scalar) -> None:
        """Multiplies all counts and rounds them down, so that recent ones weigh more.

        That includes the counts of keys that have yet to reach `min_count`.
        """
        self._backend.scale_counts(_arguments.factor("factor", factor))

    # Losses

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
            temperature: Divides the scores. It may be a variable, which then gets a gradient.
            hardest: This many of the slots go to each example's best-scoring keys, which a search
                finds. They count once each, and the drawn negatives estimate the rest.
            hardest_recall: That search's `recall`. Below 1 it is faster on a large table and the
                estimate stays unbiased, but training no longer repeats bit for bit.
        """
        examples = self._examples(positive_keys, inputs, Similarity.of(similarity, temperature))
        reduction = _checks.choice("reduction", reduction, _arguments.REDUCTIONS)
        draw = self._draw(num_samples, sampler)
        mined = Hardest(hardest, hardest_recall).checked(draw.num_samples)
        examples = mined.appended(examples, self._backend, self._args)
        objective = Objective("softmax", reduction, hardest=mined.keys)
        return self._backend.sampled_loss(examples, draw, objective, self._training).loss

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
            offset = _arguments.scalar("offset", _arguments.floats("offset", offset))
        reduction = _checks.choice("reduction", reduction, _arguments.REDUCTIONS)
        objective = Objective("sigmoid", reduction, offset, _checks.flag("correct", correct))
        draw = self._draw(num_samples, sampler)
        return self._backend.sampled_loss(examples, draw, objective, self._training).loss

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
        return self._sampled_logits(examples, self._draw(num_samples, sampler))[0]

    def softmax_loss(
        self,
        positive_keys: KeysLike,
        inputs: NumbersLike,
        *,
        reduction: str = "mean",
        similarity: str = "dot",
        temperature: Scalar = 1.0,
        training: bool = False,
    ) -> tf.Tensor:
        """Returns the exact softmax loss over all rows. It never holds a batch's worth of scores.

        The other arguments are those of `sampled_softmax_loss`.

        Args:
            training: With `True`, the gradient reaches the inputs and every row, and the positives
                are counted and get rows. With `False` there is no gradient.
        """
        examples = self._examples(positive_keys, inputs, Similarity.of(similarity, temperature))
        reduction = _checks.choice("reduction", reduction, _arguments.REDUCTIONS)
        if _checks.flag("training", training):
            return self._backend.trained_softmax_loss(examples, reduction, self._training).loss
        return self._backend.softmax_loss(examples, reduction).loss

    def _examples(
        self, positive_keys: KeysLike, inputs: NumbersLike, similarity: Similarity
    ) -> Examples:
        inputs = self._args.rows("inputs", inputs)
        return Examples(
            self._args.key_lists("positive_keys", positive_keys, inputs), inputs, similarity
        )

    def _draw(self, num_samples: Count, sampler: CandidateSamplerConfig | None) -> Draw:
        return Draw(_arguments.count("num_samples", num_samples), self._sampler_of(sampler))

    def _sampler_of(self, sampler: CandidateSamplerConfig | None) -> bytes:
        return self._sampler if sampler is None else _config.serialize_sampler(sampler)

    @property
    def _training(self) -> Training:
        return Training(self._anchor_value, self.trainable)

    def _sampled_logits(
        self, examples: Examples, draw: Draw, with_weights: bool = False
    ) -> tuple[SampledLogits, tf.Tensor]:
        (logits, *constants), weights = self._backend.sampled_logits(
            examples, draw, self._training, with_weights
        )
        return SampledLogits(logits, *map(tf.stop_gradient, constants)), weights

    # Negatives that are scored elsewhere, as by an item tower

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
        return self._backend.sample_negatives(
            Draw(_arguments.count("n", n), self._sampler_of(sampler))
        )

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
        draws = tf.cast(_arguments.checked_count("n", n), tf.float64)

        def compute(flat: tf.Tensor) -> tf.Tensor:
            weights, total = self._backend.weigh(flat, serialized)
            drawable = tf.not_equal(flat, self.padding_key) & (total > 0)
            counts = tf.where(drawable, draws * weights / total, tf.ones_like(total))
            return tf.cast(tf.math.log(counts), tf.float32)

        return self._map_keys(compute, keys)

    # Search

    def top_k(
        self,
        inputs: NumbersLike,
        k: Count,
        *,
        similarity: str = "dot",
        exclude: KeysLike | None = None,
        allow: KeysLike | None = None,
        recall: Scalar = 1.0,
        deny: KeysLike | None = None,
        among: KeysLike | None = None,
        with_tags: KeysLike | None = None,
        with_any_tag: KeysLike | None = None,
        without_tags: KeysLike | None = None,
        fallback: str | None = None,
    ) -> TopKResult:
        """Returns the `k` best keys for each row of `inputs`, and their scores.

        Of equal scores the smaller key is first. Filters combine, and apply before the best are
        taken. If fewer than `k` keys pass, the result ends in the padding key and -inf.

        >>> table = carls.Table(2)
        >>> table.assign(["tea", "mate", "soap"], [[3, 0], [2, 1], [1, 2]])
        >>> table.tag(["mate", "soap"], "in stock")
        >>> table.top_k([1, 0], 2, with_tags="in stock", recall=0.95).keys.numpy().tolist()
        [b'mate', b'soap']

        Args:
            inputs: `[..., dim]`, finite.
            k: At most 2**20.
            similarity: `"dot"` or `"cosine"`.
            exclude: Keys to leave out for each query, padded or ragged, or `[1, n]` for all.
            allow: One list of keys, to which all queries are limited.
            recall: The mean share of the exact result to find. Below 1, the table may use an index
                that it builds and keeps up by itself. Scores are always those of the stored rows.
            deny: One list of keys to leave out for all queries.
            among: The keys to which each query is limited, shaped as `exclude` is.
            with_tags: Tags that a row must all have: one tag or list for all queries, or a padded
                or ragged list for each. An empty list is no condition.
            with_any_tag: The same, of which a row must have one.
            without_tags: The same, of which a row must have none.
            fallback: With `"popular"`, a query of zeros, as an unknown user's is, gets the most
                counted keys that pass, at score 0.
        """
        inputs = self._args.rows("inputs", inputs)
        filters = _filters.filters(
            self._args,
            inputs,
            "",
            exclude=exclude,
            allow=allow,
            deny=deny,
            among=among,
            with_tags=with_tags,
            with_any_tag=with_any_tag,
            without_tags=without_tags,
        )
        return self._search(inputs, k, similarity, filters, recall, fallback)

    def neighbors(
        self,
        keys: KeysLike,
        k: Count,
        *,
        similarity: str = "cosine",
        exclude: KeysLike | None = None,
        allow: KeysLike | None = None,
        recall: Scalar = 1.0,
        deny: KeysLike | None = None,
        among: KeysLike | None = None,
        with_tags: KeysLike | None = None,
        with_any_tag: KeysLike | None = None,
        without_tags: KeysLike | None = None,
        fallback: str | None = None,
    ) -> TopKResult:
        """Returns `top_k` for each key's row, without that key itself.

        A key without a row gets padding, or with a `fallback` the popular keys. For ragged keys,
        the lists of a filter go by their flat order.
        """
        keys = self._args.keys("keys", keys)
        flat = keys.flat_values if isinstance(keys, tf.RaggedTensor) else keys
        known = self.contains(flat)
        inputs = tf.where(known[..., None], self._lookup(flat, False, None)[0], 0.0)
        filters = _filters.filters(
            self._args,
            inputs,
            "keys",
            exclude=exclude,
            allow=allow,
            deny=deny,
            among=among,
            with_tags=with_tags,
            with_any_tag=with_any_tag,
            without_tags=without_tags,
        )
        filters["own"] = KeyLists.padded(tf.where(known, flat, self._args.padding_key))
        found = self._search(inputs, k, similarity, filters, recall, fallback)
        return found if flat is keys else TopKResult(*map(keys.with_flat_values, found))

    def score(
        self, inputs: NumbersLike, keys: KeysLike, *, similarity: str = "dot"
    ) -> tf.Tensor | tf.RaggedTensor:
        """Returns the score that `top_k` would give each key, or -inf without a row.

        It has the shape of `keys`, and no gradient.

        Args:
            inputs: `[..., dim]`, finite.
            keys: One for each row of `inputs`, or a padded or ragged list for each.
            similarity: `"dot"` or `"cosine"`.
        """
        inputs, keys = self._args.rows("inputs", inputs), self._args.keys("keys", keys)
        lists = self._args.key_lists("keys", keys, inputs)
        similarity = _checks.choice("similarity", similarity, _arguments.SIMILARITIES)
        source = _stock.frozen(self) or self._backend
        scores = tf.stop_gradient(source.score(inputs, lists, similarity))
        if not isinstance(keys, tf.RaggedTensor):
            return scores
        if scores.shape.rank == 1:
            return keys.with_flat_values(scores)
        given = tf.ones_like(keys, tf.bool).to_tensor(False, shape=tf.shape(scores, tf.int64))
        flat = tf.boolean_mask(scores, given)
        return keys.with_flat_values(tf.reshape(flat, tf.shape(keys.flat_values)))

    def build_index(self, *, similarity: str = "dot") -> None:
        """Builds the index now, which the first search with a `recall` below 1 would otherwise do.

        One index serves both similarities. It follows the rows from then on, and is not saved.
        """
        _checks.choice("similarity", similarity, _arguments.SIMILARITIES)
        if not _stock.is_exporting():
            self._backend.build_index()

    def _search(
        self,
        inputs: tf.Tensor,
        k: Count,
        similarity: str,
        filters: Mapping[str, KeyLists],
        recall: Scalar,
        fallback: str | None,
    ) -> TopKResult:
        search = Search(
            inputs,
            _arguments.count("k", k),
            Similarity(_checks.choice("similarity", similarity, _arguments.SIMILARITIES)),
            filters,
            _arguments.share("recall", recall),
            _arguments.is_popular(fallback),
        )
        return (_stock.frozen(self) or self._backend).top_k(search)

    def sample(
        self,
        inputs: NumbersLike,
        n: Count,
        *,
        similarity: str = "dot",
        temperature: Scalar = 1.0,
        exclude: KeysLike | None = None,
    ) -> SampleResult:
        """Draws `n` distinct keys for each row of `inputs`, from `softmax(scores / temperature)`.

        The draw is exact, has no gradient, and leaves training's random numbers alone. A short
        result ends in the padding key and -inf. The other arguments are those of `top_k`.
        """
        inputs = self._args.rows("inputs", inputs)
        scoring = Similarity.of(similarity, temperature)
        filters = {}
        if exclude is not None:
            filters["exclude"] = self._args.broadcast_lists("exclude", exclude, inputs)
        return self._backend.sample(Search(inputs, _arguments.count("n", n), scoring, filters))

    # Steps

    @property
    def trainable(self) -> bool:
        """`False` freezes the rows; gradients still reach the inputs. It is read at tracing."""
        return self._freezing.trains_here()

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._freezing.trainable = _checks.flag("trainable", value)

    def frozen(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which `trainable` is `False`, for gradients that should not train.

        Put the forward pass inside it. A `tf.function` keeps what held when it was traced. Other
        threads go on training.

        >>> table = carls.Table(2)
        >>> with table.frozen(), tf.GradientTape() as tape:
        ...     tape.watch(query := tf.ones([1, 2]))
        ...     loss = table.sampled_softmax_loss(["tea"], query, 4)
        >>> tape.gradient(loss, query).shape, len(table)
        (TensorShape([1, 2]), 0)
        """
        return self._freezing.block()

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """What to pass to `tape.gradient` when a model has no other weights."""
        return [self._anchor]

    @property
    def step(self) -> tf.Tensor:
        """The number of optimizer steps applied so far."""
        return self._backend.stats().step

    def flush(self) -> None:
        """Applies the waiting step now, as any other call would. Not with `auto_apply=False`."""
        self._backend.flush()

    @property
    def auto_apply(self) -> bool:
        """Whether the table's next call applies the waiting step."""
        return self._auto_apply

    def apply_gradients(self, scale: Scalar = 1.0) -> None:
        """Takes one step on the waiting gradients' sum times `scale`, if any are waiting.

        >>> table = carls.Table(1, optimizer=carls.optimizers.sgd(1), auto_apply=False,
        ...                     initializer=carls.initializers.zeros())
        >>> for factor in (1.0, 3.0):
        ...     with tf.GradientTape() as tape:
        ...         loss = factor * table.lookup("a")
        ...     _ = tape.gradient(loss, table.trainable_variables)
        >>> float(table.gradient_norm())
        4.0
        >>> table.apply_gradients(1 / 2)
        >>> table.lookup("a").numpy().tolist()
        [-2.0]
        """
        self._require_manual("apply_gradients")
        self._backend.apply_gradients(_arguments.number("scale", scale, kernels.check_finite))

    def gradient_norm(self) -> tf.Tensor:
        """Returns the Euclidean norm of the waiting gradients, summed by key."""
        self._require_manual("gradient_norm")
        return self._backend.gradient_norm()

    @property
    def learning_rate(self) -> tf.Tensor:
        """The rate of the next step."""
        return self._backend.stats().learning_rate

    def set_learning_rate(self, value: Scalar) -> None:
        """Sets the rate of the steps to come, for all the table's clients. `config` stays."""
        rate = _arguments.number("learning_rate", value, kernels.check_positive)
        self._backend.set_learning_rate(rate)

    @property
    def slot_names(self) -> list[str]:
        """The names of the optimizer's state for each row."""
        return list(_config.slots(self._config))

    def slot(self, name: str, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns a slot of each key, `[..., dim]`, or `[..., 1]` under row-wise Adagrad.

        An unknown key has what a new row would, and the padding key has zeros.
        """
        slots = _config.slots(self._config)
        if not slots:
            raise ValueError(f'name is {name!r}, but the optimizer of "{self.name}" has no slots.')
        columns = slots[_checks.choice("name", name, slots)]

        def read(flat: tf.Tensor) -> tf.Tensor:
            found = self._backend.slots(flat)[..., columns.start : columns.stop]
            return tf.ensure_shape(found, flat.shape.concatenate([len(columns)]))

        return self._map_keys(read, keys)

    def stats(self) -> dict[str, Any]:
        """Returns the table's figures: numbers, or scalar tensors while a graph is traced.

        They are `"rows"`, `"step"`, about the `"bytes"` in use, the `"admissions"` of rows by
        training, and the `"evictions"` by `max_size`. `"index_bytes"` is what search keeps beside
        those, and `"search_recall"` the estimate for the last search with a `recall` below 1.

        A sharded table adds up the figures of its shards, takes their largest step and mean recall,
        and lists the rows of each in `"shard_rows"`. While a server cannot keep its tables on disk,
        an eager call adds the reason as `"disk_error"`. Once a full server has left keys out of
        steps, it adds their number as `"turned_away"`.
        """
        found = self._backend.stats()._asdict()
        stats = {name: found[name] for name in _STATS if found[name] is not None}
        if not tf.executing_eagerly():
            return stats
        stats = {name: value.numpy().tolist() for name, value in stats.items()}
        if turned_away := int(found["turned_away"]):
            stats["turned_away"] = turned_away
        if error := found["disk_error"].numpy():
            stats["disk_error"] = error.decode(errors="replace")
        return stats

    def _require_manual(self, method: str) -> None:
        if self._auto_apply:
            raise ValueError(
                f'{method} needs auto_apply=False, but table "{self.name}" applies its own steps.'
            )

    # Saving

    def save(self, path: PathLike) -> None:
        """Writes the table's whole state to one file, in any of TensorFlow's file systems.

        It streams, and training goes on. A file at `path` is replaced whole or not at all.
        """
        with _showing_progress("Saving", path):
            self._backend.save(_arguments.path("path", path))

    def snapshot(self) -> Snapshot:
        """Returns what `save` would write, in memory."""
        return Snapshot(self._backend.snapshot())

    def restore(
        self, path_or_snapshot: PathLike | Snapshot, *, optimizer_state: bool = True
    ) -> None:
        """Replaces the rows, counts, seed and random state by saved ones, or else changes nothing.

        The table keeps its own options. `dim` and the key type must be the saved table's. Values of
        another `dtype` are rounded to the nearest.

        Args:
            path_or_snapshot: A path that `save` wrote, or a result of `snapshot`.
            optimizer_state: Also takes the slots, the step, the learning rate and any waiting
                gradients, and so needs the same kind of optimizer. With `False` these start anew.
        """
        if isinstance(path_or_snapshot, Snapshot):
            source = tf.reshape(path_or_snapshot.parts, [-1])
        else:
            source = _arguments.path("path_or_snapshot", path_or_snapshot)
        optimizer_state = _checks.flag("optimizer_state", optimizer_state)
        with _showing_progress("Loading", path_or_snapshot):
            self._backend.restore(source, optimizer_state=optimizer_state)

    @contextlib.contextmanager
    def keep_learning_rate(self) -> Iterator[None]:
        """Returns a block after which the learning rate is what it was before.

        A save brings its own rate. To fine-tune at another, put `load_weights`, `restore` or a
        checkpoint's `restore` in this block.

        >>> old = carls.Table(2, optimizer=carls.optimizers.sgd(1.0)).snapshot()
        >>> table = carls.Table(2, optimizer=carls.optimizers.sgd(0.25))
        >>> with table.keep_learning_rate():
        ...     table.restore(old)
        >>> float(table.learning_rate)
        0.25
        """
        rate = self._backend.stats().learning_rate
        try:
            with _keras_saving.rate_is_kept(self):
                yield
        finally:
            self._backend.set_learning_rate(rate)

    def save_word2vec(self, path: str | os.PathLike[str], *, binary: bool = False) -> None:
        """Writes the keys and rows in word2vec's format.

        A `path` that ends in `.gz`, `.bz2`, `.xz`, `.zst` or `.zip` is compressed so. The suffix of
        another compression is a `ValueError`. So is a key that is empty or holds a space, a tab or
        a line end, as the format cannot hold it.
        """
        keys, values = self.to_tensors()
        _vector_files.write(path, keys.numpy(), np.asarray(values), _checks.flag("binary", binary))

    def save_parquet(self, path: str | os.PathLike[str], *, as_bytes: bool = False) -> None:
        """Writes the columns of `to_pandas` to a Parquet file. It needs PyArrow."""
        _parquet.write(self, _paths.checked("path", path), as_bytes)

    def save_projector(self, log_dir: str | os.PathLike[str], *, most: int = 100_000) -> None:
        """Writes the `most` counted keys for TensorBoard's projector, beside any other tables."""
        _projector.write(self, _paths.checked("log_dir", log_dir), most)

    def save_own_variables(self, store: Any) -> None:
        """Keras calls this to save the table."""
        _keras_saving.write(self, store)

    def load_own_variables(self, store: Any) -> None:
        """Keras calls this to restore the table."""
        _keras_saving.read(self, store)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (list(self.snapshot().parts.numpy()), self._freezing.trainable)

    def get_config(self) -> dict[str, Any]:
        """Returns the name and options for Keras, without the rows."""
        _keras_saving.refuse_legacy_format(self.name)
        return {
            "name": self.name,
            "config": _config.to_text(self._config),
            "auto_apply": self.auto_apply,
            "trainable": self._freezing.trainable,
            **_keras_saving.place_of(self),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Table":
        """Returns an empty, local table from a result of `get_config`.

        If Keras's `custom_objects` have a table under its name, it returns that one instead.
        """
        proto = _config.from_text(DynamicEmbeddingConfig, config["config"])
        given = _keras_saving.attached_table(config["name"], proto, config.get("remote", False))
        if given is not None:
            _keras_saving.keep_rows(given)
            return given
        table = cls.from_proto(
            proto, name=config["name"], auto_apply=config.get("auto_apply", True)
        )
        table.trainable = config.get("trainable", True)
        return table

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        if save_type == "savedmodel":
            children["_resource"] = self._resource.for_saved_model()
        return children


def _require_eager(what: str, instead: str) -> None:
    if not tf.executing_eagerly():
        raise TypeError(f"{what} has no value while a graph is traced. Use table.{instead}.")


@tf.autograph.experimental.do_not_convert
def _showing_progress(doing: str, path: object) -> contextlib.AbstractContextManager[None]:
    if tf.executing_eagerly() and isinstance(path, str | os.PathLike):
        return _progress.of_files(f"{doing} {path}")
    return contextlib.nullcontext()


def _unpickle(parts: list[bytes], trainable: bool = True) -> Table:
    """Pickles refer to this function by its module and name, so both must stay."""
    table = Table._from_source(tf.constant(parts))
    table.trainable = trainable
    return table

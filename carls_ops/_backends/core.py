"""What a table is made of, which all its methods share."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from carls_lite import _checks
from carls_lite._credentials import Credentials, Place
from carls_ops._arguments import configs, conversions
from carls_ops._arguments.conversions import KeysLike
from carls_ops._backends import stock
from carls_ops._backends.backend import Backend
from carls_ops._backends.freezing import Freezing
from carls_ops._backends.resource import Handle, LocalResource, RemoteResource
from carls_ops._backends.sharded.resource import ShardedBackend, ShardedResource
from carls_ops._base import strategies
from carls_ops._base.eager import outside_traces
from carls_ops._base.internals import Saveable
from carls_ops._base.native import ops
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

_unnamed = itertools.count(1)


class Core(tf.Module, Saveable):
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
        self._config = configs.with_defaults(config)
        self._sampler = configs.default_sampler(self._config)
        self._args = conversions.Arguments(
            name,
            self._config.embedding_dimension,
            configs.key_dtype(self._config),
            configs.padding_key(self._config),
            bias=self._config.bias,
        )
        self._answers = functools.partial(place.answers_for, name)
        workers = strategies.multi_worker()
        if workers and not place.address:
            raise ValueError(
                f"service_address is '', but under MultiWorkerMirroredStrategy table \"{name}\" "
                "needs a server, or each worker would train rows of its own."
            )
        devices = strategies.shard_devices()
        outside_traces(lambda: self._create_state(config, place, devices, workers))

    def _create_state(
        self,
        given: DynamicEmbeddingConfig,
        place: Place,
        shard_devices: list[str],
        workers: tf.distribute.Strategy | None,
    ) -> None:
        self._resource: LocalResource | RemoteResource | ShardedResource
        arguments = self._config, self.name, place, self._auto_apply
        if place.address:
            self._resource = RemoteResource(Handle(*arguments))
            self._own_backend = Backend(self._args, [self._resource.handle], workers)
            self._open(self._resource, given, place)
        elif count := len(shard_devices):
            if given.HasField("max_size") and given.max_size < count:
                raise ValueError(
                    f"max_size is {given.max_size}, but each of {count} shards needs a row."
                )
            shards = [
                LocalResource(*arguments, device, shard=index, shards=count)
                for index, device in enumerate(shard_devices)
            ]
            self._own_backend = ShardedBackend(self._args, self._config, shards, shard_devices)
            self._resource = ShardedResource(self._own_backend)
        else:
            self._resource = LocalResource(*arguments)
            self._own_backend = Backend(self._args, [self._resource])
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
        existing = configs.with_defaults(DynamicEmbeddingConfig.FromString(found.config.numpy()))
        what = f'Table "{self.name}" at {place.address}'
        configs.check_same(given, existing, int(found.seed), what)
        self._config.seed = existing.seed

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
        return configs.dtype(self._config)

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
        """Its own or, while an export is traced, one over a copy of the rows."""
        copies = stock.copies.get()
        if copies is None:
            return self._own_backend
        if id(self) not in copies:
            copies[id(self)] = stock.StockBackend(
                self._args, lambda: (self.config, self._own_backend.contents(with_tags=True))
            )
        return copies[id(self)]

    def __bool__(self) -> bool:
        return True

    def _map_keys(
        self, function: Callable[[tf.Tensor], tf.Tensor], keys: KeysLike
    ) -> tf.Tensor | tf.RaggedTensor:
        keys = self._args.keys("keys", keys)
        if isinstance(keys, tf.RaggedTensor):
            return keys.with_flat_values(function(keys.flat_values))
        return function(keys)

    @property
    def trainable(self) -> bool:
        """`False` freezes the rows; gradients still reach the inputs. Each call reads it anew."""
        return not self._freezing.holds()

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._freezing.set_trainable(_checks.flag("trainable", value))

    def frozen(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which `trainable` is `False`. Other threads go on training.

        Either the forward pass or the `tape.gradient` may be inside it.

        >>> table, query = carls.Table(2), tf.Variable([[1.0, 1.0]])
        >>> with table.frozen(), tf.GradientTape() as tape:
        ...     loss = table.sampled_softmax_loss(["tea"], query, 4)
        >>> tape.gradient(loss, query).shape, len(table)
        (TensorShape([1, 2]), 0)
        """
        return self._freezing.block()

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """What to ask `tape.gradient` for, to train the table. Their gradient is always zero."""
        return [self._anchor]

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        if save_type == "savedmodel":
            children["_resource"] = self._resource.for_saved_model()
        return children

"""A table's identity and resource, which all its methods share."""

import contextlib
import itertools
from typing import Any

import keras
import tensorflow as tf

from carls_ops import _arguments, _checks, _config, _stock, _strategies
from carls_ops._eager import outside_traces
from carls_ops._freezing import Freezing
from carls_ops._remote import Credentials, Place
from carls_ops._resource import Handle, LocalResource, RemoteResource
from carls_ops._sharded import ShardedResource
from carls_ops._single import Single
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import CandidateSamplerConfig
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

_unnamed = itertools.count(1)


class Base(tf.Module):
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
        self._backend: Any
        arguments = self._config, self.name, place, self._auto_apply
        if place.address:
            self._resource = RemoteResource(Handle(*arguments))
            self._backend = Single(self._resource, workers)
            self._open(given, place)
        elif shard_devices:
            self._resource = ShardedResource(*arguments, shard_devices)
            self._backend = self._resource.ops
        else:
            self._resource = LocalResource(*arguments)
            self._backend = Single(self._resource, workers)
        # A tape records only what depends on a variable. This one stays zero.
        with tf.device("/CPU:0"):  # Where the table's ops are.
            if keras.backend.backend() == "tensorflow":
                self._anchor = keras.Variable(0.0, dtype="float32", autocast=False, name="anchor")
                # tf.Module looks for TensorFlow's variables, not Keras's.
                self._anchor_value = self._anchor.value
            else:  # A tape would not watch another backend's variable.
                self._anchor = self._anchor_value = tf.Variable(0.0, name="anchor")

    def _open(self, given: DynamicEmbeddingConfig, place: Place) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError(
                f'Table "{self.name}" is remote, so it cannot be made in a tf.Graph.'
            )
        credentials = place.credentials or Credentials()
        found = self._backend.open(credentials._token, credentials._root_certificates)
        existing = _config.with_defaults(DynamicEmbeddingConfig.FromString(found.config.numpy()))
        _config.check_same(
            given, existing, int(found.seed), f'Table "{self.name}" at {place.address}'
        )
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
                config.seed = int(self._backend.stats().seed)
        return config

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
    def _ops(self) -> Any:
        """The table's ops: a `Single`, or a `Sharded` with the same methods."""
        _stock.refuse_while_exporting(self.name)
        return self._backend

    def _sampler_of(self, sampler: CandidateSamplerConfig | None) -> bytes:
        return self._sampler if sampler is None else _config.serialize_sampler(sampler)

    def __repr__(self) -> str:
        return f"<carls_ops.Table {self.name!r}, dim={self.dim}, key_dtype={self.key_dtype!r}>"

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        if save_type == "savedmodel":
            children["_resource"] = self._resource.for_saved_model()
        return children

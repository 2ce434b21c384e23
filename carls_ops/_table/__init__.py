"""The table. Its methods are in the other modules here, by subject."""

import os
from typing import Any

import keras
import tensorflow as tf

from carls_ops import (
    _arguments,
    _checks,
    _config,
    _gradients,  # noqa: F401 - registers them.
    _keras_saving,
    _vector_files,
)
from carls_ops._native import ops
from carls_ops._remote import Credentials, Place
from carls_ops._table.losses import Losses, SampledLogits
from carls_ops._table.negatives import Negatives, SampledNegatives
from carls_ops._table.saving import Saving, Snapshot
from carls_ops._table.search import SampleResult, Search, TopKResult
from carls_ops._table.steps import Steps
from carls_ops.dynamic_embedding_config_pb2 import (
    DynamicEmbeddingConfig,
    EmbeddingInitializer,
    GradientDescentConfig,
)

__all__ = [
    "SampleResult",
    "SampledLogits",
    "SampledNegatives",
    "Snapshot",
    "Table",
    "TopKResult",
    "tables_in",
]


@keras.saving.register_keras_serializable(package="carls_ops")
class Table(Steps, Losses, Negatives, Search, Saving):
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
        min_count: How often training must count a key before it gets a row, at most 65,535.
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
        padding_key: str | bytes | int | None = None,
        initializer: EmbeddingInitializer | None = None,
        optimizer: GradientDescentConfig | None = None,
        seed: int | None = None,
        min_count: int = 1,
        max_size: int | None = None,
        auto_apply: bool = True,
        service_address: str = "",
        timeout_ms: int = -1,
        credentials: Credentials | None = None,
    ) -> None:
        config = _config.from_options(dim, key_dtype, padding_key, initializer, optimizer, seed)
        config.min_count = _checks.integer("min_count", min_count)
        if max_size is not None:
            config.max_size = _checks.integer("max_size", max_size)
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
    def load(cls, path: Any) -> "Table":
        """Returns a local table with the name, options and state that `save` wrote to `path`."""
        return cls._from_source(_arguments.path("path", path))

    @classmethod
    def load_word2vec(cls, path: str | os.PathLike[str], **table_options: Any) -> "Table":
        """Returns a new table of the vectors in a word2vec or GloVe file, in their order.

        The file may be text or binary, and compressed with gzip, bzip2, xz or Zstandard, or the
        one file in a `.zip`. `table_options` are `Table`'s but for `dim`.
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
            table = cls.from_proto(
                config, name=header.name.numpy().decode(), auto_apply=bool(header.auto_apply)
            )
            table._ops.restore(source, optimizer_state=True)
        return table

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


def _unpickle(parts: list[bytes], trainable: bool = True) -> Table:
    """Pickles refer to this function by its module and name, so both must stay."""
    table = Table._from_source(tf.constant(parts))
    table.trainable = trainable
    return table


def tables_in(model: Any) -> list[Table]:
    """Returns the tables that a checkpoint of a Keras model or a `tf.Module` would hold."""
    return [
        found for found in tf.train.TrackableView(model).descendants() if isinstance(found, Table)
    ]

"""The table. Its methods check and convert their arguments, and leave the work to its backend.

This module has the ways to make one, and those beside it the rest.
"""

import dataclasses
import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from carls_lite import _checks, _paths
from carls_lite._credentials import Credentials, Place
from carls_ops._arguments import configs, conversions
from carls_ops._arguments.conversions import PathLike
from carls_ops._base import errors, internals
from carls_ops._base.native import kernels, ops
from carls_ops._files import parquet, word2vec
from carls_ops._table import keras_saving, saved_parts
from carls_ops._table.files import Files, showing_progress
from carls_ops._table.losses import Losses
from carls_ops._table.rows import Rows
from carls_ops._table.searches import Searches
from carls_ops._table.steps import Steps
from carls_ops._training import gradients  # noqa: F401 - registers them.
from carls_ops.dynamic_embedding_config_pb2 import (
    DynamicEmbeddingConfig,
    EmbeddingInitializer,
    GradientDescentConfig,
)

_HERE = Place()


@keras.saving.register_keras_serializable(package="carls_ops")
class Table(Files, Steps, Searches, Losses, Rows):
    """Maps keys to trainable rows, and grows as it is trained.

    A `tape.gradient` that is asked for its `trainable_variables` trains it with its own optimizer:
    all gradients of the backward pass are summed by key, and applied as one step.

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
        bias: Gives each row one more trained number, which starts at 0. A key's score is then its
            similarity over the temperature, plus its bias. `lookup` and `neighbors` ignore it.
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
        directory: Working space on a fast local disk, for the rows that `max_memory` does not hold.
            It keeps nothing: that is for `save` and archives. No save or config holds these two.
        max_memory: Bytes, or a size such as `"4GiB"`, for all that the table has for its rows.
    """

    def __init__(
        self,
        dim: int,
        *,
        name: str | None = None,
        key_dtype: str | tf.DType = "string",
        dtype: str | tf.DType = "float32",
        bias: bool = False,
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
        directory: str | os.PathLike[str] | None = None,
        max_memory: int | str | None = None,
    ) -> None:
        dim = _checks.integer("dim", dim, 1, kernels.MAX_DIM)
        config = DynamicEmbeddingConfig(embedding_dimension=dim, bias=_checks.flag("bias", bias))
        configs.set_keys(config, key_dtype, padding_key)
        if initializer is not None:
            hint = " from carls.initializers"
            _checks.instance("initializer", initializer, EmbeddingInitializer, hint)
            config.knowledge_bank_config.initializer.CopyFrom(initializer)
        if optimizer is not None:
            hint = " from carls.optimizers"
            _checks.instance("optimizer", optimizer, GradientDescentConfig, hint)
            config.gradient_descent_config.CopyFrom(optimizer)
        if seed is not None:
            config.seed = _checks.integer("seed", seed)
        configs.set_dtype(config, dtype)
        config.min_count = _checks.integer("min_count", min_count)
        if max_size is not None:
            config.max_size = _checks.integer("max_size", max_size)
        if sketch_bytes is not None:
            config.sketch_bytes = _checks.integer("sketch_bytes", sketch_bytes)
        place = Place(service_address, timeout_ms, credentials, True, directory, max_memory)
        self._create(config, name, place, auto_apply)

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
        directory: str | os.PathLike[str] | None = None,
        max_memory: int | str | None = None,
    ) -> "Table":
        """Returns a table with this config. What it leaves unset takes `Table`'s default."""
        _checks.instance("de_config", de_config, DynamicEmbeddingConfig)
        table = cls.__new__(cls)
        place = Place(service_address, timeout_ms, credentials, True, directory, max_memory)
        table._create(de_config, name, place, auto_apply)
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
        with errors.as_tensorflows():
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
        directory: str | os.PathLike[str] | None = None,
        max_memory: int | str | None = None,
    ) -> "Table":
        """Returns a table with the name, options and state that `save` wrote to `path`.

        Args:
            path: In any of TensorFlow's file systems.
            optimizer: If it is not the saved one, the slots, the step and the rate start anew.
            service_address: Fills a table on this server. One that is there under the name must
                have the same options, and loses its rows.
            name: In place of the saved one.
            credentials: For that server.
            directory: As for `Table`.
            max_memory: As for `Table`.
        """
        source = conversions.path("path", path)
        place = Place(service_address, -1, credentials, True, directory, max_memory)
        with showing_progress("Loading", path):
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
        with word2vec.Reader(path) as reader:
            table = cls(reader.dim, **table_options)
            for keys, values in reader.new_rows(table, limit):
                table.assign(keys, values)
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
            path: As pandas, Polars, Spark or `save_parquet` write it.
            key: The column of the keys, which are distinct. Its type decides `key_dtype`.
            vector: The column of lists of numbers. A column `count` gives the counts, and one
                named `bias` the biases, unless `bias=False` is among the options.
            **table_options: `Table`'s, but for `dim`.
        """
        return parquet.read(_paths.checked("path", path), key, vector, cls, table_options)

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
            is_saved_optimizer = configs.set_optimizer(config, optimizer)
            if place.address:  # The restore brings the seed, whichever the table there has.
                config.ClearField("seed")
            table = cls.__new__(cls)
            name = header.name.numpy().decode() if name is None else name
            table._create(config, name, place, bool(header.auto_apply))
            table._backend.restore(source, optimizer_state=is_saved_optimizer)
        return table

    def save_own_variables(self, store: Any) -> None:
        """Keras calls this to save the table."""
        for number, part in enumerate(saved_parts.of(self)):
            store[str(number)] = np.frombuffer(part, np.uint8)

    def load_own_variables(self, store: Any) -> None:
        """Keras calls this to restore the table."""
        keras_saving.read(self, store)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table._unpickle, (list(self.snapshot().parts.numpy()), self._freezing.trainable)

    @classmethod
    def _unpickle(cls, parts: list[bytes], trainable: bool = True) -> "Table":
        """Pickles refer to this by its name."""
        table = cls._from_source(tf.constant(parts))
        table.trainable = trainable
        return table

    def get_config(self) -> dict[str, Any]:
        """Returns the name and options for Keras, without the rows."""
        if internals.is_saving_legacy_format():
            raise ValueError(
                f'The legacy .h5 format cannot hold the rows of table "{self.name}". Save to a '
                "path that ends in .keras or .weights.h5."
            )
        return {
            "name": self.name,
            "config": configs.to_text(self._config),
            "auto_apply": self.auto_apply,
            "trainable": self._freezing.trainable,
            **keras_saving.place_of(self),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Table":
        """Returns an empty, local table from a result of `get_config`.

        If Keras's `custom_objects` have a table under its name, it returns that one instead.
        """
        proto = configs.from_text(DynamicEmbeddingConfig, config["config"])
        given = keras_saving.attached_table(config["name"], proto, config.get("remote", False))
        if given is not None:
            keras_saving.attached.add(given)
            return given
        table = cls.from_proto(
            proto, name=config["name"], auto_apply=config.get("auto_apply", True)
        )
        table.trainable = config.get("trainable", True)
        return table

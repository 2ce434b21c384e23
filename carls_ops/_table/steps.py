"""The optimizer's steps, its rate and its state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments import configs, conversions
from carls_ops._arguments.conversions import KeysLike, Scalar
from carls_ops._backends.core import Core
from carls_ops._base.native import kernels, ops
from carls_ops._table import keras_saving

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


class Steps(Core):
    @property
    def step(self) -> tf.Tensor:
        """The number of optimizer steps applied so far."""
        return self._backend.stats().step

    def flush(self) -> None:
        """Applies a layer's gradient that no optimizer has taken, as any other call would."""
        self._backend.flush()

    @property
    def auto_apply(self) -> bool:
        """Whether a gradient is applied at once, and not left for `apply_gradients`."""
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
        scale = conversions.number("scale", scale, kernels.check_finite)
        self._backend.on_each(ops.carls_apply_gradients, scale)

    def gradient_norm(self) -> tf.Tensor:
        """Returns the Euclidean norm of the waiting gradients, summed by key."""
        self._require_manual("gradient_norm")
        return self._backend.gradient_norm()

    @property
    def learning_rate(self) -> tf.Tensor:
        """Its own rate, less what the Keras optimizer that last stepped it has taken off."""
        return self._backend.stats().learning_rate * self._backend.on_each(ops.carls_rate_factor)[0]

    def set_learning_rate(self, value: Scalar) -> None:
        """Sets the rate of the steps to come, for all the table's clients. `config` stays."""
        rate = conversions.number("learning_rate", value, kernels.check_positive)
        self._backend.on_each(ops.carls_set_learning_rate, rate)

    @property
    def slot_names(self) -> list[str]:
        """The names of the optimizer's state for each row."""
        return list(configs.slots(self._config))

    def slot(self, name: str, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns a slot of each key, `[..., dim]`, or `[..., 1]` under row-wise Adagrad.

        An unknown key has what a new row would, and the padding key has zeros.
        """
        slots = configs.slots(self._config)
        if not slots:
            raise ValueError(f'name is {name!r}, but the optimizer of "{self.name}" has no slots.')
        columns = slots[_checks.choice("name", name, slots)]

        def read(flat: tf.Tensor) -> tf.Tensor:
            found = self._backend.by_key(ops.carls_slots, flat)[..., columns.start : columns.stop]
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
        keras_saving.keeping_rate.append(self)
        try:
            yield
        finally:
            keras_saving.keeping_rate.remove(self)
            self._backend.on_each(ops.carls_set_learning_rate, rate)

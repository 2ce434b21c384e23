"""Control of a table's training."""

from typing import Any

import keras
import tensorflow as tf

from carls_ops import _arguments, _checks, _config
from carls_ops._native import kernels
from carls_ops._table.rows import Rows

_STATS = ("rows", "bytes", "step", "admissions", "evictions", "shard_rows")


class Steps(Rows):
    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """What to pass to `tape.gradient` when a model has no other weights."""
        return [self._anchor]

    @property
    def step(self) -> tf.Tensor:
        """The number of optimizer steps applied so far."""
        return self._ops.stats().step

    def flush(self) -> None:
        """Applies the waiting step now, as any other call would. Not with `auto_apply=False`."""
        self._ops.flush()

    @property
    def auto_apply(self) -> bool:
        """Whether the table's next call applies the waiting step."""
        return self._auto_apply

    def apply_gradients(self, scale: float | tf.Tensor = 1.0) -> None:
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
        self._ops.apply_gradients(_arguments.number("scale", scale, kernels.check_finite))

    def gradient_norm(self) -> tf.Tensor:
        """Returns the Euclidean norm of the waiting gradients, summed by key."""
        self._require_manual("gradient_norm")
        return self._ops.gradient_norm()

    @property
    def learning_rate(self) -> tf.Tensor:
        """The rate of the next step."""
        return self._ops.stats().learning_rate

    def set_learning_rate(self, value: float | tf.Tensor) -> None:
        """Sets the rate of the steps to come, for all the table's clients. `config` stays."""
        rate = _arguments.number("learning_rate", value, kernels.check_positive)
        self._ops.set_learning_rate(rate)

    @property
    def slot_names(self) -> list[str]:
        """The names of the optimizer's state for each row."""
        return list(_config.slots(self._config))

    def slot(self, name: str, keys: Any) -> tf.Tensor | tf.RaggedTensor:
        """Returns a slot of each key, `[..., dim]`, or `[..., 1]` under row-wise Adagrad.

        An unknown key has what a new row would, and the padding key has zeros.
        """
        slots = _config.slots(self._config)
        if not slots:
            raise ValueError(f'name is {name!r}, but the optimizer of "{self.name}" has no slots.')
        columns = slots[_checks.choice("name", name, slots)]

        def read(flat: tf.Tensor) -> tf.Tensor:
            found = self._ops.slots(flat)[..., columns.start : columns.stop]
            return tf.ensure_shape(found, flat.shape.concatenate([len(columns)]))

        return self._map_keys(read, keys)

    def stats(self) -> dict[str, Any]:
        """Returns the table's figures: ints, or scalar tensors while a graph is traced.

        They are `"rows"`, `"step"`, about the `"bytes"` in use, the `"admissions"` of rows by
        training, and the `"evictions"` by `max_size`. A sharded table adds up those of its shards,
        takes their largest step, and lists the rows of each in `"shard_rows"`.
        """
        found = self._ops.stats()._asdict()
        stats = {name: found[name] for name in _STATS if name in found}
        if not tf.executing_eagerly():
            return stats
        return {name: value.numpy().tolist() for name, value in stats.items()}

    def _require_manual(self, method: str) -> None:
        if self._auto_apply:
            raise ValueError(
                f'{method} needs auto_apply=False, but table "{self.name}" applies its own steps.'
            )

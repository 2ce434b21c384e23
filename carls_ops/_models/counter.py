"""Counts keys."""

from typing import Any

import tensorflow as tf

from carls_ops import initializers, optimizers, samplers
from carls_ops._arguments.conversions import Count, KeysLike
from carls_ops._base.internals import Saveable
from carls_ops._base.results import MostCommon
from carls_ops._table.table import Table

_NOT_FOR_COUNTS = ("dim", "dtype", "bias", "initializer", "optimizer", "auto_apply")


# Not a tf.Module, whose owner would list a variable that never gets a gradient.
class Counter(tf.__internal__.tracking.AutoTrackable, Saveable):
    """Counts keys that have no vectors of their own, such as a vocabulary or a tower's items.

    It works wherever a table does, and is saved with the module or layer that holds it.

    >>> words = carls.Counter(min_count=2)
    >>> words.update(["tea", "jam", "tea"])
    >>> words.counts(["tea", "jam"]).numpy().tolist(), int(words.total())
    ([2, 0], 2)

    Args:
        **options: Those of `Table` that are not about values: `name`, `key_dtype`, `padding_key`,
            `seed`, `min_count`, `sketch_bytes`, `max_size`, and those of a server.

    Attributes:
        table: Holds the counts, beside one unused 16-bit value a key. Use it to save, sample, age
            or remove them.
    """

    def __init__(self, **options: Any) -> None:
        for name in _NOT_FOR_COUNTS:
            if name in options:
                raise TypeError(f"{name} is {options[name]!r}, but a Counter has no values.")
        self.table = Table(
            1,
            dtype="float16",
            initializer=initializers.zeros(),
            optimizer=optimizers.sgd(),
            **options,
        )

    def update(self, keys: KeysLike) -> None:
        """Counts each key once for each time that it is given. Padding is not counted."""
        with tf.GradientTape() as tape:
            rows = self.table.lookup(self.table._args.flat_keys("keys", keys))
        tape.gradient(rows, self.table.trainable_variables, tf.zeros_like(rows))

    def counts(self, keys: KeysLike) -> tf.Tensor | tf.RaggedTensor:
        """Returns each key's count, which is 0 until it has reached `min_count`."""
        return self.table.counts(keys)

    def total(self) -> tf.Tensor:
        """Returns the sum of all counts, as a float64 scalar with about seven right digits."""
        table = self.table
        by_count = table._sampler_of(samplers.frequency(power=1))
        _, weight = table._backend.weigh(tf.constant([], table.key_dtype), by_count)
        return weight - tf.cast(table.size(), tf.float64)  # A key weighs its count and one more.

    def most_common(self, n: Count) -> MostCommon:
        """Returns the `n` most counted keys and their counts."""
        return self.table.most_common(n)

    def __len__(self) -> int:
        return len(self.table)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), {"table": self.table}

    def __setstate__(self, state: dict[str, Table]) -> None:
        self.table = state["table"]

"""Reading and writing a table's rows."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from carls_ops import _checks, _row_state, _stock
from carls_ops._table.base import Base


class Rows(Base):
    def size(self) -> tf.Tensor:
        """Returns the number of rows, as a scalar tensor."""
        if frozen := _stock.frozen(self):
            return frozen.size()
        return self._ops.stats().rows

    def __len__(self) -> int:
        if not tf.executing_eagerly():
            raise TypeError("len(table) has no value while a graph is traced. Use table.size().")
        return int(self.size())

    def __bool__(self) -> bool:
        return True

    def lookup(self, keys: Any, training: bool | None = True, *, count: bool = True) -> Any:
        """Returns a row for each key, `[..., dim]`, ragged if `keys` is. It adds no row.

        Args:
            keys: A tensor of any rank, a ragged or sparse tensor, an array, a list, a set or a
                pandas column; or a dict of any of these, which gives a dict of rows. A missing
                value is padding, and so is a gap in a sparse tensor, whose rows come back dense.
            training: With `True`, an unknown key reads as its initial value and gets a row when its
                gradient arrives. With `False` it reads as the initializer's mean, and there is no
                gradient. `None` reads as `False` does and trains as `True` does.
            count: With `False`, the keys train as negatives do: none is counted or gets a row.
        """
        trains = training is None or _checks.flag("training", training)
        anchor = self._anchor_value if trains else None
        count = _checks.flag("count", count)

        def rows_of(name: str, value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: rows_of(f"{name}[{key!r}]", part) for key, part in value.items()}
            return self._lookup(self._args.keys(name, value), bool(training), anchor, count)[0]

        return rows_of("keys", keys)

    def add(self, keys: Any) -> None:
        """Gives each key that has no row one with its initial value."""
        self._ops.add(self._args.flat_keys("keys", keys))

    def assign(
        self, keys: Any, values: Any, *, counts: Any = None, slots: Mapping[str, Any] | None = None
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
        self._ops.assign(
            keys,
            values,
            _row_state.counts(counts, keys),
            *_row_state.slots(slots, keys, self._config),
        )

    def remove(self, keys: Any) -> None:
        """Removes these keys' rows, with their counts and optimizer state. Ignores unknown keys."""
        self._ops.remove(self._args.flat_keys("keys", keys))

    def contains(self, keys: Any) -> tf.Tensor | tf.RaggedTensor:
        """Returns whether each key has a row."""
        if frozen := _stock.frozen(self):
            return self._map_keys(frozen.contains, keys)
        return self._map_keys(lambda flat: self._ops.counts(flat).stored, keys)

    def counts(self, keys: Any) -> tf.Tensor | tf.RaggedTensor:
        """Returns how often each key was trained as a lookup or a positive; 0 without a row."""
        return self._map_keys(lambda flat: self._ops.counts(flat).counts, keys)

    def to_tensors(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns all keys and their rows, in the order added until a row is removed."""
        keys, values = self._ops.to_tensors(key_type=self._args.key_dtype, dim=self.dim)
        return keys, values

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
        anchor = anchor if self.trainable else None
        values, _, probe = self._ops.lookup(
            0.0 if anchor is None else anchor,
            keys,
            dim=self.dim,
            unknown="initial_value" if initial_values else "mean",
            count=count,
        )
        return (tf.stop_gradient(values), None) if anchor is None else (values, probe)

    def _map_keys(
        self, function: Callable[[tf.Tensor], tf.Tensor], keys: Any
    ) -> tf.Tensor | tf.RaggedTensor:
        keys = self._args.keys("keys", keys)
        if isinstance(keys, tf.RaggedTensor):
            return keys.with_flat_values(function(keys.flat_values))
        return function(keys)

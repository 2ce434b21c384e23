"""Lists tables among Keras's weights, so that whatever copies the weights copies the rows."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from carls_ops._arguments import configs
from carls_ops._base import internals
from carls_ops._base.native import ops
from carls_ops._base.results import Snapshot
from carls_ops._models.counter import Counter
from carls_ops._table.saved_parts import PART_BYTES
from carls_ops._table.table import Table
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

_MOST_VOID_BYTES = 2**31 - 1
_DEEPEST, _LONGEST = 6, 256
_HOLDERS = tf.Module | Counter | keras.Layer
_STATE_KEY = "carls_tables"


class RowWeight(keras.Variable):
    """A weight of shape `()` whose one element is a table's save. Keras's files pass it over."""

    def __init__(self, table: Table) -> None:
        # It may be asked for where no variable can be made.
        internals.borrow(self, table._anchor, f"{table.name}/rows")
        self._table = table

    def save(self) -> np.ndarray:
        parts = self._table.snapshot().parts
        saved = np.empty(int(tf.reduce_sum(tf.cast(tf.strings.length(parts), tf.int64))), np.uint8)
        start = 0
        for part in (np.frombuffer(own.numpy(), np.uint8) for own in parts):
            saved[start : (start := start + len(part))] = part
        return saved

    def load(self, saved: np.ndarray) -> None:
        """As `set_weights` leaves Keras's optimizer alone, this keeps the kind and the rate."""
        table = self._table
        starts = range(0, len(saved), PART_BYTES)
        parts = tf.concat([[saved[at : at + PART_BYTES].tobytes()] for at in starts], 0)
        header = ops.carls_inspect(parts, verify=False)
        config = DynamicEmbeddingConfig.FromString(header.config.numpy())
        fits = configs.slots(configs.with_defaults(config)) == configs.slots(table._config)
        with table.keep_learning_rate():
            table.restore(Snapshot(parts), optimizer_state=fits)

    def numpy(self) -> np.ndarray:
        saved = self.save()
        if len(saved) <= _MOST_VOID_BYTES:
            return saved.view(f"V{len(saved)}").reshape(())
        holder = np.empty((), object)
        holder[()] = saved
        return holder

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.numpy()

    def assign(self, value: Any) -> Any:
        if isinstance(value, RowWeight):
            self.load(value.save())
        elif isinstance(value, np.ndarray | np.void) and value.dtype.kind == "V":
            self.load(np.asarray(value).reshape(-1).view(np.uint8))
        elif isinstance(value, np.ndarray) and isinstance(value[()], np.ndarray) and not value.ndim:
            self.load(value[()])
        else:
            raise TypeError(
                f'This weight holds the rows of table "{self._table.name}", and can only be set to '
                f"another such weight or to what get_weights returned for one, not to {value!r}. "
                "To set rows from numbers, use table.assign(keys, values)."
            )
        return value


def _held_by(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields the tables and layers in a container or a `tf.Module`, with their paths."""
    if isinstance(value, Table | Counter | keras.Layer):
        yield path, value.table if isinstance(value, Counter) else value
    elif isinstance(value, tf.Module):
        yield from _held_by(internals.attributes_of(value), (*path, ""))
    elif isinstance(value, dict | list | tuple) and len(path) < _DEEPEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if len(value) > _LONGEST and not isinstance(item, _HOLDERS):
                return  # Such as a vocabulary.
            if isinstance(item, _HOLDERS | dict | list | tuple):
                yield from _held_by(item, (*path, key))


def tables_of(layer: keras.Layer) -> list[Table]:
    """Returns those that it holds itself, and not through another layer."""
    held = _held_by(internals.attributes_of(layer))
    return [part for _, part in held if isinstance(part, Table)]


@internals.around("weights")
def _weights(proceed: Callable[..., list[Any]], layer: keras.Layer) -> list[Any]:
    weights = proceed(layer)
    for table in tables_of(layer):
        if "_row_weight" not in vars(table):
            # Hidden from tf.Module and from checkpoints.
            table._row_weight = SimpleNamespace(weight=RowWeight(table))
        if not any(weight is table._row_weight.weight for weight in weights):
            weights.append(table._row_weight.weight)
    return weights


def of(layer: keras.Layer) -> list[RowWeight]:
    return [weight for weight in layer.weights if isinstance(weight, RowWeight)]


def _contained(layer: keras.Layer) -> dict[str, Table]:
    """Returns the tables in its lists and dicts, into which a checkpoint does not look."""
    found: dict[str, Table] = {}
    for path, part in _held_by(internals.containers_of(layer)):
        tables = [part] if isinstance(part, Table) else [weight._table for weight in of(part)]
        found |= {"/".join(map(str, (*path, place))): own for place, own in enumerate(tables)}
    return found


@internals.around("children")
def _children(
    proceed: Callable[..., Any], layer: keras.Layer, save_type: Any = "checkpoint", **keywords: Any
) -> Any:
    children = proceed(layer, save_type, **keywords)
    return {**children, **_contained(layer)} if save_type == "checkpoint" else children


@internals.around("get state")
def _get_state(proceed: Callable[..., Any], model: keras.Model, *rest: Any, **keywords: Any) -> Any:
    tree = proceed(model, *rest, **keywords)
    if saves := {str(place): weight.save() for place, weight in enumerate(of(model))}:
        tree["non_trainable_variables"][_STATE_KEY] = saves
    return tree


@internals.around("set state")
def _set_state(proceed: Callable[..., Any], model: keras.Model, state_tree: Any) -> Any:
    has_weights = {"trainable_variables", "non_trainable_variables"} & set(state_tree)
    weights = of(model) if has_weights else []
    saves = state_tree.get("non_trainable_variables", {}).get(_STATE_KEY, {})
    if weights and len(saves) != len(weights):
        raise ValueError(
            f"The model has {len(weights)} tables, but state_tree has the rows of {len(saves)}. "
            'get_state_tree puts them in its "non_trainable_variables".'
        )
    result = proceed(model, state_tree)
    for place, weight in enumerate(weights):
        weight.load(np.asarray(saves[str(place)], np.uint8))
    return result

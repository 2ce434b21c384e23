"""What every layer over tables does."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from carls_lite import _checks
from carls_ops._backends.backend import UNTRAINED, Reading
from carls_ops._base import internals, keras_steps
from carls_ops._keras import key_casts, row_weights
from carls_ops._table import keras_saving
from carls_ops._table.table import Table
from carls_ops._training import tickets, verdicts
from carls_ops._training.forward import Trainee

register = keras.saving.register_keras_serializable(package="carls_ops")


def serialize_table(table: Table) -> dict[str, Any]:
    config = keras.saving.serialize_keras_object(table)
    # Keras loads what has one id as one object. It would set the id too late for a table that is
    # tied across nested models.
    config["shared_object_id"] = id(table)
    return config


def deserialize_table(saved: dict[str, Any]) -> Table:
    # clone_model copies each layer by itself, and would untie a table that several hold.
    tables = keras_saving.memo()
    identity = Table, saved.get("shared_object_id", object())
    if identity not in tables:
        tables[identity] = keras.saving.deserialize_keras_object(saved)
    return tables[identity]


class BaseLayer(keras.layers.Layer):
    """Holds tables, which other layers may hold too."""

    def __init__(self, **kwargs: Any) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"Keras's backend is {keras.backend.backend()!r}, but these layers need "
                "'tensorflow'. Set KERAS_BACKEND=tensorflow."
            )
        # Under mixed precision too, scores and losses are computed in float32.
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.supports_jit = False
        self.supports_masking = True
        internals.take_any_arguments(self)

    def _named_tables(self) -> dict[str, Table]:
        """Returns its tables by the names that files know them by."""
        raise NotImplementedError

    def _all_tables(self) -> list[Table]:
        return list(dict.fromkeys(self._named_tables().values()))

    def _config_of(self, *attributes: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in attributes}

    def _check_xla(self) -> None:
        """Keras keeps XLA from the layers that exist at `compile`, but knows of no later one."""
        step = keras_steps.running.get()
        if step and step.model.jit_compile and not tf.executing_eagerly():
            raise ValueError(
                f"The model has jit_compile=True, but XLA cannot compile layer {self.name!r}, "
                "which Keras did not know of when it chose. Make the layer in the model's "
                "__init__, or pass jit_compile=False to compile."
            )

    def build(self, input_shape: Any = None) -> None:
        """The layer's weights do not depend on its inputs."""

    def count_params(self) -> int:
        """Returns the number of weights and of its tables' values, which `summary` shows."""
        values = sum((own._rows_at_a_glance() or 0) * own.dim for own in self._all_tables())
        return super().count_params() - len(row_weights.of(self)) + values


class TableLayer(BaseLayer):
    """Holds one table."""

    def __init__(self, table: Table, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = _checks.instance("table", table, Table)

    def _named_tables(self) -> dict[str, Table]:
        return {"table": self.table}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "table": serialize_table(self.table)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TableLayer":
        return cls(**{**config, "table": deserialize_table(config["table"])})


class _Anchor(keras.Variable):
    """A layer's weight that stands for its rows. Its value is `_training/steering.py`'s to use."""

    def __init__(self, tables: dict[str, Table]) -> None:
        super().__init__("zeros", (), "float32", autocast=False, name="anchor")
        self._tables = tables

    # A checkpoint of an optimizer, or of a list of weights, reaches no layer.
    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return dict(self._tables) if save_type == "checkpoint" else {}


class Trains(BaseLayer):
    """A layer through which its tables are trained."""

    def _add_anchor(self) -> None:
        # Keras freezes a layer by freezing its weights, so a tied table's own would not do.
        with tf.device("/CPU:0"), keras.name_scope(self.name, caller=self):
            self._own_anchor = _Anchor(self._named_tables())
        self._own_anchor.trainable = self.trainable
        verdicts.owner_for(self._own_anchor, self._all_tables()).is_anchor = True

    def _mode(self, training: bool | None) -> bool | None:
        """Keras passes no `training` through a model whose `call` lacks that argument."""
        self._check_xla()
        step = keras_steps.running.get()
        if training is None:
            return False if step and not step.trains else None
        return bool(training)

    def _trainee(self, mode: bool | None) -> Trainee | None:
        """Returns `None` if this call trains nothing."""
        if mode is False:
            return None
        if self.trainable:
            self.add_loss(tickets.probe(self._own_anchor))
        return Trainee(self._own_anchor)

    def _reading(self, training: bool | None) -> Reading:
        trainee = self._trainee(mode := self._mode(training))
        return Reading(trainee.of(self._all_tables()) if trainee else UNTRAINED, bool(mode))


class TrainingLayer(TableLayer, Trains):
    def __init__(self, table: Table, **kwargs: Any) -> None:
        super().__init__(table, **kwargs)
        self._add_anchor()


class LookupLayer(TrainingLayer):
    """A layer whose input is keys."""


@internals.around("sequential build")
def _build(proceed: Callable[..., Any], model: keras.Sequential, input_shape: Any = None) -> Any:
    """Without an Input, a Sequential would make one of its first layer's result's dtype."""
    layers = internals.sequence_of(model)
    is_shape = isinstance(input_shape, tuple | list | tf.TensorShape) and not any(
        map(keras.tree.is_nested, input_shape)
    )
    if layers and isinstance(layers[0], LookupLayer) and is_shape:
        input_shape = tuple(input_shape)
        first = keras.layers.InputLayer(batch_shape=input_shape, dtype=layers[0].table.key_dtype)
        layers.insert(0, first)
    result, inner = proceed(model, input_shape), internals.functional_of(model)
    if inner and any(padding is not None for padding in key_casts.paddings_of(inner)):
        model.autocast = False  # It would cast floats to its input's dtype before we check them.
    return result

"""What every layer over tables does."""

import collections
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from carls_lite import _checks
from carls_ops import _keras_calls, _strategies
from carls_ops._arguments import KeysLike
from carls_ops._feature_ops import Reading
from carls_ops._layers import key_casts, unreached
from carls_ops._native import ops
from carls_ops._table import Table

register = keras.saving.register_keras_serializable(package="carls_ops")


def serialize_table(table: Table) -> dict[str, Any]:
    config = keras.saving.serialize_keras_object(table)
    # Keras loads what has one id as one object. It would set the id too late for a table that is
    # tied across nested models.
    config["shared_object_id"] = id(table)
    return config


def deserialize_table(saved: dict[str, Any]) -> Table:
    # clone_model copies each layer by itself, and would untie a table that several hold.
    tables = _keras_calls.memo()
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
        # Keras's conversion would refuse arrays of strings. The table has its own.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True

    def _all_tables(self) -> Sequence[Table]:
        raise NotImplementedError

    def build(self, input_shape: Any = None) -> None:
        """The layer's weights do not depend on its inputs."""

    def count_params(self) -> int:
        """Returns the number of weights and of its tables' values, which `summary` shows."""
        tables = {id(table): table for table in self._all_tables()}.values()
        values = sum((table._rows_at_a_glance() or 0) * table.dim for table in tables)
        return super().count_params() + values

    @property
    def weights(self) -> list[keras.Variable]:
        """Keras's weights, which do not hold the rows."""
        unreached.check_weights_copy(self, self._all_tables())
        return super().weights

    @property
    def variables(self) -> list[keras.Variable]:
        """Keras's variables, which do not hold the rows."""
        unreached.check_state_tree(self._all_tables()[0])
        return super().variables


class TableLayer(BaseLayer):
    """Holds one table."""

    def __init__(self, table: Table, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = _checks.instance("table", table, Table)

    def _all_tables(self) -> Sequence[Table]:
        return [self.table]

    def _keys(self, name: str, keys: KeysLike) -> Any:
        """Returns an argument of `call` as the table's keys."""
        key_casts.check_data(self, self.table, name, keys)
        return self.table._args.keys(name, keys)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "table": serialize_table(self.table)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TableLayer":
        return cls(**{**config, "table": deserialize_table(config["table"])})


class _Confirmation(keras.constraints.Constraint):
    """Tells tables that the optimizer took its step: only then does Keras apply a constraint."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tuple(tables)

    def __call__(self, anchor: keras.Variable) -> tf.Tensor:
        unreached.check_optimizer(self._tables, _Confirmation)
        if not tf.executing_eagerly():
            with tf.init_scope():  # So that the tables wait for this from the first step on.
                self._confirm(send=False)
        self._confirm(send=True)
        return tf.zeros_like(anchor)

    def _confirm(self, send: bool) -> None:
        by_device = collections.defaultdict(list)
        for table in self._tables:
            for handle in table._backend.handles:
                by_device[handle.device].append(handle)
        _strategies.meet()
        for handles in by_device.values():
            ops.carls_confirm_all(handles, send=send)
        _strategies.meet()


class Trains(BaseLayer):
    """A layer through which its tables are trained."""

    def _add_anchor(self) -> None:
        # Keras freezes a layer by freezing its weights, so a tied table's own would not do.
        with tf.device("/CPU:0"):  # Where the table's ops are.
            self._own_anchor = self.add_weight(
                (),
                "zeros",
                dtype="float32",
                autocast=False,
                name="anchor",
                constraint=_Confirmation(self._all_tables()),
            )

    def _add_probe(self, probe: tf.Tensor | float, loss: tf.Tensor | None = None) -> None:
        """Adds `loss`, and a zero whose gradient tells the table the loss scale."""
        # Keras divides a layer's loss by this, which is no part of the scale.
        if (replicas := tf.distribute.get_strategy().num_replicas_in_sync) > 1:
            probe *= replicas
        self.add_loss(probe if loss is None else loss + probe)

    def _anchor(self, training: bool | None) -> tf.Tensor | None:
        """Returns the zero that makes a tape record the tables' op, if this call trains."""
        if not self.trainable or (training is not None and not training):
            return None
        anchors = [table._anchor_value for table in self._all_tables() if table.trainable]
        if not anchors:
            self.add_loss(0.0 * self._own_anchor.value)  # Else Keras warns that it has no gradient.
            return None
        return tf.add_n([self._own_anchor.value, *anchors])

    def _reading(self, training: bool | None) -> Reading:
        anchor = self._anchor(training)
        return Reading(0.0 if anchor is None else anchor, bool(training))


class TrainingLayer(TableLayer, Trains):
    def __init__(self, table: Table, **kwargs: Any) -> None:
        super().__init__(table, **kwargs)
        self._add_anchor()


class LookupLayer(TrainingLayer):
    """A layer whose input is keys."""

    @property
    def compute_dtype(self) -> str:
        """The dtype of the result."""
        # A Sequential without an Input makes one of its first layer's compute_dtype.
        if _keras_calls.direct_caller_is("build", keras.Sequential):
            return self.table.key_dtype
        return super().compute_dtype

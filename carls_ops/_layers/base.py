"""What every layer over a table does."""

from typing import Any

import keras
import tensorflow as tf

from carls_ops import _checks, _keras_calls
from carls_ops._arguments import KeysLike
from carls_ops._layers import key_casts, unreached
from carls_ops._table import Table

register = keras.saving.register_keras_serializable(package="carls_ops")


class TableLayer(keras.layers.Layer):
    """Holds a table, which other layers may hold too."""

    def __init__(self, table: Table, **kwargs: Any) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"Keras's backend is {keras.backend.backend()!r}, but these layers need "
                "'tensorflow'. Set KERAS_BACKEND=tensorflow."
            )
        # Under mixed precision too, scores and losses are computed in float32.
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.table = _checks.instance("table", table, Table)
        self.supports_jit = False
        self.supports_masking = True
        # Keras's conversion would refuse arrays of strings. The table has its own.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True

    def build(self, input_shape: Any = None) -> None:
        """The layer's weights do not depend on its inputs."""

    @property
    def weights(self) -> list[keras.Variable]:
        """Keras's weights, which do not hold the rows."""
        unreached.check_weights_copy(self)
        return super().weights

    @property
    def variables(self) -> list[keras.Variable]:
        """Keras's variables, which do not hold the rows."""
        unreached.check_state_tree(self)
        return super().variables

    def _keys(self, name: str, keys: KeysLike) -> Any:
        """Returns an argument of `call` as the table's keys."""
        key_casts.check_data(self, name, keys)
        return self.table._args.keys(name, keys)

    def get_config(self) -> dict[str, Any]:
        table = keras.saving.serialize_keras_object(self.table)
        # Keras loads what has one id as one object. It would set the id too late for a table that
        # is tied across nested models.
        table["shared_object_id"] = id(self.table)
        return {**super().get_config(), "table": table}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TableLayer":
        # clone_model copies each layer by itself, and would untie a table that several hold.
        tables, saved = _keras_calls.memo(), config["table"]
        identity = Table, saved.get("shared_object_id", object())
        if identity not in tables:
            tables[identity] = keras.saving.deserialize_keras_object(saved)
        return cls(**{**config, "table": tables[identity]})


class _Confirmation(keras.constraints.Constraint):
    """Tells the table that the optimizer took its step: only then does Keras apply a constraint."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __call__(self, anchor: keras.Variable) -> tf.Tensor:
        unreached.check_optimizer(self._table, _Confirmation)
        if not tf.executing_eagerly():
            with tf.init_scope():  # So that the table waits for this from the first step on.
                self._table._backend.confirm()
        self._table._backend.confirm()
        if self._table._address and self._table.auto_apply:
            # No call may follow the last step of `fit`, and other clients must see it.
            self._table._backend.flush()
        return tf.zeros_like(anchor)


class TrainingLayer(TableLayer):
    """A layer through which its table is trained."""

    def __init__(self, table: Table, **kwargs: Any) -> None:
        super().__init__(table, **kwargs)
        # Keras freezes a layer by freezing its weights, so a tied table's own would not do.
        with tf.device("/CPU:0"):  # Where the table's ops are.
            self._own_anchor = self.add_weight(
                (),
                "zeros",
                dtype="float32",
                autocast=False,
                name="anchor",
                constraint=_Confirmation(table),
            )

    def _add_probe(self, probe: tf.Tensor | float, loss: tf.Tensor | None = None) -> None:
        """Adds `loss`, and a zero whose gradient tells the table the loss scale."""
        # Keras divides a layer's loss by this, which is no part of the scale.
        if (replicas := tf.distribute.get_strategy().num_replicas_in_sync) > 1:
            probe *= replicas
        self.add_loss(probe if loss is None else loss + probe)

    def _anchor(self, training: bool | None) -> tf.Tensor | None:
        """Returns the zero that makes a tape record the table's op, if this call trains."""
        if not self.trainable or (training is not None and not training):
            return None
        if not self.table.trainable:
            self.add_loss(0.0 * self._own_anchor.value)  # Else Keras warns that it has no gradient.
            return None
        return self._own_anchor.value + self.table._anchor_value


class LookupLayer(TrainingLayer):
    """A layer whose input is keys."""

    @property
    def compute_dtype(self) -> str:
        """The dtype of the result."""
        # A Sequential without an Input makes one of its first layer's compute_dtype.
        if _keras_calls.direct_caller_is("build", keras.Sequential):
            return self.table.key_dtype
        return super().compute_dtype

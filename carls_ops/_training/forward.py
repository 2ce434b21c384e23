"""What a forward op needs so that its gradient can train tables."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from carls_ops._backends.backend import UNTRAINED, Training
from carls_ops._backends.core import Core
from carls_ops._base import internals, keras_steps
from carls_ops._base.native import ops
from carls_ops._training import tickets


class Trainee(NamedTuple):
    """Who may train in a call. See `_tickets.Use`."""

    anchor: keras.Variable | None = None
    by_name: bool = False

    def of(
        self, tables: Sequence[Core], similarity: str | None = None, inputs: Any = None
    ) -> Training:
        """Call it once for each forward call. A loss gives its `similarity` and `inputs`."""
        if not (tickets.may_be_recorded() and tables[0]._backend.is_live):
            return UNTRAINED
        layers = () if self.anchor is not None or self.by_name else _layers_around()
        graph = internals.current_graph()
        thawed = tuple(table for table in tables if not table._freezing.holds(graph))
        anchors = [table._anchor_value for table in thawed or tables]
        if self.anchor is not None:
            anchors.append(self.anchor.value)
        anchor = anchors[0] if len(anchors) == 1 else tf.add_n(anchors)
        is_fed = inputs is not None and (graph is not None or internals.any_tape_watches([inputs]))
        use = tickets.Use(thawed, layers, self.anchor, similarity, is_fed, self.by_name)
        # In a function, the ticket tells at each call whether our own layer is frozen.
        is_frozen = graph is None and use.is_layer_frozen
        if not thawed or is_frozen or (layers and not layers[0].trainable):
            if is_fed:  # The tables that feed it may still train.
                tickets.issue(dataclasses.replace(use, tables=tuple(tables)))
            return Training(anchor)
        return Training(anchor, tickets.issue(use), tuple(map(id, thawed)))


BARE, BY_NAME = Trainee(), Trainee(by_name=True)


def _layers_around() -> tuple[keras.Layer, ...]:
    """A model's own step, or its loss, may use a table outside of any `call`."""
    step = keras_steps.running.get()
    return tuple(internals.calling_layers()) or ((step.model,) if step else ())


def without_gradient(table: Core, values: Any, message: str, inputs: Any = 0.0) -> Any:
    """Returns `values`, whose gradient is an error with this message."""
    if not (tickets.may_be_recorded() and table._backend.is_live):
        return values
    if not tf.is_tensor(inputs) and BARE.of([table]).ticket is None:
        return values  # A frozen table's rows are constants.
    with tf.device("/CPU:0"):
        return ops.carls_undifferentiated(values, table._anchor_value, inputs, message)

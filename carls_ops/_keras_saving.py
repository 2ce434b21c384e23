"""Puts a table's state in Keras's weight files. What we use of Keras's internals is here."""

import weakref
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.saving.keras_saveable import KerasSaveable

# For each open file, the errors so far, by the id of the table's ops.
_failures: "weakref.WeakKeyDictionary[Any, dict[int, Exception]]" = weakref.WeakKeyDictionary()


class Saveable(KerasSaveable):
    """Keras saves such an object wherever in a model it is an attribute, and only once."""

    def _obj_type(self) -> str:
        return "Layer"


def refuse_legacy_format(table_name: str) -> None:
    if global_state.get_global_attribute("use_legacy_config", False):
        raise ValueError(
            f'The legacy .h5 format cannot hold the rows of table "{table_name}". Save to a path '
            "that ends in .keras or .weights.h5."
        )


def write(parts: tf.Tensor, store: Any) -> None:
    for number in range(len(parts)):
        store[str(number)] = np.frombuffer(parts[number].numpy(), np.uint8)


def read(table_ops: Any, table_name: str, store: Any) -> None:
    # After a failure Keras tries the table's other paths, and reports only the last error.
    failures = _failures.setdefault(store, {})
    if not store.keys():
        raise failures.get(id(table_ops)) or ValueError(
            f'The file has no rows for table "{table_name}" at its place in the model. Keras '
            "matches by attribute names and by the order of layers: have these changed?"
        )
    parts = [tf.constant([store[str(number)].tobytes()]) for number in range(len(store.keys()))]
    try:
        table_ops.restore(tf.concat(parts, 0), optimizer_state=True)
    except tf.errors.OpError as error:
        failures[id(table_ops)] = ValueError(error.message)
        raise

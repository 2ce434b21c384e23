"""Puts a table's state in Keras's weight files."""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from carls_ops._arguments import configs
from carls_ops._backends.backend import Stats
from carls_ops._base import internals
from carls_ops._base.eager import setting
from carls_ops._base.internals import Saveable
from carls_ops._base.native import ops
from carls_ops._table import saved_parts
from carls_ops._table.files import Files
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

_RESTORE_ADVICE = "Restore with optimizer_state=False"
_LOAD_WEIGHTS_ADVICE = "Pass skip_mismatch=True to load_weights"

# Loading a whole model does not overwrite these tables. `load_weights` still does.
attached: "weakref.WeakSet[Saveable]" = weakref.WeakSet()
# A table for each open `keep_learning_rate` block.
keeping_rate: list[Saveable] = []
# For each open file, the errors so far, by the id of the table.
_failures: "weakref.WeakKeyDictionary[Any, dict[int, Exception]]" = weakref.WeakKeyDictionary()
# The argument of the running `load_weights`, and the cache of the running `clone_model`.
_skips_mismatch: contextvars.ContextVar[bool | None] = contextvars.ContextVar("skips", default=None)
_cloned: contextvars.ContextVar[Any] = contextvars.ContextVar("cloned", default=None)


@internals.around("load weights")
def _load_weights(
    proceed: Callable[..., Any], model: Any, filepath: Any, skip_mismatch: bool = False, **rest: Any
) -> Any:
    with setting(_skips_mismatch, bool(skip_mismatch)):
        return proceed(model, filepath, skip_mismatch, **rest)


@internals.around("clone function")
def _clone_function(proceed: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    clone, seen = proceed(*arguments, **keywords), _cloned.get() or {"clones": True}

    def clone_layer(layer: keras.Layer) -> keras.Layer:
        with setting(_cloned, seen):
            return clone(layer)

    return clone_layer


def memo() -> dict[Any, Any]:
    """Returns a dict that lasts as long as the running `load_model` or `clone_model`."""
    loaded = internals.loaded_objects()
    return _cloned.get() or ({} if loaded is None else loaded)


def check_checkpoint(callback: keras.callbacks.ModelCheckpoint) -> None:
    if not callback.save_weights_only and str(callback.filepath).endswith((".h5", ".hdf5")):
        raise ValueError(
            f"ModelCheckpoint has the filepath {callback.filepath!r}, but the legacy .h5 format "
            "cannot hold a table's rows. End it in .keras, or in .weights.h5 with "
            "save_weights_only=True."
        )


def place_of(table: Files) -> dict[str, bool]:
    """Returns what a config says of the table's server. The address stays out of the file."""
    return {"remote": True} if table._address else {}


def attached_table(name: str, saved: DynamicEmbeddingConfig, was_remote: bool) -> Any:
    """Returns the table that `custom_objects` give in place of a saved one, or `None`."""
    given = keras.saving.get_registered_object(name)
    if isinstance(given, Saveable):
        saved = configs.with_defaults(saved, default_seed=0)
        wanted, found = (
            f"dim {config.embedding_dimension}, {configs.key_dtype(config).name} keys and the "
            f"padding key {configs.padding_key(config)!r}"
            for config in (saved, given._config)
        )
        if found != wanted:
            raise ValueError(f'custom_objects["{name}"] has {found}, but the model needs {wanted}.')
        return given
    if was_remote and "remote" not in (seen := memo()):
        seen["remote"] = True
        internals.warn(
            f'Table "{name}" was on a server, but this copy of the model has local tables, which '
            "no other client sees. To use a server's rows, give each such table by its name: "
            f'load_model(path, custom_objects={{"{name}": carls.Table(..., name="{name}", '
            "service_address=...)}). For pickle, deepcopy and clone_model, give the same dict to "
            "keras.saving.custom_object_scope."
        )
    return None


def read(table: Files, store: Any) -> None:
    if table in attached and _skips_mismatch.get() is None:
        return
    # After a failure Keras tries the table's other paths, and reports only the last error.
    failures = _failures.setdefault(store, {})
    if not store.keys():
        raise failures.get(id(table)) or ValueError(
            f'The file has no rows for table "{table.name}" at its place in the model. Keras '
            "matches by attribute names and by the order of layers: have these changed?"
        )
    count = len(store.keys())
    try:
        with saved_parts.source(table, count, lambda number: store[str(number)]) as source:
            _restore(table, source)
    except tf.errors.OpError as error:
        message = error.message.replace(_RESTORE_ADVICE, _LOAD_WEIGHTS_ADVICE)
        failures[id(table)] = ValueError(message)
        raise failures[id(table)] from error


def _restore(table: Files, source: tf.Tensor) -> None:
    before = table._backend.stats()
    try:
        table._backend.restore(source, optimizer_state=True)
    except tf.errors.InvalidArgumentError as error:
        if not (_skips_mismatch.get() and _RESTORE_ADVICE in error.message):
            raise
        table._backend.restore(source, optimizer_state=False)
        internals.warn(
            f'Table "{table.name}" has another optimizer than the saved one. Its rows were '
            "loaded, and its optimizer starts anew."
        )
    else:
        if table not in keeping_rate and _skips_mismatch.get() is not None:
            _announce_rate(table, source, before)


def _announce_rate(table: Files, source: tf.Tensor, before: Stats) -> None:
    """Warns if the saved rate replaced a new one. A run that resumes its schedule has none."""
    rate = table._backend.stats().learning_rate
    if rate == before.learning_rate:
        return
    header = ops.carls_inspect(source, verify=False)
    saved = DynamicEmbeddingConfig.FromString(header.config.numpy()).gradient_descent_config
    # Once a table has stepped, its current rate may be a schedule's.
    configured = table._config.gradient_descent_config.learning_rate
    if saved.learning_rate != (configured if before.step > 0 else float(before.learning_rate)):
        internals.warn(
            f'load_weights changed the learning rate of table "{table.name}" from '
            f"{float(before.learning_rate):g} to the saved {float(rate):g}. To keep the new one, "
            "load inside `with table.keep_learning_rate():`."
        )

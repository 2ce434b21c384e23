"""Functions of a whole model."""

import os
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path

import keras
import tensorflow as tf

from carls_lite import _checks, _paths
from carls_ops._table.table import Table


def tables(model: keras.Model | tf.Module) -> dict[str, Table]:
    """Returns the tables of a Keras model or a `tf.Module`, by their names.

    >>> model = tf.Module()
    >>> model.users, model.items = carls.Table(8, name="users"), carls.Table(8, name="items")
    >>> sorted(carls.tables(model))
    ['items', 'users']
    """
    if not isinstance(model, tf.__internal__.tracking.Trackable):
        raise _checks.wrong_type("model", model, "a Keras model or a tf.Module")
    found: dict[str, Table] = {}
    for table in tables_in(model):
        if found.setdefault(table.name, table) is not table:
            raise ValueError(f'The model has two tables named "{table.name}". Give each its own.')
    return found


def tables_in(model: keras.Model | tf.Module) -> list[Table]:
    """Returns the tables that it holds, however deeply, each once."""
    return [part for part in parts_of(model) if isinstance(part, Table)]


def parts_of(model: keras.Model | tf.Module) -> list[object]:
    """Returns all that it holds and TensorFlow can track."""
    found: dict[int, object] = {}
    roots: list[object] = [model]
    for root in roots:
        if id(root) in found:
            continue
        for part in tf.train.TrackableView(root).descendants():
            # TensorFlow does not look into the lists and dicts of a Keras layer.
            if id(part) not in found and isinstance(part, keras.Layer):
                roots.extend(_trackables_in(vars(part)))
            found[id(part)] = part
    return list(found.values())


def _trackables_in(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _trackables_in(item)
    elif isinstance(value, tf.__internal__.tracking.Trackable):
        yield value


def save_model(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Saves a model as Keras does, but a file at `path` stays until the new one is whole.

    Args:
        model: A Keras model.
        path: One that ends in `.keras` for `model.save`, or in `.weights.h5` for `save_weights`. It
            may be in any of TensorFlow's file systems.
    """
    _checks.instance("model", model, keras.Model)
    path = _paths.checked("path", path, takes_bytes=False)
    if not path.endswith((".keras", ".weights.h5")):
        raise ValueError(f"path is {path!r}, but must end in .keras or .weights.h5.")
    local = _paths.local_path(path)
    target = local and local.resolve()
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".tmp", ".carls-", target and target.parent) as folder:
        new = _write(model, Path(folder), whole=path.endswith(".keras"))
        if target:
            _replace(new, target)
        else:
            _upload(new, path)


def _write(model: keras.Model, folder: Path, whole: bool) -> Path:
    if not whole:
        model.save_weights(path := folder / "new.weights.h5")
        return path
    # To zip it, Keras would hold all weights in memory.
    model.save(parts := folder / "parts", zipped=False)
    with zipfile.ZipFile(path := folder / "new.keras", "w", strict_timestamps=False) as archive:
        for file in sorted(filter(Path.is_file, parts.rglob("*"))):
            archive.write(file, file.relative_to(parts))
    return path


def _replace(new: Path, target: Path) -> None:
    if target.exists():
        shutil.copymode(target, new)
    _sync(new)
    new.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _upload(new: Path, path: str) -> None:
    temporary = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        tf.io.gfile.copy(new, temporary)
        tf.io.gfile.rename(temporary, path, overwrite=True)
    finally:
        if tf.io.gfile.exists(temporary):
            tf.io.gfile.remove(temporary)

"""The archive of carls_lite, for this package's tables and with TensorFlow's errors."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from carls_lite import _checks, _errors
from carls_lite._archive.archive import ArchiveOf
from carls_lite._archive.directory import Directory, refusal
from carls_lite._archive.parts import Parts, Receiver, unzipped
from carls_lite._archive.reading import at_latest
from carls_lite._archive.restoring import MisfitError, Restorer, Tables
from carls_lite._archive.shards import Chain, Piece, Shard
from carls_lite._archive.versions import GENERATED_NAME, listed
from carls_ops._base import keras_steps
from carls_ops._base.errors import as_tensorflows
from carls_ops._base.native import ops
from carls_ops._models.parts import parts_of, tables, tables_in
from carls_ops._publishing.endpoints import convert
from carls_ops._publishing.variables import Variables
from carls_ops._table.table import Table
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

# Those that an archive acts on.
_CODES = {
    tf.errors.DataLossError: "DATA_LOSS",
    tf.errors.FailedPreconditionError: "FAILED_PRECONDITION",
    tf.errors.NotFoundError: "NOT_FOUND",
}


@contextlib.contextmanager
def _as_lites() -> Iterator[None]:
    try:
        yield
    except tuple(_CODES) as error:
        raise _errors.with_code(_CODES[type(error)], error.message) from None


class _Shards:
    has_optimizer = True

    def __init__(self, table: Table) -> None:
        self.table = table
        self._handles = handles = table._backend.handles
        self.server_id = int(ops.carls_server_table_id(handles[0])) if table._address else 0

    def shards(self) -> list[Shard]:
        return [Shard(handle, handle.device) for handle in self._handles]

    def config(self) -> bytes:
        return self.table.config.SerializeToString()

    @_as_lites()
    def save_jointly(self, places: list[list[Piece]]) -> None:
        """Writes the pieces of each place at one instant."""

        def save() -> None:
            for pieces in places:
                ops.carls_save_version(*map(list, zip(*pieces, strict=True)))

        # Eager ops would visit the places one at a time.
        (tf.function(save, autograph=False) if len(places) > 1 else save)()

    @_as_lites()
    def restore_jointly(self, chains: list[Chain]) -> None:
        handles, paths, states = map(list, zip(*chains, strict=True))
        ops.carls_restore_jointly(handles, states, list(map(tf.constant, paths)))

    def restore(self, parts: list[bytes], optimizer_state: bool) -> None:
        self.table._backend.restore(tf.constant(parts), optimizer_state)

    @contextlib.contextmanager
    def receiving(self, config: bytes, optimizer_state: bool) -> Iterator["_Shards"]:
        yield self  # It keeps its own options.


class Archive(ArchiveOf[Table]):
    """Numbered versions of a model or of some tables. Each holds only the rows that have changed.

    Its methods run eagerly.

    >>> import tempfile
    >>> archive, table = carls.Archive(tempfile.mkdtemp()), carls.Table(2)
    >>> table.add(["tea"])
    >>> archive.save(table)
    1
    >>> table.add(["a bad day"])
    >>> archive.save(table)
    2
    >>> archive.restore(table, version=1), len(table)
    (1, 1)

    Args:
        directory: A path, an `s3://` or `gs://` URL, or one of TensorFlow's other file systems. The
            first save creates it.
        keep: How many of the latest versions a save leaves, or `None` for all. It also leaves those
            with a label.
        optimizer_state: With `False`, saves leave the optimizer's state out, as for serving, and
            tables with any optimizer can restore and follow.
    """

    _PACKAGE, _TABLE, _SHARDS = "carls", Table, _Shards
    _KINDS = "a Keras model, a tf.Module, a Table, or a dict of Tables by name"
    # The variables of endpoints that its last restore was not given.
    _left_out: Mapping[str, bytes] = {}

    def save(
        self,
        model: Any,
        *,
        endpoints: Mapping[str, keras.Model] | None = None,
        replace: bool = False,
    ) -> int:
        """Writes a new version, whole or not at all, and returns its number.

        A model's version holds its tables, its other variables and its optimizer's. What else the
        archive holds is carried over. Tables go on training meanwhile, but a model's `fit` waits.

        It is a `FailedPreconditionError` if a table would replace one that it does not descend
        from, as when a trainer has not restored; or if another writer is saving, or has saved since
        this archive last saved or restored. It is a `DataLossError` if damage hides what the
        archive holds.

        Args:
            model: A Keras model, a `tf.Module`, a `Table`, or a dict of tables by name.
            endpoints: Keras models by name, for a server to run. Their tables are saved too. One
                that cannot be served is a `ValueError` that names the layer.
            replace: The new version holds just what is given, wherever that comes from.
        """
        with self._call(), contextlib.ExitStack() as at_rest:
            served = _checked_endpoints(endpoints)
            given, is_model = self._unpacked(model)
            parts = Parts()
            if is_model:
                fitted = [own for own in parts_of(model) if isinstance(own, keras.Model)]
                for own in sorted(fitted, key=id):
                    at_rest.enter_context(keras_steps.lock_of(own))
                parts = _parts_of(Variables(model, served), self._optimizer_state)
            if self._left_out and parts.variables and not replace:
                _check_restored(self._left_out, unzipped(parts.variables))
            if served:
                given = self._with_tables_of(served, given)
            if endpoints is not None:
                named = {str(name): own.table for name, own in given.items()}
                plans = {name: convert(own, named) for name, own in served.items()}
                parts = parts._replace(endpoints=plans)
            number = self._save(given, replace, parts)
            self._left_out = {} if is_model else self._left_out
            return number

    def restore(
        self,
        model: Any,
        version: int | str | None = None,
        *,
        endpoints: Mapping[str, keras.Model] | None = None,
    ) -> int:
        """Makes what `save` takes as it was at a version, and returns that version's number.

        A missing or damaged file is a `DataLossError`, and nothing is changed. A version that the
        archive does not have is a `NotFoundError`.

        Args:
            model: As for `save`.
            version: A number or a label. By default it is the latest.
            endpoints: As for `save`. They are needed if they have weights or tables of their own.
        """
        with self._call():
            given, is_model = self._unpacked(model)
            variables = Variables(model, served := _checked_endpoints(endpoints))
            if served and not is_model:
                raise ValueError("With endpoints, model must be a Keras model or a tf.Module.")
            given = self._with_tables_of(served, given) if served else given
            number = self._restore(given, is_model and variables.receive, version)
            self._left_out = variables.left_out
            return number

    def _unpacked(self, model: Any) -> tuple[Tables, Receiver | None]:
        if isinstance(model, Table) or not isinstance(model, keras.Model | tf.Module):
            return self._checked(model), None
        if not (found := tables(model)):
            raise ValueError(f"model is {model!r}, which holds no Table.")
        # A model that is made again must give its unnamed tables the same names.
        unnamed = sorted(filter(GENERATED_NAME.fullmatch, found), key=lambda own: (len(own), own))
        names = {name: f"table_{place}" for place, name in enumerate(unnamed, 1)}
        named = {names.get(name, name): table for name, table in found.items()}
        return self._checked(named), Variables(model, {}).receive

    def _with_tables_of(self, served: Mapping[str, keras.Model], given: Tables) -> Tables:
        last = next(self._directory.readable(), None)
        named = {name or self._name_of(own, last, True): own.table for name, own in given.items()}
        for name, model in served.items():
            for table in (own for own in tables_in(model) if own not in named.values()):
                if GENERATED_NAME.fullmatch(table.name) or table.name in named:
                    raise ValueError(
                        f'Endpoint {name!r} uses the table "{table.name}", which is not in the '
                        "model. Give it a name= of its own."
                    )
                named[table.name] = table
        return self._checked(named)

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        if not tf.executing_eagerly():
            raise RuntimeError("An Archive's methods run eagerly, and not in a tf.function.")
        try:
            with as_tensorflows():
                yield
        except MisfitError as error:
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from None


def _checked_endpoints(endpoints: Any) -> Mapping[str, keras.Model]:
    if not isinstance(endpoints := {} if endpoints is None else endpoints, Mapping):
        raise _checks.wrong_type("endpoints", endpoints, "a dict of Keras models by name")
    for name, model in endpoints.items():
        _checks.table_name("A name in endpoints", name)
        _checks.instance(f"endpoints[{name!r}]", model, keras.Model)
    return endpoints


def _check_restored(left_out: Mapping[str, bytes], new: Mapping[str, bytes]) -> None:
    for path in (path for path, value in left_out.items() if new.get(path, value) != value):
        raise refusal(
            f"Endpoint {path.split('/')[1]!r} has weights that the model lacks, and they were not "
            "restored. Nothing was saved. Pass endpoints= to restore too, or replace=True to save."
        )


def _parts_of(variables: Variables, optimizer_state: bool) -> Parts:
    data = variables.read(optimizer_state)

    def check() -> None:
        if not variables.is_in_cluster() and variables.read(optimizer_state) != data:
            raise refusal(
                "Another thread has trained the model while it was saved, so its weights would not "
                "fit its tables. Nothing was saved. Call save between two steps of the loop."
            )

    return Parts(data, None, check)


def load(directory: Directory, name: str | None) -> Table:
    """Returns a new table, as the latest version has it."""
    version = at_latest(directory, directory.read)
    if name not in version.tables and (name or len(version.tables) > 1):
        names = listed(version.tables)
        raise ValueError(f"Name a table with --table. {directory.path} has {names}.")
    name = name or next(iter(version.tables))
    config = DynamicEmbeddingConfig.FromString(version.tables[name].config)
    table = Table.from_proto(config, name=name, auto_apply=False)
    Restorer(directory, {name: _Shards(table)}, optimizer_state=True).read(version.number)
    return table

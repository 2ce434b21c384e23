"""Brings tables to a version."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from carls_lite._archive import File, Saved, Version
from carls_lite._replicas import latest
from carls_ops._archive import descent
from carls_ops._archive.directory import Directory, data_loss
from carls_ops._arguments import configs
from carls_ops._backends.resource import LocalResource
from carls_ops._backends.sharded.saving import joined
from carls_ops._base.errors import as_tensorflows
from carls_ops._base.native import ops
from carls_ops._base.remote import Place
from carls_ops._table.table import Table
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

Tables: TypeAlias = Table | Mapping[str, Table]


class _Step(NamedTuple):
    """What a shard has yet to read: all its files, or the latest changes."""

    handle: tf.Tensor
    missing: list[File]
    files: list[File]


class Reader:
    """Remembers the last version that it read, and then reads only the changes to that."""

    def __init__(self, directory: Directory, tables: Tables, optimizer_state: bool) -> None:
        self._directory = directory
        self._tables = tables
        self._optimizer_state = optimizer_state
        self._last: Version | None = None

    def read(self, number: int) -> None:
        version = self._directory.read(number)
        with_state = self._optimizer_state and version.optimizer_state
        tables = self._by_saved_name(version)
        for name, table in tables.items():
            self._check_fit(name, version.tables[name], table, with_state)
        missing = {name: self._missing(name, version, table) for name, table in tables.items()}
        # Each of these changes nothing if it fails. A server may yet refuse, so those come first.
        remote: list[_Step] = []
        resharded: list[str] = []
        by_device: defaultdict[str, list[_Step]] = defaultdict(list)
        for name, table in tables.items():
            handles, saved = table._backend.handles, version.tables[name]
            if len(handles) == len(saved.shards):
                for step in map(_Step, handles, missing[name], saved.shards):
                    if step.missing:
                        (remote if table._address else by_device[step.handle.device]).append(step)
            elif any(missing[name]):
                resharded.append(name)
        # Of several, none may start before all can.
        verify = len(remote) + len(resharded) + len(by_device) > 1
        with _naming_lost_files():
            for name, table in tables.items():
                files = [file for shard in missing[name] for file in shard]
                self._check_files(version.tables[name], files, table, verify)
            for step in remote:
                self._take([step], with_state, _restore_on_server)
            for name in resharded:
                saved = version.tables[name]
                parts = [self._snapshot_of(saved, files, with_state) for files in saved.shards]
                tables[name]._backend.restore(joined(parts), with_state)
            for steps in by_device.values():
                self._take(steps, with_state, ops.carls_restore_jointly)
        for name, table in tables.items():
            descent.adopt(table, version, name)
        self._last = version

    def _by_saved_name(self, version: Version) -> Mapping[str, Table]:
        tables = self._tables
        if isinstance(tables, Table):
            is_alone = len(version.tables) == 1
            tables = {next(iter(version.tables)) if is_alone else tables.name: tables}
        for name in tables.keys() - version.tables.keys():
            raise ValueError(
                f"Version {version.number} of {self._directory.path} has no table {name!r}. It has "
                f"{', '.join(map(repr, version.tables))}."
            )
        return tables

    def _check_fit(self, name: str, saved: Saved, table: Table, with_state: bool) -> None:
        """Refuses early what the table would, so that no other is changed first."""
        both = _config_of(saved), table._config
        theirs, ours = (
            f"dim {config.embedding_dimension} and {configs.key_dtype(config).name} keys"
            for config in both
        )
        advice = ""
        if theirs == ours and with_state:
            theirs, ours = (
                f"the optimizer {config.gradient_descent_config.WhichOneof('optimizer')}"
                for config in both
            )
            advice = " To take the rows alone, open the archive with optimizer_state=False."
        if theirs != ours:
            raise tf.errors.InvalidArgumentError(
                None,
                None,
                f'{name!r} of {self._directory.path} has {theirs}, but table "{table.name}" has '
                f"{ours}.{advice}",
            )

    def _check_files(self, saved: Saved, files: list[File], table: Table, verify: bool) -> None:
        self._directory.check_present(files)
        for file in files:
            ops.carls_check_file(self._directory.path_of(file.name), file.mark, verify=verify)
        if not (verify and files):
            return
        # A table of another type may not hold every value, nor one of other padding every key.
        theirs, ours = _config_of(saved), table._config
        is_wide_enough = ours.value_type in (theirs.value_type, ours.FLOAT32)
        if not is_wide_enough or configs.padding_key(theirs) != configs.padding_key(ours):
            ops.carls_check_rows(table._backend.handles[0], self._paths(files))

    def _missing(self, name: str, version: Version, table: Table) -> list[list[File]]:
        """Returns the files that each shard has yet to read."""
        shards = version.tables[name].shards
        before = self._last.tables.get(name) if self._last else None
        if before and before.shards == shards:
            return [[] for _ in shards]
        if not before or not len(before.shards) == len(shards) == len(table._backend.handles):
            return shards
        return [
            files[len(old) :] if files[: len(old)] == old else files
            for old, files in zip(before.shards, shards, strict=True)
        ]

    def _paths(self, files: list[File]) -> tf.Tensor:
        return tf.constant([self._directory.path_of(file.name) for file in files])

    def _take(self, steps: list[_Step], with_state: bool, restore: Callable[..., None]) -> None:
        handles = [step.handle for step in steps]
        try:
            restore(handles, [self._paths(step.missing) for step in steps], with_state)
        except tf.errors.FailedPreconditionError:  # One has been changed meanwhile.
            restore(handles, [self._paths(step.files) for step in steps], with_state)

    def _snapshot_of(self, saved: Saved, files: list[File], with_state: bool) -> tf.Tensor:
        """Changes go by row numbers, which only a table with just that shard's rows has."""
        shard = LocalResource(_config_of(saved), "shard", Place("", -1, None), auto_apply=False)
        ops.carls_restore_version(shard.resource_handle, self._paths(files), with_state)
        return ops.carls_snapshot(shard.resource_handle)


def _restore_on_server(handles: list[tf.Tensor], paths: list[tf.Tensor], with_state: bool) -> None:
    ops.carls_restore_version(*handles, *paths, with_state)


def load(directory: Directory, name: str | None) -> Table:
    """Returns a new table, as the latest version has it."""
    with as_tensorflows():
        version = directory.read(latest(directory))
    if name not in version.tables and (name or len(version.tables) > 1):
        listed = ", ".join(map(repr, version.tables))
        raise ValueError(f"Name a table with --table. {directory.path} has {listed}.")
    name = name or next(iter(version.tables))
    table = Table.__new__(Table)
    table._create(_config_of(version.tables[name]), name, Place("", -1, None), auto_apply=False)
    Reader(directory, table, optimizer_state=True).read(version.number)
    return table


def _config_of(saved: Saved) -> DynamicEmbeddingConfig:
    return configs.from_text(DynamicEmbeddingConfig, saved.config)


@contextlib.contextmanager
def _naming_lost_files() -> Iterator[None]:
    try:
        yield
    except tf.errors.NotFoundError as error:  # The writer has just dropped that version.
        raise data_loss(error.message) from None

"""Writes the tables of a new version."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from carls_lite._archive import File, Saved, Version
from carls_ops._archive.descent import new_number
from carls_ops._archive.directory import Directory, rows_name
from carls_ops._arguments import configs
from carls_ops._backends.sharded.shards import in_parallel
from carls_ops._base.errors import as_tensorflows
from carls_ops._base.native import kernels, ops
from carls_ops._table.table import Table

_log = logging.getLogger("carls_ops")
# Bounds a version's list of files, and the time that a reader spends on opening them.
LONGEST_CHAIN = 256


class _Piece(NamedTuple):
    """One shard's file."""

    handle: tf.Tensor
    name: str
    mark: int
    # The files of the last version. They are replaced by those of the new one.
    files: list[File]


def write_tables(
    directory: Directory,
    tables: Mapping[str, Table],
    number: int,
    last: Version | None,
    optimizer_state: bool,
    verify: bool,
) -> dict[str, Saved]:
    """With `verify`, it first reads the files that it would build on."""
    saved = {}
    by_device = defaultdict(list)
    for index, (name, table) in enumerate(tables.items()):
        handles, config = table._backend.handles, configs.to_text(table.config)
        before = last.tables.get(name) if last and last.optimizer_state == optimizer_state else None
        if before and (before.config, len(before.shards)) == (config, len(handles)):
            shards = [_to_build_on(directory, files, verify) for files in before.shards]
        else:
            shards = [[] for _ in handles]
        saved[name] = Saved(config, shards)
        for shard, (handle, files) in enumerate(zip(handles, shards, strict=True)):
            mark = new_number()
            piece = _Piece(handle, rows_name(number, index, shard, mark), mark, files)
            by_device[handle.device].append(piece)

    def write_all() -> list[Any]:
        return [_write(directory, pieces, optimizer_state) for pieces in by_device.values()]

    written = (in_parallel(write_all) if len(by_device) > 1 else write_all)()
    for pieces, (sizes, wholes) in zip(by_device.values(), written, strict=True):
        for piece, size, whole in zip(pieces, sizes.numpy().tolist(), wholes.numpy(), strict=True):
            if whole:
                piece.files.clear()
            elif _changes_nothing(directory, piece):
                continue  # The file goes with all others that no version needs.
            piece.files.append(File(piece.name, size, piece.mark))
    return saved


def _to_build_on(directory: Directory, files: list[File], verify: bool) -> list[File]:
    """Returns none if the next file must be a whole one."""
    if len(files) >= LONGEST_CHAIN:
        return []
    try:
        directory.check_present(files)
        directory.check(files if verify else files[-1:], verify)
    except tf.errors.DataLossError as error:
        _log.warning("%s So the next version holds the whole table.", error.message)
        return []
    return list(files)


@as_tensorflows()
def _changes_nothing(directory: Directory, piece: _Piece) -> bool:
    return kernels.changes_nothing(*map(directory.path_of, (piece.name, piece.files[-1].name)))


def _write(directory: Directory, pieces: list[_Piece], optimizer_state: bool) -> Any:
    return ops.carls_save_version(
        [piece.handle for piece in pieces],
        paths=[directory.path_of(piece.name) for piece in pieces],
        marks=[piece.mark for piece in pieces],
        since=[piece.files[-1].mark if piece.files else 0 for piece in pieces],
        spent=[sum(file.size for file in piece.files[1:]) for piece in pieces],
        optimizer_state=optimizer_state,
    )

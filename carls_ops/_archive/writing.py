"""Writes the tables of a new version."""

import secrets
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from carls_lite._archive import File, Saved, Version
from carls_ops import _config
from carls_ops._archive.directory import Directory, rows_name
from carls_ops._native import ops
from carls_ops._sharded.shards import in_parallel
from carls_ops._table import Table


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
) -> dict[str, Saved]:
    saved = {}
    by_device = defaultdict(list)
    for index, (name, table) in enumerate(tables.items()):
        handles, config = table._backend.handles, _config.to_text(table.config)
        before = last.tables.get(name) if last and last.optimizer_state == optimizer_state else None
        if before and (before.config, len(before.shards)) == (config, len(handles)):
            shards = [_if_present(directory, files) for files in before.shards]
        else:
            shards = [[] for _ in handles]
        saved[name] = Saved(config, shards)
        for shard, (handle, files) in enumerate(zip(handles, shards, strict=True)):
            mark = 1 + secrets.randbelow(2**63 - 1)
            piece = _Piece(handle, rows_name(number, index, shard, mark), mark, files)
            by_device[handle.device].append(piece)

    def write_all() -> list[Any]:
        return [_write(directory, pieces, optimizer_state) for pieces in by_device.values()]

    written = (in_parallel(write_all) if len(by_device) > 1 else write_all)()
    for pieces, (sizes, wholes) in zip(by_device.values(), written, strict=True):
        for piece, size, whole in zip(pieces, sizes.numpy().tolist(), wholes.numpy(), strict=True):
            if whole:
                piece.files.clear()
            piece.files.append(File(piece.name, size, piece.mark))
    return saved


def _if_present(directory: Directory, files: list[File]) -> list[File]:
    """A version must not build on files that are gone."""
    try:
        directory.check_present(files)
    except tf.errors.DataLossError:
        return []
    return list(files)


def _write(directory: Directory, pieces: list[_Piece], optimizer_state: bool) -> Any:
    return ops.carls_save_version(
        [piece.handle for piece in pieces],
        paths=[directory.path_of(piece.name) for piece in pieces],
        marks=[piece.mark for piece in pieces],
        since=[piece.files[-1].mark if piece.files else 0 for piece in pieces],
        spent=[sum(file.size for file in piece.files[1:]) for piece in pieces],
        optimizer_state=optimizer_state,
    )

"""Writes the tables of a new version."""

import logging
from collections import defaultdict
from collections.abc import Mapping

from carls_lite._archive import descent
from carls_lite._archive.directory import Directory
from carls_lite._archive.parts import Parts
from carls_lite._archive.shards import Piece, Shards, is_here
from carls_lite._archive.versions import File, Saved, Version, new_number
from carls_lite._errors import DataLossError

_log = logging.getLogger("carls_ops")
# Bounds a version's list of files, and the time that a reader spends on opening them.
LONGEST_CHAIN = 256


def write_tables(
    directory: Directory,
    tables: Mapping[str, Shards],
    number: int,
    last: Version | None,
    optimizer_state: bool,
    verify: bool,
) -> dict[str, Saved]:
    """With `verify`, it first reads the files that it would build on."""
    saved, places, written = {}, defaultdict(list), []
    for index, (name, own) in enumerate(tables.items()):
        config, shards, state = own.config(), own.shards(), optimizer_state and own.has_optimizer
        before = last.tables.get(name) if last and last.optimizer_state == optimizer_state else None
        kind = config, len(shards), own.has_optimizer
        if before and (before.config, len(before.shards), before.has_optimizer) == kind:
            chains = [_to_build_on(directory, files, verify) for files in before.shards]
        else:
            chains = [[] for _ in shards]
        saved[name] = Saved(config, chains, descent.origins_of(own), own.has_optimizer)
        for shard, ((handle, place), files) in enumerate(zip(shards, chains, strict=True)):
            mark = new_number()
            path_of = directory.folder.to_write if is_here(place) else directory.folder.path_of
            written.append(
                (files, path := path_of(f"{number}-{index}-{shard}-{mark:x}.carls"), mark)
            )
            since, spent = files[-1].mark if files else 0, sum(link.size for link in files[1:])
            places[place].append(Piece(handle, path, mark, since, spent, state))
    own.save_jointly(list(places.values()))
    for files, path, mark in written:
        files[:] = directory.extended(files, path, mark)
    return saved


def write_parts(
    directory: Directory, parts: Parts, number: int, last: Version | None, replace: bool
) -> tuple[File | None, dict[str, File]]:
    """Returns the version's variables and endpoints."""
    variables, endpoints = (last.variables, last.endpoints) if last and not replace else (None, {})
    earlier = last.parts() if last else []
    if parts.variables is not None:
        variables = directory.write_part(number, parts.variables, earlier)
    if parts.endpoints is not None:
        given = parts.endpoints.items()
        endpoints = {name: directory.write_part(number, data, earlier) for name, data in given}
    return variables, endpoints


def _to_build_on(directory: Directory, files: list[File], verify: bool) -> list[File]:
    """Returns none if the next file must be a whole one."""
    if len(files) >= LONGEST_CHAIN:
        return []
    try:
        directory.check_present(files)
        directory.check(files if verify else files[-1:], verify)
    except DataLossError as error:
        _log.warning("%s So the next version holds the whole table.", error)
        return []
    return list(files)

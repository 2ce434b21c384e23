"""Describes tables for `carls-ops inspect`. Both functions return the problems that they find."""

import functools
import os
import re
from typing import Any

from carls_lite import _paths
from carls_lite._archive.directory import MANIFEST, Directory
from carls_lite._archive.versions import LISTED, File, listed
from carls_lite._folders import is_in_bucket
from carls_lite._native import kernels


def print_tables(address: str, client: Any) -> list[object]:
    tables = client.list()
    print(f"{address}: {len(tables)} {'table' if len(tables) == 1 else 'tables'}")
    for *table, _ in tables:
        print(_describe(*table))
    return list({error.decode(errors="replace") for *_, error in tables if error})


def print_files(place: str) -> list[object]:
    if is_in_bucket(place) and Directory(place).numbers():
        return _print_versions(Directory(place))
    files, archives = [place], []
    if _paths.is_directory(place):
        found = [os.path.split(file) for file in _paths.files_under(place)]
        archives = sorted(
            {folder for folder, name in found if MANIFEST.fullmatch(name) or LISTED.fullmatch(name)}
        )
        files = [
            os.path.join(folder, name)
            for folder, name in found
            if name.endswith(".carls") and not LISTED.fullmatch(name)
        ]
    problems: list[object] = [] if files or archives else [f"{place} holds no file named *.carls."]
    for file in files:
        data = re.sub(re.escape(_paths.META_FILE) + "$", _paths.DATA_FILE, file)
        try:
            print(f"{file}: checksums verified\n{_describe(*kernels.inspect(os.fsencode(data)))}")
        except (OSError, ValueError) as error:
            problems.append(error)
    for folder in archives:
        problems += _print_versions(Directory(folder))
    return problems


def _print_versions(directory: Directory) -> list[object]:
    if not directory.numbers():
        cause = "they are lost" if directory.has_lost_versions() else "its first save has not ended"
        return [f"{directory.path} has an archive's tables, but no file version-N.json: {cause}."]
    problems: list[object] = []

    @functools.cache  # Versions share most of their files.
    def problem_of(file: File) -> Exception | None:
        try:
            directory.check([file], verify=True)
        except (OSError, ValueError) as error:
            return error
        return None

    for number in directory.numbers():
        try:
            version = directory.read(number)
            found = list(filter(None, map(problem_of, version.files())))
        except (OSError, ValueError) as error:
            found = [error]
        if not found:
            names, size = listed(version.tables), sum(f.size for f in version.files())
            names += f"; endpoints {listed(version.endpoints)}" * bool(version.endpoints)
            print(f"{directory.path}: version {number}: checksums verified: {names}, {size} bytes")
        elif number in directory.numbers():  # Else its writer has dropped it meanwhile.
            print(f"{directory.path}: version {number}: cannot be restored: {found[0]}")
            problems += [problem for problem in found if problem not in problems]
    for label, number in directory.labels().items():
        print(f"{directory.path}: label {label}: version {number}")
    return problems


def _describe(name: bytes, serialized: bytes, rows: int, size: int, step: int, seed: int) -> str:
    # The generated module is in carls_ops, which would import TensorFlow.
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    files = descriptor_pb2.FileDescriptorSet.FromString(kernels.PROTO_DESCRIPTORS).file
    kinds = message_factory.GetMessages(files, pool)
    config: Any = kinds["carls.DynamicEmbeddingConfig"].FromString(serialized)
    config.seed = seed
    return (
        f"table: {name.decode(errors='replace')!r}\n"
        f"rows: {rows}\nbytes: {size}\nstep: {step}\n"
        f"config:\n{text_format.MessageToString(config, indent=2, descriptor_pool=pool)}"
    )

"""Describes tables for `carls-ops inspect`. Both functions return the problems that they find."""

import os
import re
from typing import Any

from carls_lite import _paths
from carls_lite._native import kernels


def print_tables(address: str, client: Any) -> list[object]:
    tables = client.list()
    print(f"{address}: {len(tables)} {'table' if len(tables) == 1 else 'tables'}")
    for *table, _ in tables:
        print(_describe(*table))
    return list({error.decode(errors="replace") for *_, error in tables if error})


def print_files(place: str) -> list[object]:
    files = [place]
    if _paths.is_directory(place):
        files = [file for file in _paths.files_under(place) if file.endswith(".carls")]
    problems: list[object] = [] if files else [f"{place} holds no file named *.carls."]
    for file in files:
        data = re.sub(re.escape(_paths.META_FILE) + "$", _paths.DATA_FILE, file)
        try:
            print(f"{file}: checksums verified\n{_describe(*kernels.inspect(os.fsencode(data)))}")
        except (OSError, ValueError) as error:
            problems.append(error)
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

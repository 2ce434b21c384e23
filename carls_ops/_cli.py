"""The command `carls-ops`."""

import argparse
import os
import sys
from collections.abc import Sequence

import tensorflow as tf
from google.protobuf import text_format

from carls_ops import _arguments, io_ops
from carls_ops._native import ops
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="carls-ops")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser(
        "inspect", help="describe saved tables and verify their checksums"
    )
    inspect.add_argument(
        "path", help="a saved table, or a directory that save_knowledge_bank wrote"
    )
    path = parser.parse_args(arguments).path

    files = _files_under(path) if tf.io.gfile.isdir(path) else [path]
    failures = [] if files else [f"{path} holds no file named *.carls."]
    for file in files:
        try:
            print(_describe(file))
        except tf.errors.OpError as error:
            failures.append(error.message.split("}} ")[-1].rsplit(" [Op:", 1)[0])
    for failure in failures:
        print(f"carls-ops: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _files_under(directory: str) -> list[str]:
    return sorted(
        os.path.join(parent, name)
        for parent, _, names in tf.io.gfile.walk(directory)
        for name in names
        if name.endswith(".carls")
    )


def _describe(path: str) -> str:
    header = ops.carls_inspect(io_ops._data_path(_arguments.path("path", path)), verify=True)
    config = DynamicEmbeddingConfig.FromString(header.config.numpy())
    config.seed = int(header.seed)
    return (
        f"{path}: checksums verified\n"
        f"table: {header.name.numpy().decode(errors='replace')!r}\n"
        f"rows: {int(header.rows)}\n"
        f"bytes: {int(header.bytes)}\n"
        f"step: {int(header.step)}\n"
        f"config:\n{text_format.MessageToString(config, indent=2)}"
    )

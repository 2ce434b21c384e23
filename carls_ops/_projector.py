"""Writes the files of TensorBoard's projector."""

import os
import re
import zlib
from typing import TYPE_CHECKING

import tensorflow as tf
from google.protobuf import text_encoding

from carls_lite import _checks, _frames
from carls_ops import _files
from carls_ops._native import kernels

if TYPE_CHECKING:
    from carls_ops._table import Table


def write(table: "Table", log_dir: str, most: int) -> None:
    keys, counts = table.most_common(_checks.integer("most", most, 1, kernels.MAX_COUNT))
    if len(keys) == 0:
        raise ValueError(f'Table "{table.name}" has no row to show.')
    layout = b"\t".join([b"%.9g"] * table.dim) + b"\n"
    vectors = (layout % tuple(row.tolist()) for row in table.lookup(keys, False).numpy())
    labels = (
        f"{_frames.one_line(key)}\t{count}\n".encode()
        for key, count in zip(keys.numpy().tolist(), counts.numpy().tolist(), strict=True)
    )
    name = table.name.encode()
    stem = f"{re.sub(r'[^A-Za-z0-9_-]', '_', table.name)[:100]}-{zlib.crc32(name):08x}"
    _files.write(os.path.join(log_dir, f"{stem}.vectors.tsv"), vectors)
    _files.write(os.path.join(log_dir, f"{stem}.keys.tsv"), [b"key\tcount\n", *labels])

    # The config may list other tables, and other programs' tensors.
    path = os.path.join(log_dir, "projector_config.pbtxt")
    config = tf.io.read_file(os.fsencode(path)).numpy() if tf.io.gfile.exists(path) else b""
    if f'"{stem}.vectors.tsv"'.encode() not in config:
        entry = (
            f'\nembeddings {{\n  tensor_name: "{text_encoding.CEscape(name, False)}"\n'
            f'  tensor_path: "{stem}.vectors.tsv"\n  metadata_path: "{stem}.keys.tsv"\n}}\n'
        )
        _files.write(path, [config, entry.encode()])

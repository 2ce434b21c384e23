"""Writes the files of TensorBoard's projector."""

import functools
import os
import re
import zlib

import tensorflow as tf
from google.protobuf import text_encoding

from carls_lite import _checks, _frames, _paths
from carls_ops._backends.core import Core
from carls_ops._base.errors import as_tensorflows
from carls_ops._base.native import kernels
from carls_ops._files import streams


def write(table: Core, log_dir: str, most: int) -> None:
    rows = table._backend.contents(_checks.integer("most", most, 1, kernels.MAX_COUNT))
    if len(rows.keys) == 0:
        raise ValueError(f'Table "{table.name}" has no row to show.')
    layout = b"\t".join([b"%.9g"] * table.dim) + b"\n"
    vectors = [layout % tuple(row.tolist()) for row in rows.values.numpy()[:, : table.dim]]
    labels = [
        f"{_frames.one_line(key)}\t{count}\n".encode()
        for key, count in zip(rows.keys.numpy().tolist(), rows.counts.numpy().tolist(), strict=True)
    ]
    # A running TensorBoard keeps points by their name, but reads their labels anew. So other
    # contents get another name and other files.
    mark = f"{functools.reduce(lambda crc, line: zlib.crc32(line, crc), labels + vectors, 0):08x}"
    name = table.name.encode()
    stem = f"{re.sub(r'[^A-Za-z0-9_-]', '_', table.name)[:100]}-{zlib.crc32(name):08x}"
    streams.write(os.path.join(log_dir, f"{stem}.{mark}.vectors.tsv"), vectors)
    streams.write(os.path.join(log_dir, f"{stem}.{mark}.keys.tsv"), [b"key\tcount\n", *labels])

    # The config may list other tables, and other programs' tensors.
    path = os.path.join(log_dir, "projector_config.pbtxt")
    config = tf.io.read_file(os.fsencode(path)).numpy() if tf.io.gfile.exists(path) else b""
    if f"{stem}.{mark}.".encode() in config:
        return
    pattern = rb'embeddings \{\n(  .*\n)*?  tensor_path: "%b\..*\n(  .*\n)*\}\n' % stem.encode()
    earlier = re.search(pattern, config)
    shown = text_encoding.CEscape(name, False) + (f" ({mark})" if earlier else "")
    entry = (
        f'embeddings {{\n  tensor_name: "{shown}"\n'
        f'  tensor_path: "{stem}.{mark}.vectors.tsv"\n'
        f'  metadata_path: "{stem}.{mark}.keys.tsv"\n}}\n'
    ).encode()
    start, end = earlier.span() if earlier else (len(config), len(config))
    streams.write(path, [config[:start], b"" if earlier else b"\n", entry, config[end:]])

    # A running TensorBoard may be showing the last save. For an earlier one it reports an error.
    with as_tensorflows():
        files = _paths.names_in(log_dir)
    for file in files:
        is_own = re.fullmatch(rf"{stem}\.[0-9a-f]{{8}}\.(vectors|keys)\.tsv", file)
        if is_own and file.encode() not in config + entry:
            tf.io.gfile.remove(os.fsencode(os.path.join(log_dir, file)))

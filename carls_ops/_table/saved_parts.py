"""A table's save, in parts. A large one passes through a file, which spares a copy in memory."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from carls_ops._table.files import Files

PART_BYTES = 32 << 20
_LARGE_BYTES = 128 << 20


def _takes_a_file(table: Files, size: int) -> bool:
    # Shards may be on machines that cannot see it.
    is_wanted = size > _LARGE_BYTES and table._backend.is_whole
    return is_wanted and shutil.disk_usage(tempfile.gettempdir()).free > 3 * size


def of(table: Files) -> Iterator[bytes]:
    if not _takes_a_file(table, int(table._backend.stats().bytes)):
        yield from (part.numpy() for part in table.snapshot().parts)
        return
    with tempfile.TemporaryDirectory() as folder:
        table.save(path := os.path.join(folder, "table.carls"))
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(PART_BYTES), b"")


@contextlib.contextmanager
def source(table: Files, count: int, part: Callable[[int], np.ndarray]) -> Iterator[tf.Tensor]:
    """Returns a block in which the table can restore from so many parts."""
    if not _takes_a_file(table, count * PART_BYTES):
        yield tf.concat([tf.constant([part(number).tobytes()]) for number in range(count)], 0)
        return
    with tempfile.NamedTemporaryFile(suffix=".carls") as file:
        file.writelines(part(number).data for number in range(count))
        file.flush()
        yield tf.constant(os.fsencode(file.name))

"""Finds the parts in a folder of Parquet files."""

import os
import re
from collections.abc import Iterator

from carls_lite import _paths
from carls_ops._files import streams

# These keep deleted and uncommitted rows in their files, and say in a log which ones count.
_LOGS = {
    "_delta_log": ("a Delta Lake", ""),
    "metadata": ("an Iceberg", r".*\.metadata\.json"),
    ".hoodie": ("a Hudi", ""),
    "snapshot": ("a Paimon", r"LATEST$|snapshot-\d+$"),
    "_spark_metadata": ("a Spark streaming", ""),
}
_INSIDE_A_TABLE = re.compile(r".+=.*|data|bucket-\d+")


def parts_of(path: str) -> list[str]:
    """Returns `path` itself unless it is a folder."""
    if not _paths.is_directory(path):
        return [path]
    local = _paths.local_path(path)
    above = str(local.resolve()) if local else path.rstrip("/")
    while _INSIDE_A_TABLE.fullmatch(os.path.basename(above)):
        _refuse_log(above := os.path.dirname(above))
    return list(_parts_under(path))


def _parts_under(folder: str) -> Iterator[str]:
    _refuse_log(folder)
    for name in sorted(_paths.names_in(folder)):
        # As Spark names its checksums and its mark of success.
        if not name.startswith((".", "_")):
            path = os.path.join(folder, name)
            yield from _parts_under(path) if _paths.is_directory(path) else [path] * _is_part(path)


def _refuse_log(folder: str) -> None:
    for name, (kind, entry) in _LOGS.items():
        log = os.path.join(folder, name)
        if _paths.is_directory(log) and any(re.match(entry, own) for own in _paths.names_in(log)):
            raise ValueError(
                f"{folder} is {kind} table, whose files also hold rows that are not in it, such "
                "as deleted ones. Read it with its own library, and write plain Parquet."
            )


def _is_part(path: str) -> bool:
    """One sign is enough, so that a damaged part is an error and a README is none."""
    if re.search(r"\.(parq|pq)", os.path.basename(path), re.IGNORECASE):
        return True
    with streams.open_plain(path).detach() as file:
        start = file.read(4)
        file.seek(max(file.seek(0, os.SEEK_END) - 4, 0))
        return not {start, file.read(4)}.isdisjoint([b"PAR1", b"PARE"])

"""Converts between the files of a table, for `carls-ops convert`."""

import re

import tensorflow as tf

from carls_lite import _paths
from carls_lite._archive.directory import Directory, is_archive
from carls_ops import _archive
from carls_ops._table.table import Table

_WORD2VEC = re.compile(r"\.(bin|txt|vec|w2v)(\.(gz|bz2|xz|zst|zip))?$")


def convert(source: str, target: str, key_dtype: str | None, name: str | None) -> str:
    """Returns a line about what it wrote."""
    has_versions = is_archive(source) and Directory(source).numbers()
    source_kind = "archive" if has_versions else _kind_of(source) or _kind_by_contents(source)
    if name is not None and not has_versions:
        raise ValueError(f"--table is {name!r}, but {source} is no archive.")
    if (target_kind := _kind_of(target)) is None:
        raise ValueError(
            f"TARGET is {target!r}, but must end in .carls, .parquet, .bin, .txt, .vec or .w2v."
        )
    if key_dtype and source_kind in ("archive", "carls", "parquet"):
        raise ValueError(f"--key-dtype is {key_dtype}, but {source} knows the type of its keys.")
    try:
        if has_versions:
            table = _archive.load(Directory(source), name)
        elif source_kind == "carls":
            table = Table.load(source)
        elif source_kind == "parquet":
            table = Table.load_parquet(source)
        else:
            table = Table.load_word2vec(source, key_dtype=key_dtype or "string")
        if target_kind == "carls":
            table.save(target)
        elif target_kind == "parquet":
            table.save_parquet(target)
        else:
            table.save_word2vec(target, binary=target_kind == "bin")
    except tf.errors.OpError as error:
        raise OSError(error.message.split("}} ")[-1].rsplit(" [Op:", 1)[0]) from None
    return f"wrote {len(table)} rows of dim {table.dim} to {target}"


def _kind_of(path: str) -> str | None:
    path = path.lower().rstrip("/")
    found = re.search(r"\.(carls|parquet)$", path) or _WORD2VEC.search(path)
    return found[1] if found else None


def _kind_by_contents(path: str) -> str:
    """A save may have any name, a folder holds parts, and only word2vec's files are compressed."""
    if _paths.is_directory(path):
        return "parquet"
    return "txt" if re.search(r"\.(gz|bz2|xz|zst|zip)$", path.lower()) else "carls"

"""Reads lines of `user item item ...`, as the papers' data sets have them."""

import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import tensorflow as tf
import webencodings
from xopen import xopen


def read(path: Path) -> dict[str, list[str]]:
    """Returns each user's items in order, from a file that may be gzipped and repeat a user."""
    with path.open("rb") as raw:
        try:
            with xopen(raw, "rb", threads=0) as file:
                text, _ = webencodings.decode(file.read(), "utf-8", "strict")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8: {error}") from error
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is damaged: {error}") from error
    lists: dict[str, list[str]] = {}
    for user, *items in filter(None, map(str.split, text.splitlines())):
        lists.setdefault(user, []).extend(items)
    if not any(lists.values()):
        raise ValueError(f"{path}: expected lines of `user item item ...`, but got {text[:80]!r}")
    return lists


def ragged(lists: Iterable[Sequence[str]]) -> tf.RaggedTensor:
    """As `tf.ragged.constant`, which takes seconds for a million items."""
    lists = list(lists)
    items = tf.constant([item for own in lists for item in own], tf.string)
    return tf.RaggedTensor.from_row_lengths(items, [len(own) for own in lists])

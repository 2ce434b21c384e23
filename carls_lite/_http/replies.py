"""Writes replies as JSON. A large one is written in pieces, between which other threads run."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson

from carls_lite._http import json_keys

_PIECE_NUMBERS = 2048


class Lists(list[Any]):
    """A list that may hold arrays, where any other is plain JSON."""


def text_of(value: Any, check: Callable[[], None]) -> bytes:
    """`check` is called between the pieces, and may raise."""
    if isinstance(value, dict):
        fields = (_plain(name) + b":" + text_of(own, check) for name, own in value.items())
        return b"{" + b",".join(fields) + b"}"
    if isinstance(value, Lists):
        return _joined((text_of(own, check) for own in value), len(value) > 64, check)
    if not isinstance(value, np.ndarray):
        return _plain(value)
    if value.dtype == object and value.size and isinstance(value.flat[0], np.ndarray):
        return text_of(Lists(value), check)
    if value.size <= _PIECE_NUMBERS:
        return _of_array(value)
    step = max(_PIECE_NUMBERS * len(value) // value.size, 1)
    if step == 1:
        return _joined((text_of(own, check) for own in value), True, check)
    pieces = (_of_array(value[at : at + step])[1:-1] for at in range(0, len(value), step))
    return _joined(pieces, True, check)


def _joined(pieces: Iterator[bytes], is_long: bool, check: Callable[[], None]) -> bytes:
    found = []
    for piece in pieces:
        found.append(piece)
        if is_long:
            check()
            time.sleep(0)  # Gives up the GIL.
    return b"[" + b",".join(found) + b"]"


def _plain(value: Any) -> bytes:
    """orjson would refuse the surrogates that stand for bytes."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=_decoded).encode()


def _decoded(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


def _of_array(array: np.ndarray) -> bytes:
    """A float has the fewest digits that give it back, and is null if JSON cannot hold it."""
    if array.dtype.kind != "f":
        return _plain(
            array.tolist() if array.dtype == object else json_keys.written(array.tolist())
        )
    return orjson.dumps(
        array.copy() if array.ndim else array[()], option=orjson.OPT_SERIALIZE_NUMPY
    )


def without_padding(
    keys: np.ndarray, scores: np.ndarray, padding: bytes | int, check: Callable[[], None]
) -> dict[str, Any]:
    """Returns the reply to a search."""
    check()
    if scores.dtype != object and (not scores.size or np.isfinite(scores[..., -1]).all()):
        return {"keys": keys, "scores": scores}
    if scores.ndim > 1 or scores.dtype == object:
        lists = [without_padding(*pair, padding, check) for pair in zip(keys, scores, strict=True)]
        return {name: Lists(own[name] for own in lists) for name in ("keys", "scores")}
    count = sum(key != padding for key in keys.tolist())
    return {"keys": keys[:count], "scores": scores[:count]}

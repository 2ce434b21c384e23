"""Writes replies as JSON. A large one is written in pieces, between which other threads run."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson

from carls_lite._http import json_keys

_PIECE_NUMBERS = 2048
_ENCODER = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, default=lambda key: key.decode(errors="surrogateescape")
)


def text_of(value: Any, check: Callable[[], None]) -> bytes:
    """Bytes in `value` are JSON already. `check` is called between the pieces, and may raise."""
    pieces, unbroken = [], 0
    for piece in _pieces_of(value):
        pieces.append(piece)
        if (unbroken := unbroken + len(piece) + 64) > 8 * _PIECE_NUMBERS:
            unbroken = 0
            check()
            time.sleep(0)  # Gives up the GIL.
    return b"".join(pieces)


def _pieces_of(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        for place, (name, own) in enumerate(value.items()):
            yield (b"," if place else b"{") + _plain(name) + b":"
            yield from _pieces_of(own)
        yield b"}" if value else b"{}"
    elif not isinstance(value, np.ndarray | list):
        yield value if isinstance(value, bytes) else _plain(value)
    elif isinstance(value, list) or _has_long_rows(value):
        for place, own in enumerate(value):
            yield b"," if place else b"["
            yield from _pieces_of(own)
        yield b"]" if len(value) else b"[]"
    elif value.size <= _PIECE_NUMBERS:
        yield _of_array(value)
    else:
        step = _PIECE_NUMBERS * len(value) // value.size
        for at in range(0, len(value), step):
            yield (b"," if at else b"[") + _of_array(value[at : at + step])[1:-1]
        yield b"]"


def _has_long_rows(array: np.ndarray) -> bool:
    """Or ragged ones."""
    if not (array.ndim and array.size):
        return False
    return array.size > _PIECE_NUMBERS * len(array) or isinstance(array.flat[0], np.ndarray)


def _plain(value: Any) -> bytes:
    """orjson would refuse the surrogates that stand for bytes."""
    return _ENCODER.encode(value).encode()


def of_keys(keys: Any) -> bytes:
    return _plain(json_keys.written(keys))


def _of_array(array: np.ndarray) -> bytes:
    """A float has the fewest digits that give it back, and is null if JSON cannot hold it."""
    if array.dtype.kind != "f":
        return (_plain if array.dtype == object else of_keys)(array.tolist())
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
        return {name: [own[name] for own in lists] for name in ("keys", "scores")}
    signed = keys.view(np.int64) if keys.dtype == np.uint64 else keys
    count = sum(key != padding for key in signed.tolist())
    return {"keys": keys[:count], "scores": scores[:count]}

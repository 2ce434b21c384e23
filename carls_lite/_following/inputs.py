"""Turns the JSON of a request into the arrays that a model was built for."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from carls_lite import _arguments, _checks
from carls_lite._native import kernels

_DECIMAL = re.compile(r"-?[0-9]{1,20}")
Spec = dict[str, Any]


def read(given: Any, specs: dict[str, Spec], reserve: Callable[[int], None]) -> dict[str, Any]:
    """Returns each input by its value's name in the plan."""
    if not isinstance(given, dict):
        raise _checks.wrong_type("inputs", given, f"an object with the fields {list(specs)}")
    needed = {name for name, spec in specs.items() if not spec["optional"]}
    if not needed <= given.keys() <= specs.keys():
        names = [name[:80] for name in given][:50]
        raise ValueError(f"inputs has the fields {names}, but the model takes {list(specs)}.")
    values = {}
    for name in (present := [own for own in specs if own in given]):
        label, spec, batch = f"inputs.{name}", specs[name], given[name]
        check_batch(label, batch)
        if len(batch) != len(given[first := present[0]]):
            raise ValueError(
                f"{label} has {len(batch)} examples, but inputs.{first} has {len(given[first])}."
            )
        if spec["padding"] is not None and len(spec["shape"]) == 2:
            batch = _padded(label, batch, spec, reserve)
        values[spec["value"]] = _array(label, batch, spec)
        if (keys := spec["weighs"]) and _lengths(given[keys]) != _lengths(given[name]):
            raise ValueError(f"The lists of {label} must be as long as those of inputs.{keys}.")
    return values


def check_batch(label: str, batch: Any) -> None:
    if not (isinstance(batch, list) and batch):
        raise _checks.wrong_type(label, batch, "a list with an entry for each example")


def _lengths(batch: Any) -> list[int]:
    rows = batch if isinstance(batch, list) else []
    return [len(row) if isinstance(row, list) else 1 for row in rows]


def _padded(label: str, batch: list[Any], spec: Spec, reserve: Callable[[int], None]) -> list[Any]:
    longest = max(_lengths(batch))
    if longest > (width := spec["shape"][1] or max(longest, 1)):
        raise ValueError(f"{label} has a list of {longest}, but the model takes at most {width}.")
    reserve(len(batch) * width)
    if width > 1 and not all(isinstance(row, list) for row in batch):
        raise _checks.wrong_type(label, batch, "a list with a list for each example")
    rows = (row if isinstance(row, list) else [row] for row in batch)
    return [row + [None] * (width - len(row)) for row in rows]


def _array(label: str, batch: list[Any], spec: Spec) -> np.ndarray:
    dtype, padding, wanted = spec["dtype"], spec["padding"], spec["shape"]
    array = np.array(batch, object)
    if array.ndim + 1 == len(wanted) and wanted[-1] == 1:  # As Keras allows.
        array = array[..., None]
    sizes = zip(array.shape[1:], wanted[1:], strict=False)
    if array.ndim != len(wanted) or any(size not in (found, None) for found, size in sizes):
        raise ValueError(f"{label} has the shape {list(array.shape)}, but must have {wanted}.")
    flat = array.reshape(-1).tolist()
    if dtype == "string":
        filler = (padding or "").encode("latin-1")
        strings = [filler if own is None else _text(label, own) for own in flat]
        return np.array(strings, object).reshape(array.shape)
    if padding is not None:
        flat = [padding if own is None else own for own in flat]
    if dtype == "bool":
        return np.array([_checks.flag(f"One of {label}", own) for own in flat]).reshape(array.shape)
    if dtype.startswith("float") and not isinstance(padding, int):
        found = _arguments.floats(label, flat)
        if not np.isfinite(found).all():
            raise ValueError(f"{label} has a number that is not finite as a float32.")
        return (np.array(flat) if dtype == "float64" else found).astype(dtype).reshape(array.shape)
    exact = np.array([_integer(label, own) for own in flat], np.int64)
    if ((found := exact.astype(dtype)).astype(np.int64) != exact).any():
        raise ValueError(f"{label} has a number that the model's {dtype} does not hold.")
    return found.reshape(array.shape)


def _text(label: str, value: Any) -> bytes:
    if not isinstance(value, str):
        raise _checks.wrong_type(f"One of {label}", value, "a string")
    return value.encode(errors="surrogateescape")


def _integer(label: str, value: Any) -> int:
    """An unsigned id keeps its bits, as a table's key does."""
    number = _checks.integer(f"One of {label}", unquoted(value), _checks.INT64_MIN, 2**64 - 1)
    return number - 2**64 if number > _checks.INT64_MAX else number


def unquoted(value: Any) -> Any:
    """Returns an integer that was sent as a string as its number, and all else as it is."""
    return int(value) if isinstance(value, str) and _DECIMAL.fullmatch(value) else value


def count(name: str, value: Any) -> int:
    return _checks.integer(name, value, 1, kernels.MAX_COUNT)


def joined(name: str, own: np.ndarray, asked: Any) -> Any:
    """Returns a filter that the model sets, with what the request adds to it."""
    if asked is None:
        return own
    if name != "exclude" or own.ndim != 2:
        raise ValueError(f"The model sets {name} itself, so the request cannot.")
    if not isinstance(asked, list) or len(asked) not in (1, len(own)):
        raise _checks.wrong_type(name, asked, "a list of keys for each example, or one for all")
    lists = [more if isinstance(more, list) else [more] for more in asked]
    return [keys + lists[place % len(lists)] for place, keys in enumerate(own.tolist())]

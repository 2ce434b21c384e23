"""Converts a table's arguments to flat arrays. The kernels check each key."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from carls_lite import _checks

# Flat keys, and the row splits that make lists of them.
Lists = tuple[np.ndarray, list[int]]
Shape = tuple[int, ...]


class Keys(NamedTuple):
    """With `starts` they are ragged, and `shape` is that of their lists."""

    flat: np.ndarray
    shape: Shape
    starts: list[int] | None = None

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """Arranges a value for each key as the keys are. Ragged ones give an array of arrays."""
        if self.starts is None:
            return values.reshape(self.shape + values.shape[1:])
        lists = np.empty(len(self.starts) - 1, object)
        for place in range(len(lists)):
            lists[place] = values[self.starts[place] : self.starts[place + 1]]
        return lists.reshape(self.shape)

    def as_one_list(self) -> Lists:
        return self.flat, [0, len(self.flat)]

    def as_lists(self, leading: Shape) -> Lists | None:
        """Returns a list for each place of `leading`, if the keys have that shape."""
        if self.starts is not None:
            return (self.flat, self.starts) if self.shape == leading else None
        if leading not in (self.shape, self.shape[:-1]):
            return None
        width = 1 if self.shape == leading else self.shape[-1]
        return self.flat, [place * width for place in range(math.prod(leading) + 1)]


def keys(name: str, given: Any, integers: bool = False) -> Keys:
    if type(given) is np.ndarray and integers and given.dtype.kind == "i":
        return Keys(np.ascontiguousarray(given, np.int64).reshape(-1), given.shape)
    if given is None or isinstance(given, Mapping):
        raise _checks.wrong_type(name, given, "an array, a column or a list")
    array = _objects(given)
    flat = array.reshape(-1)
    if not any(map(_is_list, set(map(type, flat.tolist())))):
        return Keys(flat, array.shape)
    starts, joined = [0], []
    for part in flat:
        if _is_list(type(part)):
            joined.extend(_plain(part))
        elif not _is_missing(part):
            raise _checks.wrong_type(f"One of {name}", part, "a list, as others are")
        starts.append(len(joined))
    return Keys(np.fromiter(joined, object, len(joined)), array.shape, starts)


def _objects(given: Any) -> np.ndarray:
    if type(given) is np.ndarray:
        return given.astype(object, order="C", copy=False)
    given = _plain(given)
    try:
        return np.array(given, object, order="C")
    except ValueError:  # Arrays of which only the first axes agree.
        return np.fromiter(given, object)


def _plain(given: Any) -> Any:
    """Unpacks a container without rounding, which NumPy does to integers beside a missing value."""
    if isinstance(given, list | tuple | str | bytes):
        return given
    for method in ("tolist", "to_pylist", "to_list"):  # NumPy and pandas, Arrow, Polars.
        if hasattr(given, method):
            return getattr(given, method)()
    if hasattr(given, "itertuples"):  # A pandas frame, whose columns may differ in type.
        return list(given.itertuples(index=False, name=None))
    if hasattr(given, "__array__"):
        return np.asarray(given).tolist()
    return list(given) if isinstance(given, Collection) else given


def _is_list(kind: type) -> bool:
    return hasattr(kind, "__len__") and not issubclass(kind, str | bytes | bytearray | Mapping)


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def floats(name: str, given: Any) -> np.ndarray:
    if type(given) is np.ndarray and given.dtype == np.float32 and given.flags.c_contiguous:
        return given
    try:
        array = np.asarray(given)
        if array.dtype == object:  # A column that holds a row in each cell.
            array = np.array(array.tolist())
    except ValueError as error:
        raise _checks.wrong_type(name, given, "an array of numbers") from error
    # NumPy does not know bfloat16 and its like for floats, but can cast them.
    if array.dtype.kind not in "fiuV" or not np.can_cast(array.dtype, np.float32, "same_kind"):
        raise _checks.wrong_type(name, given, "an array of numbers")
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="C")


def weights(given: Any, weighted: Keys) -> np.ndarray:
    arranged = keys("weights", given)
    if arranged[1:] != weighted[1:]:
        raise ValueError(
            f"weights has {len(arranged.flat)} values in the shape {arranged.shape}, but must be "
            f"arranged as the {len(weighted.flat)} keys in the shape {weighted.shape} are."
        )
    return floats("weights", arranged.flat.tolist())


def lists(name: str, given: Keys, leading: Shape, advice: str = "") -> Lists:
    if (found := given.as_lists(leading)) is None:
        raise ValueError(
            f"{name} has shape {given.shape}, but for queries of shape {leading} it must have that "
            f"shape, with or without one more axis.{advice}"
        )
    return found


def filter_lists(name: str, value: Any, leading: Shape, integers: bool) -> Lists:
    """Converts one of `top_k`'s filters, to one list for all queries or one for each."""
    is_tags = name.startswith("with")
    given = keys(name, value, integers and not is_tags)
    rank = len(given.shape) + (given.starts is not None)
    if name in ("allow", "deny") and rank != 1:
        raise ValueError(f"{name} has {rank} axes, but must be one list of keys.")
    if is_tags and rank == 0 and (_is_missing(tag := given.flat[0]) or tag in ("", b"")):
        raise ValueError(
            f"{name} is {tag!r}, which is padding and no tag. For no condition, pass None."
        )
    if name in ("allow", "deny") or (is_tags and rank <= 1):
        return given.as_one_list()
    if rank == 2 and given.shape[0] == 1 and given.as_lists(leading) is None:
        return given.as_one_list()
    shared = {"exclude": "deny", "among": "allow"}.get(name)
    return lists(name, given, leading, f" One list for all queries is {shared}." * bool(shared))

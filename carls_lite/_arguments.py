"""Converts a table's arguments to flat arrays. The kernels check keys and shapes."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from carls_lite import _checks
from carls_lite._native import kernels

Shape = tuple[int, ...]


class Keys(NamedTuple):
    """With `starts` they are ragged, and `shape` is that of their lists."""

    flat: np.ndarray
    shape: Shape
    starts: list[int] | None = None

    @property
    def result_shape(self) -> Shape:
        """That of the kernels' results, with an element for each key."""
        return self.flat.shape if self.starts else self.shape

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """Turns a result for ragged keys into an array of arrays. One for dense keys is done."""
        if self.starts is None:
            return values
        lists = np.empty(len(self.starts) - 1, object)
        for place in range(len(lists)):
            lists[place] = values[self.starts[place] : self.starts[place + 1]]
        return lists.reshape(self.shape)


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
            joined.extend(unpacked(part))
        elif not is_missing(part):
            raise _checks.wrong_type(f"One of {name}", part, "a list, as others are")
        starts.append(len(joined))
    return Keys(np.fromiter(joined, object, len(joined)), array.shape, starts)


def _objects(given: Any) -> np.ndarray:
    if type(given) is np.ndarray:
        return given.astype(object, order="C", copy=False)
    given = unpacked(given)
    try:
        return np.array(given, object, order="C")
    except ValueError:  # Arrays of which only the first axes agree.
        return np.fromiter(given, object)


def unpacked(given: Any) -> Any:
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


def is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    # pandas.NA is told by name, so that pandas need not be installed.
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
    flat = floats("weights", arranged.flat.tolist())
    return flat.reshape(weighted.result_shape)


def rows(given: Any, owners: Keys, dim: int) -> np.ndarray:
    """Converts the values for `owners`."""
    values = floats("values", _flat(given, owners, 2))
    if values.size == len(owners.flat) == 0:  # An empty list has no last axis.
        return values.reshape(*owners.result_shape, dim)
    # The kernels check them and then store them. Another thread may change the caller's meanwhile.
    return values.copy() if values is given else values


def with_biases(values: np.ndarray, given: Any, owners: Keys) -> np.ndarray:
    """Ends each row in its bias. There is one for each of `owners`, or one for all."""
    biases = floats("biases", _flat(given, owners, 1))
    _checks.finite("biases", biases)
    if biases.shape not in ((), needed := values.shape[:-1]):
        raise ValueError(f"biases has shape {biases.shape}, but these rows need {needed}.")
    return np.concatenate([values, np.broadcast_to(biases, needed)[..., None]], -1)


def counts(given: Any, owners: Keys) -> np.ndarray | None:
    """Converts one count for each of `owners`, or one for all."""
    if given is None or len(owners.flat) == 0:
        return None
    try:
        array = np.asarray(_flat(given, owners, 1))
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "iu" and array.size:
        raise _checks.wrong_type("counts", given, "made of integers that fit in int64")
    _checks.integer("One of counts", int(array.max(initial=0)), 0, kernels.LARGEST_ROW_COUNT)
    if array.ndim == 0:
        return np.full(owners.result_shape, array, np.int64)
    return array.astype(np.int64, order="C")


def _flat(given: Any, owners: Keys, rank: int) -> Any:
    """Joins the arrays of this rank that a table returns for ragged keys."""
    is_ragged = owners.starts and isinstance(given, np.ndarray) and given.dtype == object
    if is_ragged and given.size and np.ndim(given.flat[0]) == rank:
        return np.concatenate(given.reshape(-1))
    return given


def tags(given: Any, owners: Keys) -> Keys:
    """Converts the tags for `owners`. Those that are as ragged go by the keys' flat order."""
    found = keys("tags", given)
    if owners.starts and found.starts and len(found.shape) >= len(owners.shape):
        return keys("tags", found.flat)
    return found

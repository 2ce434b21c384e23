"""Keys in JSON, whose readers may hold every number as a double."""

from typing import Any

from carls_lite import _filters
from carls_lite._following.inputs import unquoted
from carls_lite._table import Table

_FIELDS = ("keys", *_filters.OF_KEYS)
# JavaScript's Number.MAX_SAFE_INTEGER.
_LARGEST_SAFE = 2**53 - 1
# NumPy's most axes. What lies deeper is no list of keys, and is left for the table to refuse.
_DEEPEST = 64


def read(fields: dict[str, Any], table: Table) -> dict[str, Any]:
    """Returns a copy in which an int64 table's keys are numbers, also those sent as strings."""
    names = fields.keys() & _FIELDS if table.key_dtype == "int64" else ()
    return fields | {name: _integers(fields[name], 0) for name in names}


def _integers(keys: Any, depth: int) -> Any:
    if isinstance(keys, list) and depth < _DEEPEST and set(map(type, keys)) != {int}:
        return [_integers(key, depth + 1) for key in keys]
    return unquoted(keys)


def written(keys: Any) -> Any:
    """Returns keys that a table has taken, with strings for the numbers that a double rounds."""
    if isinstance(keys, list):
        kinds = set(map(type, keys))
        is_plain = kinds == {str} or (kinds == {int} and max(map(abs, keys)) <= _LARGEST_SAFE)
        return keys if is_plain else [written(key) for key in keys]
    if isinstance(keys, float):  # Only NaN passes for a key: a missing one.
        return None
    return str(keys) if isinstance(keys, int) and abs(keys) > _LARGEST_SAFE else keys

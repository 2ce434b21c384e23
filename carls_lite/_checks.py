"""Checks of plain Python arguments. Each error names the argument and what it received."""

import numbers
import re
import reprlib
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1


def wrong_type(name: str, value: object, expected: str) -> TypeError:
    received = f"{reprlib.repr(value)} ({type(value).__name__})"
    return TypeError(f"{name} is {received}, but must be {expected}.")


def instance(name: str, value: object, kind: type[T], hint: str = "") -> T:
    if not isinstance(value, kind):
        raise wrong_type(name, value, f"a {kind.__name__}{hint}")
    return value


def integer(name: str, value: Any, low: int = INT64_MIN, high: int = INT64_MAX) -> int:
    if type(value) is int and low <= value <= high:  # A small search takes only microseconds.
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong_type(name, value, "an integer")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} is {value}, but must be between {low} and {high}.")
    return int(value)


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, value, "a number")
    try:
        return float(value)
    except OverflowError:
        raise wrong_type(name, value, "within the range of a float") from None


def size(name: str, value: int | str) -> int:
    """Reads kB, MB, GB and TB as powers of 1,000, and KiB or a bare K as powers of 1,024."""
    if isinstance(value, str):
        found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?B|I)?|B)?", value.strip().upper())
        if not found:
            raise ValueError(f"{name} is {value!r}, but must be a size such as 512MB or 8GiB.")
        amount, prefix, ending = found.groups()
        power = "KMGT".index(prefix) + 1 if prefix else 0
        value = int(float(amount) * (1000 if ending == "B" else 1024) ** power)
    return integer(name, value, 1)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise wrong_type(name, value, "True or False")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} is {reprlib.repr(value)}, but must be one of {listed}.")
    return value


def table_name(name: str, value: Any) -> str:
    text = instance(name, value, str)
    if not text:
        raise ValueError(f"{name} is '', but must not be empty.")
    return text


def finite(name: str, values: np.ndarray) -> None:
    for bad in np.extract(~np.isfinite(values), values)[:1]:
        raise ValueError(f"{name} holds {bad}, but must be finite.")


def has_biases(table: str, has: bool) -> None:
    if not has:
        raise ValueError(f'Table "{table}" has no biases. Make it with bias=True.')


def is_popular(fallback: str | None) -> bool:
    return fallback is not None and bool(choice("fallback", fallback, ["popular"]))


def padding_key(value: Any, key_dtype: Any) -> bytes | int:
    """Returns a table's, which is an integer if its keys are."""
    if choice("key_dtype", key_dtype, ("string", "int64")) == "int64":
        return -1 if value is None else integer("padding_key", value)
    if not isinstance(value, str | bytes | None):
        raise wrong_type("padding_key", value, "a string, as key_dtype is 'string'")
    return value.encode() if isinstance(value, str) else value or b""

"""The filters of a search. The kernels list their kinds, and this declares them to Python."""

import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict, TypeVar

from carls_lite._native import kernels

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Filters(TypedDict, total=False):
    """The keywords that limit a search. `None` is no condition.

    Attributes:
        exclude: Keys to leave out for each query, padded or ragged, or `[1, n]` for all.
        allow: One list of keys, to which all queries are limited.
        deny: One list of keys to leave out for all queries.
        among: The keys to which each query is limited, shaped as `exclude` is.
        with_tags: Tags that a row must all have: one tag or list for all queries, or a padded
            or ragged list for each. An empty list is no condition.
        with_any_tag: The same, of which a row must have one. An empty list passes nothing.
        without_tags: The same, of which a row must have none.
    """

    exclude: Any
    allow: Any
    deny: Any
    among: Any
    with_tags: Any
    with_any_tag: Any
    without_tags: Any


class Rule(enum.IntEnum):
    """How many of a list's keys or tags a row must have, as the kernels number it."""

    ALL = 0
    ANY = 1
    NONE = 2


class Kind(NamedTuple):
    has_tags: bool
    is_one_list: bool
    rule: int


KINDS = {name: Kind(*kind) for name, kind in kernels.FILTER_KINDS.items()}
OF_KEYS = tuple(name for name, kind in KINDS.items() if not kind.has_tags)


def given(method: str, filters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a method's keywords that set a condition."""
    for name in filters:
        if name not in KINDS:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")
    return {name: value for name, value in filters.items() if value is not None}


def spelled_out(method: _Method) -> _Method:
    """Shows each filter in the method's signature, and among its docstring's `Args` if it has any.

    They are positional too if it takes `*args`.
    """
    parameter = inspect.Parameter
    *own, _ = inspect.signature(method).parameters.values()
    by_position = own[-1].kind == parameter.VAR_POSITIONAL
    kind = parameter.POSITIONAL_OR_KEYWORD if by_position else parameter.KEYWORD_ONLY
    named = [parameter(name, kind, default=None) for name in Filters.__annotations__]
    method.__signature__ = inspect.Signature(own[: len(own) - by_position] + named)  # type: ignore[attr-defined]
    if "Args:" in (doc := inspect.cleandoc(method.__doc__ or "")):
        method.__doc__ = doc + inspect.cleandoc(Filters.__doc__ or "").partition("Attributes:")[2]
    return method

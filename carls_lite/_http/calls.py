"""The calls of a table, in JSON. They run on the workers' threads."""

import functools
import inspect
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from carls_lite import _arguments, _checks
from carls_lite._archive.replicas import Replicas
from carls_lite._http import json_keys, limits
from carls_lite._native import kernels
from carls_lite._table import Table

METHODS = ("lookup", "top_k", "neighbors", "score")
_BYTES_A_NUMBER = 16


def describe(server: Any, replicas: Replicas | None) -> list[dict[str, Any]]:
    def entry(table: Table) -> dict[str, Any]:
        facts = {name: getattr(table, name) for name in ("name", "dim", "key_dtype", "dtype")}
        return facts | table.stats()

    return _at_one_version(replicas, lambda: [entry(_table_of(view)) for view in server.tables()])


def _at_one_version(replicas: Replicas | None, read: Callable[[], Any]) -> Any:
    return replicas.switches.between(read) if replicas else read()


class Call:
    """One request. `take` is told of the bytes that its reply will need."""

    def __init__(self, server: Any, replicas: Replicas | None, take: Callable[[int], None]) -> None:
        self._server = server
        self._replicas = replicas
        self._take = take
        self._needed = self._taken = 0
        self._views: list[Any] = []
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True
        for view in self._views:
            view.cancel()

    def answer(self, name: str, method: str, body: bytes) -> bytes:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The body is not JSON: {error}.") from None
        _check_fields("The body", fields, method)
        reads_once = method != "neighbors" and not isinstance(fields.get("inputs"), dict)
        read = functools.partial(self._reply, name, method, fields)
        reply = read() if reads_once else _at_one_version(self._replicas, read)
        return json.dumps(reply, allow_nan=False).encode()

    def _reply(self, name: str, method: str, given: dict[str, Any]) -> dict[str, Any]:
        self._needed = 0
        fields = json_keys.read(given, table := self._table(name))
        if isinstance(fields.get("inputs"), dict):
            fields["inputs"] = self._looked_up(dict(fields["inputs"]))
        if method == "lookup":
            found = {"vectors": _numbers(self._lookup(table, fields))}
        elif method == "score":
            found = {"scores": _numbers(table.score(**fields))}
        else:
            return self._search(table, method, fields)
        return {"keys": json_keys.written(given["keys"])} | found

    def _table(self, name: str) -> Table:
        self._views.append(view := self._server.table(name.encode(errors="backslashreplace")))
        if self._cancelled:
            view.cancel()
        return _table_of(view)

    def _looked_up(self, fields: dict[str, Any]) -> np.ndarray:
        name = _checks.table_name("inputs.table", fields.pop("table", None))
        _check_fields("inputs", fields, "lookup")
        return self._lookup(table := self._table(name), json_keys.read(fields, table))

    def _lookup(self, table: Table, fields: dict[str, Any]) -> np.ndarray:
        keys = _arguments.keys("keys", fields["keys"])
        lists = math.prod(keys.shape if keys.starts else keys.shape[:-1])
        self._reserve((lists if fields.get("combiner") else len(keys.flat)) * table.dim)
        return table.lookup(**fields)

    def _search(self, table: Table, method: str, fields: dict[str, Any]) -> dict[str, Any]:
        if method == "top_k":
            fields["inputs"] = _arguments.floats("inputs", fields["inputs"])
            queries = math.prod(fields["inputs"].shape[:-1])
        else:
            queries = len(_arguments.keys("keys", fields["keys"]).flat)
            self._reserve(queries * table.dim)
        self._reserve(queries * _checks.integer("k", fields["k"], 1, kernels.MAX_COUNT))
        found = getattr(table, method)(**fields)
        keys, scores = _without_padding(found.keys, found.scores, table.padding_key)
        return {"keys": keys, "scores": scores}

    def _reserve(self, numbers: int) -> None:
        if numbers > limits.REPLY_NUMBERS:
            raise limits.Refusal(
                413, f"This needs {numbers} keys or values, but may have {limits.REPLY_NUMBERS}."
            )
        self._needed += numbers * _BYTES_A_NUMBER
        if self._needed > self._taken:  # A second try has the bytes of the first.
            self._take(self._needed - self._taken)
            self._taken = self._needed


def _table_of(view: Any) -> Table:
    return Table._of(lambda: (view, None))


@functools.cache
def _fields_of(method: str) -> tuple[set[str], set[str]]:
    """Returns those that it needs, and all."""
    _, *parameters = inspect.signature(getattr(Table, method)).parameters.values()
    needed = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    return needed, {parameter.name for parameter in parameters}


def _check_fields(what: str, fields: Any, method: str) -> None:
    if not isinstance(fields, dict):
        raise _checks.wrong_type(what, fields, "a JSON object")
    needed, known = _fields_of(method)
    for name in sorted(fields.keys() - known):
        listed = ", ".join(sorted(known))
        raise ValueError(f"{what} has the field {name[:80]!r}, but {method} takes {listed}.")
    for name in sorted(needed - fields.keys()):
        raise ValueError(f"{what} lacks the field {name!r}.")


def _numbers(values: np.ndarray) -> Any:
    """Returns nested lists, with null for what JSON cannot hold."""
    if values.dtype == object:
        return [_numbers(part) for part in values]
    finite = np.isfinite(values)
    return (values if finite.all() else np.where(finite, values.astype(object), None)).tolist()  # type: ignore[call-overload]


def _without_padding(keys: np.ndarray, scores: np.ndarray, padding: bytes | int) -> tuple[Any, Any]:
    if scores.ndim > 1 or scores.dtype == object:
        lists = [_without_padding(*pair, padding) for pair in zip(keys, scores, strict=True)]
        return [pair[0] for pair in lists], [pair[1] for pair in lists]
    found = [key for key in keys.tolist() if key != padding]
    if isinstance(padding, bytes):
        found = [key.decode(errors="surrogateescape") for key in found]
    else:
        found = json_keys.written(found)
    return found, _numbers(scores[: len(found)])

"""The calls of a table or a model, in JSON."""

import contextlib
import functools
import inspect
import json
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import orjson

from carls_lite import _arguments, _checks, _filters
from carls_lite._errors import NotFoundError, with_code
from carls_lite._following.endpoint import Run
from carls_lite._following.inputs import count
from carls_lite._http import json_keys, limits, replies
from carls_lite._http.host import Host
from carls_lite._table import Table

METHODS = ("lookup", "top_k", "neighbors", "score")
_BYTES_A_NUMBER = 16


class Call:
    """One request, to the table or endpoint `name`. `take` is told of its reply's bytes."""

    def __init__(self, host: Host, route: str, name: str, take: Callable[[int], None]) -> None:
        self._host, self._route, self._name = host, route, name
        self._take = take
        self._needed = self._taken = 0
        self._views: list[Any] = []
        self._cancelled = False
        # That which a follower has answered from.
        self.version: int | None = None

    def cancel(self) -> None:
        self._cancelled = True
        for view in self._views:
            view.cancel()

    def answer(self, body: bytes) -> bytes:
        self._check()
        fields = {} if self._route == "tables" else _parsed(body)

        def read() -> Any:
            self._needed, self.version = 0, self._host.version
            if self._route == "tables":
                return {"tables": [_facts_of(_table_of(own)) for own in self._host.server.tables()]}
            if self._route == "endpoint":
                return self._of_model(self._name, fields)
            return self._of_table(self._name, self._route, fields)

        mirror = self._host.mirror
        return replies.text_of(mirror.switches.between(read) if mirror else read(), self._check)

    def _check(self) -> None:
        if self._cancelled:
            raise with_code("CANCELLED", "The request was given up.")

    def _of_model(self, name: str, fields: Any) -> dict[str, Any]:
        endpoints = self._host.mirror.served.endpoints if self._host.mirror else {}
        if (endpoint := endpoints.get(name)) is None:
            raise NotFoundError(f"The server has no endpoint {name!r}. It has {list(endpoints)}.")
        known = ("inputs", "k", *_filters.KINDS) if endpoint.searched else ("inputs",)
        _check_fields("The body", fields, f"endpoint {name!r}", {"inputs"}, known)
        run = Run(endpoint, self._table, self._reserve)
        if not endpoint.searched:
            return {"outputs": run.outputs(fields["inputs"], None, {})}
        filters = json_keys.read(fields, table := self._table(endpoint.searched))
        keys, scores = run.outputs(filters.pop("inputs"), filters.pop("k", None), filters)
        return replies.without_padding(keys, scores, table.padding_key, self._check)

    def _of_table(self, name: str, method: str, given: Any) -> dict[str, Any]:
        _check_fields("The body", given, method, *_fields_of(method))
        fields = json_keys.read(given, table := self._table(name))
        if isinstance(fields.get("inputs"), dict):
            fields["inputs"] = self._looked_up(dict(fields["inputs"]))
        if method == "lookup":
            found = {"vectors": self._lookup(table, fields)}
        elif method == "score":
            found = {"scores": table.score(**fields)}
        else:
            return self._search(table, method, fields)
        return {"keys": replies.of_keys(given["keys"])} | found

    def _table(self, name: str) -> Table:
        self._views.append(view := self._host.server.table(name.encode(errors="backslashreplace")))
        if self._cancelled:
            view.cancel()
        return _table_of(view)

    def _looked_up(self, fields: dict[str, Any]) -> np.ndarray:
        name = _checks.table_name("inputs.table", fields.pop("table", None))
        _check_fields("inputs", fields, "lookup", *_fields_of("lookup"))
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
        self._reserve(queries * count("k", fields["k"]))
        keys, scores = getattr(table, method)(**fields)
        return replies.without_padding(keys, scores, table.padding_key, self._check)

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


def _check_fields(
    what: str, fields: Any, taker: str, needed: set[str], known: Collection[str]
) -> None:
    if not isinstance(fields, dict):
        raise _checks.wrong_type(what, fields, "a JSON object")
    for name in sorted(fields.keys() - known):
        listed = ", ".join(sorted(known))
        raise ValueError(f"{what} has the field {name[:80]!r}, but {taker} takes {listed}.")
    for name in sorted(needed - fields.keys()):
        raise ValueError(f"{what} lacks the field {name!r}.")


def _parsed(body: bytes) -> Any:
    # It is several times as fast, but takes neither NaN nor the surrogates that stand for bytes.
    with contextlib.suppress(orjson.JSONDecodeError):
        return orjson.loads(body)
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The body is not JSON: {error}.") from None


def _facts_of(table: Table) -> dict[str, Any]:
    facts = {name: getattr(table, name) for name in ("name", "dim", "key_dtype", "dtype")}
    return facts | table.stats()

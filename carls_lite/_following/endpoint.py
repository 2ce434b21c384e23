"""Runs a Keras model without TensorFlow. docs/file-format.md defines its plan."""

import functools
import io
import json
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from carls_lite import _arguments, _checks, _history
from carls_lite._archive.parts import unzipped
from carls_lite._following import inputs
from carls_lite._reranking import Ranker
from carls_lite._table import Table

PLAN = "plan.json"
Step = dict[str, Any]


@functools.cache
def _runtime() -> Any:
    # Its builds report to their maker unless this is set before they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def session_of(model: bytes) -> Any:
    """Requests run side by side, so each has one thread."""
    options = _runtime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return _runtime().InferenceSession(model, options, ["CPUExecutionProvider"])


class Endpoint:
    """Safe to call from many threads."""

    def __init__(self, data: bytes) -> None:
        files = unzipped(data)
        self.plan = json.loads(files.pop(PLAN))
        stored = files.pop(_history.FILE, None)
        self.history = _history.History(np.load(io.BytesIO(stored))) if stored else None
        self.sessions = {name: session_of(model) for name, model in files.items()}
        searches = [step for step in self.plan["steps"] if step["kind"] == "search"]
        self.searches = [(step["table"], step["similarity"]) for step in searches]
        # The table that it ends by searching, if any.
        self.searched = searches[-1]["table"] if self.plan["ends_in_search"] else None


class Run:
    """One request. `reserve` is told of the numbers that it is about to make."""

    def __init__(
        self, endpoint: Endpoint, table_of: Callable[[str], Table], reserve: Callable[[int], None]
    ) -> None:
        self._plan, self._sessions = endpoint.plan, endpoint.sessions
        self._history = endpoint.history
        self._table_of, self._reserve = table_of, reserve
        self._values: dict[str, Any] = {}
        # The dense steps see a number in place of each string.
        self._numbers = {text.encode("latin-1"): n for n, text in enumerate(self._plan["strings"])}

    def outputs(self, given: Any, k: Any, filters: dict[str, Any]) -> Any:
        """Returns the model's outputs, or the keys and scores of the search that it ends in."""
        if self._history:
            return self._recommended(self._history, given, k, filters)
        self._run(inputs.read(given, self._plan["inputs"], self._reserve))
        if self._plan["ends_in_search"]:
            return self._search(self._plan["steps"][-1], k, filters)
        return self._gathered(self._plan["outputs"])

    def _run(self, values: dict[str, Any]) -> None:
        """Takes every step but a search at the end."""
        self._values, steps = values, self._plan["steps"]
        for step in steps[: len(steps) - self._plan["ends_in_search"]]:
            found = getattr(self, f"_{step['kind']}")(step)
            self._values.update(zip(step["results"], found, strict=True))

    def _recommended(self, history: _history.History, given: Any, k: Any, filters: Any) -> Any:
        if not (isinstance(given, dict) and given and given.keys() <= {"user", "items"}):
            raise _checks.wrong_type("inputs", given, "an object with user, items or both")
        for name, batch in given.items():
            inputs.check_batch(f"inputs.{name}", batch)
        asked = _history.requests(given.get("user"), given.get("items"))
        search, pasts = self._plan["steps"][-1], []
        k = inputs.count("k", search["k"] if k is None else k)
        self._reserve(len(asked) * (k + 2 * history.longest))
        for user, items in asked:
            pasts.append(history.past(history.events_of(user), items))
            self._reserve(len(pasts[-1].keys))
        specs = self._plan["inputs"]
        self._run({specs[name]["value"]: own for name, own in history.inputs(pasts).items()})
        table, queries = self._table_of(search["table"]), self._values[search["queries"]]
        conditions = history.conditions("recommend", filters, len(pasts))
        keys, scores = Ranker(history, table, queries, pasts).best(k, None, conditions)
        return keys.view(np.uint64) if history.settings["key_type"] == "uint64" else keys, scores

    def _gathered(self, outputs: Any) -> Any:
        if isinstance(outputs, dict):
            return {name: self._gathered(part) for name, part in outputs.items()}
        if isinstance(outputs, list):
            return [self._gathered(part) for part in outputs]
        self._reserve((value := self._values[outputs]).size)
        return value

    def _dense(self, step: Step) -> list[np.ndarray]:
        feeds = {name: self._numbered(self._values[name]) for name in step["feeds"]}
        try:
            found = self._sessions[step["model"]].run(step["fetches"], feeds)
        except Exception as error:  # Its errors have no base of their own.
            raise ValueError(f"The model cannot take these inputs: {error}") from None
        for place in step["strings"]:
            found[place] = np.array([*self._numbers], object)[found[place]]
        return found

    def _numbered(self, value: np.ndarray) -> np.ndarray:
        if value.dtype != object:
            return value
        numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in value.flat]
        return np.array(numbers, np.int64).reshape(value.shape)

    def _lookup(self, step: Step) -> list[np.ndarray]:
        table, columns = self._table_of(step["table"]), [self._values[own] for own in step["keys"]]
        shape, combiner = columns[0].shape, step["combiner"]
        rows = shape[:1] if columns[1:] else shape[:-1] if combiner else shape
        self._reserve(math.prod(rows) * table.dim)
        if columns[1:]:
            self._reserve(shape[0] * math.prod(math.prod(own.shape[1:]) for own in columns))
        keys = [_arguments.keys("keys", own, own.dtype != object) for own in columns]
        weights = step["weights"] and self._values[step["weights"]]
        options = combiner, step["initial_values"], step["prefix"].encode(), step["weighted"]
        return [table._view.pool(keys, weights, *options)]

    def _search(self, step: Step, k: Any = None, filters: dict[str, Any] | None = None) -> Any:
        queries, given = self._values[step["queries"]], dict(filters or {})
        for name, source in step["filters"].items():
            if source in self._values:  # Else it is an optional input that was left out.
                given[name] = inputs.joined(name, self._values[source], given.get(name))
        k = inputs.count("k", step["k"] if k is None else k)
        self._reserve(math.prod(queries.shape[:-1]) * k)
        options = {name: step[name] for name in ("similarity", "recall", "fallback")}
        return self._table_of(step["table"]).top_k(queries, k, **options, **given)

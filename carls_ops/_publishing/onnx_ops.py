"""The ops that tf2onnx lacks, or converts to ones with other results."""

from collections.abc import Callable
from typing import Any

import numpy as np

_INT32, _FLOAT64, _FLOATS = 6, 11, (1, 10, 11)  # As ONNX numbers them.


class _Maker:
    """Adds nodes to a graph in place of one, and returns their values' names."""

    def __init__(self, graph: Any, node: Any) -> None:
        self._graph, self.node = graph, node
        self.has_integers = graph.get_dtype(node.input[0]) not in _FLOATS

    def __call__(self, kind: str, *inputs: str, **attributes: int) -> str:
        return self._graph.make_node(kind, list(inputs), attributes).output[0]

    def constant(self, value: Any) -> str:
        name = f"{self.node.name}/constant_{len(self._graph.get_nodes())}"
        return self._graph.make_const(name, np.array(value)).output[0]

    def like(self, value: int, other: str) -> str:
        return self("CastLike", self.constant(value), other)


def _bucketize(op: _Maker, x: str) -> str:
    bounds, last = op.constant(np.float64(op.node.get_attr_value("boundaries"))), op.constant([-1])
    passed = op("GreaterOrEqual", op("Unsqueeze", op("Cast", x, to=_FLOAT64), last), bounds)
    return op("ReduceSum", op("Cast", passed, to=_INT32), last, keepdims=0)


def _truncate_mod(op: _Maker, x: str, y: str) -> str:
    if op.has_integers:  # fmod would round them to doubles.
        return op("Sub", x, op("Mul", op("Div", x, y), y))
    return op("Mod", x, y, fmod=1)


def _floor_div(op: _Maker, x: str, y: str) -> str:
    """ONNX rounds a quotient of integers towards zero."""
    quotient = op("Div", x, y)
    if not op.has_integers:
        return op("Floor", quotient)
    is_floor = op("Equal", op("Mod", x, y), _truncate_mod(op, x, y))
    return op("Where", is_floor, quotient, op("Sub", quotient, op.like(1, x)))


def _floor_mod(op: _Maker, x: str, y: str) -> str:
    if op.has_integers:
        return op("Mod", x, y)
    rest = _truncate_mod(op, x, y)
    return op("Where", op("Less", op("Mul", rest, y), op.like(0, x)), op("Add", rest, y), rest)


def _handler(make: Callable[..., str]) -> Any:
    def handle(graph: Any, node: Any, *_: Any) -> Any:
        graph.replace_inputs(node, [make(_Maker(graph, node), *node.input)])
        node.type, node.domain = "Identity", ""
        node.attr.clear()
        return node

    return handle, []


HANDLERS = {
    "Bucketize": _handler(_bucketize),
    "Erfc": _handler(lambda op, x: op("Sub", op.like(1, x), op("Erf", x))),
    "Expm1": _handler(lambda op, x: op("Sub", op("Exp", x), op.like(1, x))),
    "FloorDiv": _handler(_floor_div),
    "FloorMod": _handler(_floor_mod),
    "Log1p": _handler(lambda op, x: op("Log", op("Add", x, op.like(1, x)))),
    "TruncateMod": _handler(_truncate_mod),
}

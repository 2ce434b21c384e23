"""Converts the parts of a traced model that use no table to ONNX."""

import contextlib
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from carls_lite._following.endpoint import Step, session_of
from carls_ops._base import internals
from carls_ops._publishing.cutting import unservable
from carls_ops._publishing.onnx_ops import HANDLERS

_OPSET = 18
_DIVISIONS = "Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod"
# They only move or compare strings, and so work as well on numbers that stand for those.
_BLIND_TO_TEXT = re.compile(
    "Const|Identity|StopGradient|Equal|NotEqual|Reshape|Squeeze|ExpandDims|ConcatV2|Pack|Unpack|"
    "StridedSlice|Slice|GatherV2|GatherNd|Tile|Select|SelectV2|Shape|Size|Transpose|ReverseV2|"
    "Placeholder|PlaceholderWithDefault|Fill|BroadcastTo|Split|SplitV"
)


def ancestors(tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
    """Returns the ops that their values depend on, back to placeholders."""
    found: dict[tf.Operation, None] = {}
    for op in (waiting := [tensor.op for tensor in tensors]):
        if op not in found:
            found[op] = None
            waiting += [own.op for own in op.inputs]
    return list(found)


class DenseParts:
    """`layer_of` has the name of the layer that made each op, by the op's name."""

    def __init__(self, function: Any, layer_of: Mapping[str, str]) -> None:
        self._function, self._layer_of = function, layer_of
        self._frozen: Any = None
        self.models: dict[str, bytes] = {}
        self.strings: dict[bytes, int] = {}

    def check(self, tensors: list[tf.Tensor]) -> None:
        for op in ancestors(tensors):
            has_text = any(own.dtype == tf.string for own in (*op.inputs, *op.outputs))
            if op.type.startswith(("Carls", "LookupTable")) or "PyFunc" in op.type:
                raise self._refusal(op.name, f"its {op.type} needs TensorFlow.")
            if has_text and not _BLIND_TO_TEXT.fullmatch(op.type):
                raise self._refusal(op.name, f"its {op.type} reads the text of strings.")
            if op.type in _DIVISIONS and op.inputs[1].dtype.is_integer:
                # The processor would end the server on some quotients.
                divisor = tf.get_static_value(op.inputs[1])
                if divisor is None or (divisor == 0).any() or (divisor == -1).any():
                    cause = "it divides integers by what may be 0 or -1. Cast them to floats."
                    raise self._refusal(op.name, cause)

    def step_for(self, tensors: list[tf.Tensor], known: set[str]) -> Step:
        """Returns one that computes these from the values that are `known`."""
        feeds = [op.outputs[0].name for op in ancestors(tensors) if f"{op.name}:0" in known]
        feeds = feeds or [min(known)]  # The converter wants one even for a constant.
        names = [tensor.name for tensor in tensors]
        try:
            model = _converted(self._graph_for(names, feeds), feeds, names)
            session = session_of(model)
        except Exception as error:  # Neither library has a base class for its errors.
            words = re.findall(r"[\w./-]+", str(error))
            named = next((word for word in words if self._layer_at(word)), names[0])
            raise self._refusal(named, f"ONNX Runtime cannot run it. {error}") from None
        self.models[file := f"{len(self.models)}.onnx"] = model
        return {
            "kind": "dense",
            "model": file,
            "feeds": [own.name for own in session.get_inputs()],
            "fetches": [own.name for own in session.get_outputs()],
            "results": names,
            "strings": [place for place, own in enumerate(tensors) if own.dtype == tf.string],
        }

    def _layer_at(self, name: str) -> str | None:
        """The ops of an inner function are named after the op that calls it."""
        while name and name not in self._layer_of:
            name = name.rpartition("/")[0]
        return self._layer_of.get(name)

    def _refusal(self, name: str, cause: str) -> ValueError:
        return unservable(self._layer_at(name.partition(":")[0]) or name, cause)

    def _graph_for(self, names: list[str], feeds: list[str]) -> Any:
        if self._frozen is None:
            frozen = internals.with_constants(self._function, lower_control_flow=False)
            self._frozen = frozen.graph.as_graph_def()
            for node in self._frozen.node:  # They only lead to checks and to reads of variables.
                node.input[:] = [own for own in node.input if not own.startswith("^")]
        nodes = [name.partition(":")[0] for name in names + feeds]
        graph = internals.pruned(self._frozen, nodes)
        for node in graph.node:
            if f"{node.name}:0" in feeds:
                node.op, node.input[:] = "Placeholder", []
            for value in node.attr.values():
                self._number_strings(value)
        return graph

    def _number_strings(self, attribute: Any) -> None:
        if attribute.type == tf.string.as_datatype_enum:
            attribute.type = tf.int64.as_datatype_enum
        elif attribute.tensor.dtype == tf.string.as_datatype_enum:
            texts = tf.make_ndarray(attribute.tensor)
            numbers = [self.strings.setdefault(text, len(self.strings)) for text in texts.flat]
            attribute.tensor.CopyFrom(tf.make_tensor_proto(numbers, tf.int64, texts.shape))


def _converted(graph: Any, feeds: list[str], fetches: list[str]) -> bytes:
    import tf2onnx  # It takes a second to import.

    with contextlib.ExitStack() as quiet:  # What it cannot convert, the session reports.
        for log in map(logging.getLogger, ("tf2onnx", "tensorflow")):
            quiet.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        model, _ = tf2onnx.convert.from_graph_def(
            graph, "endpoint", feeds, fetches, _OPSET, custom_op_handlers=HANDLERS
        )
    return model.SerializeToString()

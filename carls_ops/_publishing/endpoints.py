"""Turns a Keras model into the plan of an endpoint. docs/file-format.md defines that."""

import json
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from carls_lite._archive.parts import zipped
from carls_lite._following.endpoint import PLAN, Step
from carls_ops._backends import stock
from carls_ops._base import internals
from carls_ops._base.eager import setting
from carls_ops._keras import key_casts
from carls_ops._publishing.cutting import Cut, CuttingBackend
from carls_ops._publishing.dense import DenseParts, ancestors
from carls_ops._table.table import Table


def convert(model: keras.Model, tables: Mapping[str, Table]) -> bytes:
    """`tables` include the model's, by their names in the archive."""
    if (functional := internals.functional_of(model)) is None:
        raise ValueError(
            f"Model {model.name!r} cannot be served, since its inputs have no names. Call it on a "
            "keras.Input for each, and pass keras.Model(inputs, model(inputs))."
        )
    trace = _Trace(functional, tables)
    outputs = keras.tree.flatten(trace.outputs)
    cuts = _needed(trace.cuts, outputs)
    dense = DenseParts(trace.function, trace.layer_of)
    dense.check([*outputs, *(tensor for cut in cuts for tensor in _arguments_of(cut.step))])

    steps: list[Step] = []
    known = {tensor.name for tensor in trace.inputs}
    sources = set(known)

    def compute(tensors: list[tf.Tensor]) -> None:
        if missing := list({own.name: own for own in tensors if own.name not in known}.values()):
            steps.append(dense.step_for(missing, sources))
            known.update(steps[-1]["results"])

    for step, results in cuts:
        compute(_arguments_of(step))
        steps.append(_named(step) | {"results": _named(results)})
        known.update(steps[-1]["results"])
        sources.update(steps[-1]["results"])
    compute(outputs)
    last = steps[-1] if steps else {"kind": ""}
    plan = {
        "inputs": _specs_of(functional, trace.inputs, steps, _named(outputs), tables),
        "strings": [text.decode("latin-1") for text in dense.strings],
        "steps": steps,
        "outputs": _named(trace.outputs),
        "ends_in_search": last["kind"] == "search" and set(_named(outputs)) <= {*last["results"]},
    }
    # A recommender's endpoint brings its users' history.
    attached = getattr(model, "_attached_files", {})
    return zipped({PLAN: json.dumps(plan).encode(), **dense.models, **attached})


class _Trace:
    """The model's graph, with a placeholder for each result of a table."""

    def __init__(self, model: keras.Model, tables: Mapping[str, Table]) -> None:
        self.cuts: list[Cut] = []
        self.layer_of: dict[str, str] = {}

        def call(*inputs: tf.Tensor) -> list[tf.Tensor]:
            graph = tf.compat.v1.get_default_graph()
            backends: Any = {
                id(own): CuttingBackend(own, name, graph, self.cuts) for name, own in tables.items()
            }
            with setting(stock.copies, backends), internals.noting_layers(self.layer_of):
                found = model(keras.tree.pack_sequence_as(model.input, inputs), training=False)
            self.inputs = list(inputs)
            self.outputs = keras.tree.map_structure(_source_of, found)
            for place, cut in enumerate(self.cuts):
                self.cuts[place] = cut._replace(step=tf.nest.map_structure(_source_of, cut.step))
            # What is returned keeps its name when the variables are made constants.
            return _arguments_of([self.outputs, [cut.step for cut in self.cuts]])

        # Ragged and sparse inputs are padded.
        specs = [tf.TensorSpec([None, *own.shape[1:]], own.dtype) for own in model.inputs]
        self.function = tf.function(call, autograph=False).get_concrete_function(*specs)


def _source_of(value: Any) -> Any:
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        return tf.constant(value.numpy(), value.dtype)
    while isinstance(value, tf.Tensor) and value.op.type in ("Identity", "StopGradient"):
        value = value.op.inputs[0]
    return value


def _arguments_of(step: Any) -> list[tf.Tensor]:
    return [own for own in tf.nest.flatten(step) if isinstance(own, tf.Tensor)]


def _named(structure: Any) -> Any:
    return tf.nest.map_structure(lambda own: own.name if tf.is_tensor(own) else own, structure)


def _needed(cuts: list[Cut], outputs: list[tf.Tensor]) -> list[Cut]:
    ops, needed = set(ancestors(outputs)), []
    for cut in reversed(cuts):
        if any(result.op in ops for result in cut.results):
            ops.update(ancestors(_arguments_of(cut.step)))
            needed.append(cut)
    return needed[::-1]


def _specs_of(
    model: keras.Model,
    tensors: list[tf.Tensor],
    steps: list[Step],
    outputs: list[str],
    tables: Mapping[str, Table],
) -> dict[str, Any]:
    is_dict = isinstance(model.input, dict) and len(model.input) == len(tensors)
    names = sorted(model.input) if is_dict else [own.name for own in model.inputs]
    name_of = {tensor.name: name for tensor, name in zip(tensors, names, strict=True)}
    paddings: dict[str, Any] = dict(zip(name_of, key_casts.paddings_of(model), strict=True))
    weighs, unpooled = {}, {feed for step in steps for feed in step.get("feeds", ())}
    for step in (own for own in steps if own["kind"] == "lookup"):
        if not step["prefix"] and len(step["keys"]) == 1:
            paddings[step["keys"][0]] = tables[step["table"]].padding_key
        if step["weights"] in name_of:
            paddings[step["weights"]] = 0.0
            weighs[step["weights"]] = name_of.get(step["keys"][step["weighted"]])
        unpooled.update(() if step["combiner"] else step["keys"])
    needed = tf.nest.flatten([step | {"filters": None} for step in steps] + [outputs])
    specs = {}
    for given, tensor in zip(model.inputs, tensors, strict=True):
        if (given.ragged or given.sparse) and (tensor.name in unpooled or len(given.shape) > 2):
            raise ValueError(
                f"Input {given.name!r} cannot be served, since it is ragged or sparse. That works "
                "only for one list an example, which is pooled. Make it a padded input."
            )
        padding, layer = paddings[tensor.name], internals.origin_of(given)[0]
        if tensor.dtype == tf.string:
            padding = padding.decode("latin-1") if isinstance(padding, bytes) else ""
        specs[name_of[tensor.name]] = {
            "value": tensor.name,
            "dtype": tensor.dtype.name,
            "shape": tensor.shape.as_list(),
            "padding": padding,
            "weighs": weighs.get(tensor.name),
            # Only of a filter is it known what the model does without it.
            "optional": getattr(layer, "optional", False) and tensor.name not in needed,
        }
    return specs

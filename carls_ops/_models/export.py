"""Exports a model as a SavedModel of stock TensorFlow ops."""

import functools
import inspect
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from carls_lite import _checks
from carls_ops._backends import stock
from carls_ops._backends.resource import Handle
from carls_ops._base import internals
from carls_ops._base.eager import setting
from carls_ops._models.parts import parts_of, tables_in
from carls_ops._models.signatures import Traced, argument_names

Signature = Sequence[Any]
Copies = dict[int, stock.StockBackend]
# Limits the search for a subclassed model's input dtypes.
_MOST_GUESSES = 64


def export(
    model: Any, path: str | os.PathLike[str], *, input_signature: Signature | None = None
) -> None:
    """Writes a SavedModel that serves `model` where this package is not installed.

    It has an endpoint `serve`, and that function as the signatures `serve` and `serving_default`.
    Each other public `tf.function` with an `input_signature` is an endpoint and a signature too.
    The model may call its tables' `lookup`, `top_k`, `neighbors`, `score`, `most_common`, `tags`,
    `biases`, `contains` and `size`. Its searches are exact, whatever `recall` they ask for.

    >>> table = carls.Table(2)
    >>> table.assign(["tea"], [[1, 2]])
    >>> keys = keras.Input([], dtype="string")
    >>> model = keras.Model(keys, carls.layers.DynamicEmbedding(table)(keys))
    >>> carls.export(model, "served")
    >>> served = tf.saved_model.load("served")
    >>> served.serve(["tea", "unknown"]).numpy().tolist()
    [[1.0, 2.0], [0.0, 0.0]]

    Args:
        model: A Keras model, or a `tf.Module` with a method `serve` or `__call__`, or with
            such functions.
        path: The directory to write.
        input_signature: A `tf.TensorSpec`, or a structure of them, for each argument of `serve`. By
            default it is that of the Keras model's inputs, or of the module's `tf.function`.
    """
    if not isinstance(model, keras.Model | tf.Module):
        raise _checks.wrong_type("model", model, "a Keras model or a tf.Module")
    functions = _functions_with_signatures(model)
    copies: Copies = {}
    try:
        traces = {}
        if isinstance(model, keras.Model):
            guesses = _keras_signatures(model) if input_signature is None else [input_signature]
            traces["serve"] = _trace(_at_inference(model), model.call, guesses, copies)
        elif main := _main_function(model, functions, required=input_signature is not None):
            traces["serve"] = _trace_function(main, input_signature, copies)
            functions.pop("serve" if hasattr(model, "serve") else "__call__", None)
        traces |= _trace_others(functions, traces, copies)
        # A ragged input's spec cannot hold its name.
        inputs = tf.nest.flatten(_keras_inputs(model)) if input_signature is None else []
        _save(model, traces, [tensor.name for tensor in inputs], copies, os.fspath(path))
    finally:
        for copy in copies.values():
            copy.release()


def _save(
    model: Any, traces: dict[str, Traced], input_names: list[str], copies: Copies, path: str
) -> None:
    root = tf.Module()
    signatures = {}
    for name, traced in traces.items():
        setattr(root, name, traced.endpoint())
        signatures[name] = traced.signature(input_names if name == "serve" else [])
    if "serve" in signatures:
        signatures.setdefault("serving_default", signatures["serve"])
    variables = [variable for traced in traces.values() for variable in traced.concrete.variables]
    root._state = [*variables, *copies.values(), *_other_resources(model)]
    tf.saved_model.save(root, path, signatures)


def _at_inference(model: keras.Model) -> Callable[..., Any]:
    if not model.built:
        raise ValueError(
            f"Model {model.name!r} has not been built. Call it once before exporting it."
        )
    return functools.partial(model, training=False)


def _functions_with_signatures(model: Any) -> dict[str, Any]:
    names = [name for name in dir(model) if not name.startswith("_") or name == "__call__"]
    # Statically, since a property may raise or do work.
    kind = tf.types.experimental.PolymorphicFunction
    functions = {
        name: getattr(model, name)
        for name in names
        if isinstance(inspect.getattr_static(model, name, None), kind)
    }
    return {name: found for name, found in functions.items() if found.input_signature is not None}


def _main_function(module: tf.Module, functions: dict[str, Any], required: bool) -> Any:
    """Returns what `serve` calls, or `None` if the module has several functions of equal rank."""
    if hasattr(module, "serve"):
        return module.serve
    if callable(module):
        return module.__call__
    if len(functions) == 1:
        return next(iter(functions.values()))
    if required or not functions:
        raise ValueError(f"{type(module).__name__} has no method `serve` or `__call__` to export.")
    return None


def _keras_inputs(model: Any) -> Any:
    if not (isinstance(model, keras.Model) and getattr(model, "inputs", None)):
        return []
    return [model.inputs[0] if isinstance(model, keras.Sequential) else model.input]


def _keras_signatures(model: keras.Model) -> Iterator[Signature]:
    """Yields the signature, or for a subclassed model, which keeps only shapes, guesses at it."""
    if inputs := _keras_inputs(model):
        yield keras.tree.map_structure(_spec_of, inputs)
        return
    shapes: list[Sequence[int | None]] = []

    def place_of(shape: Sequence[int | None]) -> int:
        shapes.append(shape)
        return len(shapes) - 1

    built = internals.built_shapes(model)
    places = [keras.tree.map_shape_structure(place_of, part) for part in built]
    dtypes = ["float32", *sorted({table.key_dtype for table in tables_in(model)})]
    # float32 goes first, since floats never pass for keys but integers may for floats.
    guesses = itertools.product(dtypes, repeat=len(shapes))
    for guess in itertools.islice(guesses, _MOST_GUESSES if shapes else 0):
        specs = [
            tf.TensorSpec([None] * len(shape[:1]) + list(shape[1:]), dtype)
            for shape, dtype in zip(shapes, guess, strict=True)
        ]
        yield keras.tree.map_structure(specs.__getitem__, places)


def _spec_of(tensor: keras.KerasTensor) -> tf.TypeSpec:
    if tensor.ragged:
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype)
    return tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name)


def _trace_others(
    functions: dict[str, Any], traces: dict[str, Traced], copies: Copies
) -> dict[str, Traced]:
    """Leaves out, with a warning, a function that cannot be exported, unless nothing else can."""
    others = {}
    failures = {}
    for name, function in functions.items():
        needed = {key for key, copy in copies.items() if copy.is_filled}
        try:
            if name in traces:
                raise ValueError("The model's own call takes that name.")
            others[name] = _trace_function(function, None, copies)
        except Exception as error:  # The function is the user's, and may raise anything.
            failures[name] = error
            for unneeded in set(copies) - needed:
                copies.pop(unneeded).release()
    for name, failure in failures.items():
        if not (traces or others):
            raise failure
        cause = str(failure).strip().rpartition("\n")[2].strip()
        warnings.warn(f"The export leaves out `{name}`. {cause}", stacklevel=3)
    return others


def _trace_function(function: Any, signature: Signature | None, copies: Copies) -> Traced:
    if signature is None:
        signature = getattr(function, "input_signature", None)
    return _trace(function, function, [] if signature is None else [signature], copies)


def _trace(
    function: Callable[..., Any],
    named_like: Callable[..., Any],
    signatures: Iterable[Signature],
    copies: Copies,
) -> Traced:
    """Traces `function` on the frozen tables, for the first signature that allows it."""

    def serve(*args: Any) -> Any:
        with setting(stock.copies, copies):
            return function(*args)

    failure: Exception = ValueError("The model's inputs are not known. Pass input_signature.")
    for signature in signatures:
        try:
            with _fresh_traces():
                concrete = tf.function(serve, input_signature=signature).get_concrete_function()
        except (TypeError, ValueError) as error:
            failure = error
        else:
            _check_stock(concrete)
            return Traced(concrete, argument_names(named_like, len(signature)), signature)
    raise failure


class _OwnPolicy:
    """Acts as the default variable policy, but equals no other."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tf.saved_model.experimental.VariablePolicy.NONE, name)


def _fresh_traces() -> Any:
    """In this context inner functions are traced anew, and no later call meets those traces.

    A save's variable policy is the one part of a tf.function's cache key that can be set from
    outside without changing what is traced.
    """
    options = tf.saved_model.SaveOptions()
    options.experimental_variable_policy = _OwnPolicy()
    return internals.save_context(options)


def _check_stock(concrete: Any) -> None:
    graph = concrete.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    if ours := sorted({node.op for node in nodes if node.op.startswith("Carls")}):
        raise ValueError(
            f"The model uses {', '.join(ours)} in a function that was already traced or loaded, "
            "which cannot be exported. Call the table from Python code or a tf.function."
        )


def _other_resources(model: Any) -> list[Any]:
    """Returns what a trace may use beside variables, such as a StringLookup's vocabulary."""
    kinds = (tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset)
    return [
        found
        for found in parts_of(model)
        if isinstance(found, kinds) and not isinstance(found, Handle)
    ]

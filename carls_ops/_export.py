"""Exports a model as a SavedModel of stock TensorFlow ops."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.saved_model import save_context

from carls_ops import _checks, _stock
from carls_ops._resource import Handle
from carls_ops._table import tables_in

Signature = Sequence[Any]
# Limits the search for a subclassed model's input dtypes.
_MOST_GUESSES = 64


def export(
    model: Any, path: str | os.PathLike[str], *, input_signature: Signature | None = None
) -> None:
    """Writes a SavedModel that serves `model` where this package is not installed.

    It has an endpoint `serve`, and that function as the signatures `serve` and `serving_default`.
    The model may call its tables' `lookup`, `top_k`, `contains` and `size`.

    >>> table = carls.Table(2)
    >>> table.assign(["tea"], [[1, 2]])
    >>> keys = keras.Input([], dtype="string")
    >>> model = keras.Model(keys, carls.layers.DynamicEmbedding(table)(keys))
    >>> carls.export(model, "served")
    >>> served = tf.saved_model.load("served")
    >>> served.serve(["tea", "unknown"]).numpy().tolist()
    [[1.0, 2.0], [0.0, 0.0]]

    Args:
        model: A Keras model, or a `tf.Module` with a method `serve` or `__call__`.
        path: The directory to write.
        input_signature: A `tf.TensorSpec`, or a structure of them, for each argument. By default it
            is that of the Keras model's inputs, or of the module's `tf.function`.
    """
    if isinstance(model, keras.Model):
        function = _at_inference(model)
        signatures = _keras_signatures(model)
    elif isinstance(model, tf.Module):
        function = _endpoint(model)
        signatures = _function_signatures(function)
    else:
        raise _checks.wrong_type("model", model, "a Keras model or a tf.Module")

    copies: dict[int, _stock.FrozenTable] = {}
    try:
        root = tf.Module()
        root.serve = _trace(
            function, signatures if input_signature is None else [input_signature], copies
        )
        concrete = root.serve.get_concrete_function()
        _check_stock(concrete)
        root.state = [*concrete.variables, *copies.values(), *_other_resources(model)]
        tf.saved_model.save(root, os.fspath(path), {"serve": concrete, "serving_default": concrete})
    finally:
        for copy in copies.values():
            copy.release()


def _at_inference(model: keras.Model) -> Callable[..., Any]:
    if not model.built:
        raise ValueError(
            f"Model {model.name!r} has not been built. Call it once before exporting it."
        )
    return lambda *args: model(*args, training=False)


def _endpoint(module: tf.Module) -> Callable[..., Any]:
    if hasattr(module, "serve"):
        return module.serve
    if callable(module):
        return module.__call__
    raise ValueError(f"{type(module).__name__} has no method `serve` or `__call__` to export.")


def _function_signatures(function: Any) -> Iterator[Signature]:
    if getattr(function, "input_signature", None) is not None:
        yield function.input_signature


def _keras_signatures(model: keras.Model) -> Iterator[Signature]:
    """Yields the signature, or for a subclassed model, which keeps only shapes, guesses at it."""
    if getattr(model, "inputs", None):
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        yield [keras.tree.map_structure(_spec_of, inputs)]
        return
    shapes: list[Sequence[int | None]] = []
    built = list((getattr(model, "_build_shapes_dict", None) or {}).values())
    places = [
        keras.tree.map_shape_structure(lambda shape: _append(shapes, shape), part) for part in built
    ]
    dtypes = ["float32", *sorted({table.key_dtype for table in tables_in(model)})]
    # float32 goes first, since floats never pass for keys but integers may for floats.
    guesses = itertools.product(dtypes, repeat=len(shapes))
    for guess in itertools.islice(guesses, _MOST_GUESSES if shapes else 0):
        specs = [
            tf.TensorSpec([None] * len(shape[:1]) + list(shape[1:]), dtype)
            for shape, dtype in zip(shapes, guess, strict=True)
        ]
        yield keras.tree.map_structure(specs.__getitem__, places)


def _append(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1


def _spec_of(tensor: keras.KerasTensor) -> tf.TypeSpec:
    if tensor.ragged:
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype)
    return tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name)


def _trace(
    function: Callable[..., Any], signatures: Any, copies: dict[int, _stock.FrozenTable]
) -> Any:
    """Returns a `tf.function` on the frozen tables, for the first signature that can be traced."""

    def serve(*args: Any) -> Any:
        with _stock.exporting(copies):
            return function(*args)

    failure: Exception = ValueError("The model's inputs are not known. Pass input_signature.")
    for signature in signatures:
        try:
            with _fresh_traces():
                concrete = tf.function(serve, input_signature=signature).get_concrete_function()
        except (TypeError, ValueError) as error:
            failure = error
        else:
            # A loaded concrete function would take only tensors; this one takes lists too.
            return tf.function(functools.partial(_call, concrete), input_signature=signature)
    raise failure


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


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
    return save_context.save_context(options)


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
        for found in tf.train.TrackableView(model).descendants()
        if isinstance(found, kinds) and not isinstance(found, Handle)
    ]

"""A model's variables and those of its optimizers, by their places in it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from carls_lite._archive.parts import unzipped, zipped
from carls_lite._archive.restoring import MisfitError
from carls_ops._base import internals
from carls_ops._table.table import Table

_OPTIMIZERS, _ENDPOINTS, _LAYERS = "optimizers", "endpoints", "layers.json"
_Found = Iterator[tuple[str, Any]]


def _found_in(part: Any, path: str, seen: set[int]) -> _Found:
    """Yields each variable and each optimizer once. A Keras layer's go by their order."""
    if id(part) in seen or isinstance(part, Table | keras.Metric):
        return
    seen.add(id(part))
    children: dict[Any, Any] = {}
    if isinstance(part, keras.Variable | tf.Variable | keras.Optimizer):
        yield path, part
    elif isinstance(part, keras.Layer):
        children = dict(enumerate(part.variables))
        seen.update(map(id, layers := internals.all_layers(part)))
        for place, layer in enumerate(layers):
            own = vars(layer).items()
            children |= {f"{place}.{name}": held for name, held in own if not name.startswith("_")}
    elif isinstance(part, dict | list | tuple):
        children = dict(part.items() if isinstance(part, dict) else enumerate(part))
    elif isinstance(part, tf.__internal__.tracking.Trackable):
        children = dict(sorted(tf.train.TrackableView.children(part).items()))
    for name, child in children.items():
        yield from _found_in(child, f"{path}/{name}", seen)


class Variables:
    def __init__(self, model: Any, endpoints: Mapping[str, keras.Model]) -> None:
        self._model, self._endpoints = model, endpoints
        # The saved variables that only endpoints use, and that `receive` had no endpoint for.
        self.left_out: dict[str, bytes] = {}

    def _only_in(self, endpoint: str) -> dict[str, Any]:
        seen: set[int] = set()
        list(_found_in(self._model, "", seen))
        found = _found_in(self._endpoints[endpoint], f"{_ENDPOINTS}/{endpoint}", seen)
        return {path: own for path, own in found if not isinstance(own, keras.Optimizer)}

    def _layer_names(self) -> list[str]:
        """Of those with weights. It is "" where Keras made it up, since that varies by run."""
        models = [self._model, *getattr(self._model, "__dict__", {}).values()]
        tops = [own for own in models if isinstance(own, keras.Layer)]
        layers = [own for top in tops for own in internals.all_layers(top) if own.weights]
        return [
            own.name * (re.sub(r"_\d+$|_", "", own.name) != type(own).__name__.lower())
            for own in layers
        ]

    def _split(self) -> tuple[dict[str, Any], list[keras.Optimizer]]:
        found = dict(_found_in(self._model, "weights", set()))
        optimizers = [own for own in found.values() if isinstance(own, keras.Optimizer)]
        weights = {path: own for path, own in found.items() if not isinstance(own, keras.Optimizer)}
        return weights, optimizers

    def read(self, optimizer_state: bool) -> bytes:
        variables, optimizers = self._split()
        for place, optimizer in enumerate(optimizers if optimizer_state else ()):
            variables |= _of_optimizer(place, optimizer)
        for name in self._endpoints:
            variables |= self._only_in(name)
        values = {path: tf.convert_to_tensor(own) for path, own in variables.items()}
        entries = {path: tf.io.serialize_tensor(own).numpy() for path, own in values.items()}
        return zipped(entries | {_LAYERS: json.dumps(self._layer_names()).encode()})

    def is_in_cluster(self) -> bool:
        """Whether workers train them, each at its own pace."""
        values = (getattr(own, "_value", own) for own in self._split()[0].values())
        return any("/job:ps" in getattr(value, "device", "") for value in values)

    def receive(self, data: bytes | None, optimizer_state: bool) -> Callable[[], None]:
        """A `Receiver`."""
        weights, optimizers = self._split()
        if data is None and weights:
            raise MisfitError(
                "That version holds tables alone, but the model also has other weights. To restore "
                "just the tables, pass carls.tables(model)."
            )
        saved = {} if data is None else unzipped(data)
        advice = "Restore into a model that is made and built as the saved one was."
        pairs = _matched(weights, saved, "weights/", advice)
        names, saved_names = self._layer_names(), json.loads(saved.get(_LAYERS, "[]"))
        for name, there in zip(names, saved_names, strict=False):
            if name and name != there and name in saved_names:
                raise MisfitError(f"The version has the layer {name!r} at another place. {advice}")
        self.left_out = {path: saved[path] for path in saved if path.startswith(_ENDPOINTS)}
        for name in self._endpoints:
            start = f"{_ENDPOINTS}/{name}/"
            if paths := [path for path in self.left_out if path.startswith(start)]:
                own = {path: self.left_out.pop(path) for path in paths}
                pairs += _matched(self._only_in(name), own, start, advice)
        for place, optimizer in enumerate(optimizers if optimizer_state else ()):
            pairs += self._match_optimizer(place, optimizer, saved)

        def assign() -> None:
            for variable, value in pairs:
                variable.assign(value)

        return assign

    def _match_optimizer(
        self, place: int, optimizer: keras.Optimizer, saved: dict[str, bytes]
    ) -> list[tuple[Any, tf.Tensor]]:
        start = f"{_OPTIMIZERS}/{place}/"
        if not any(path.startswith(start) for path in saved):
            return []
        has_slots = f"{start}{type(optimizer).__name__}/built/0" in saved
        is_compiled = isinstance(self._model, keras.Model) and self._model.compiled
        if has_slots and not optimizer.built and is_compiled and self._model.optimizer is optimizer:
            with self._model.distribute_strategy.scope():
                optimizer.build(self._model.trainable_variables)
        source = optimizer
        if optimizer.built and f"{start}{type(optimizer).__name__}/new/0" in saved:
            # It was saved before its first step, so it starts as a new one does.
            source = type(optimizer).from_config(optimizer.get_config())
        advice = (
            "Give the model the same optimizer, and call its build(variables) unless it is that of "
            "compile. Freeze layers after the restore. Or open the archive with "
            "optimizer_state=False."
        )
        pairs = _matched(_of_optimizer(place, source), saved, start, advice)
        if source is optimizer:
            return pairs
        for variable, value in pairs:
            variable.assign(value)
        source.build(internals.optimizers_variables(optimizer))
        return list(zip(optimizer.variables, source.variables, strict=True))


def _of_optimizer(place: int, optimizer: keras.Optimizer) -> dict[str, Any]:
    kind = f"{type(optimizer).__name__}/{'built' if optimizer.built else 'new'}"
    return {f"{_OPTIMIZERS}/{place}/{kind}/{n}": own for n, own in enumerate(optimizer.variables)}


def _matched(
    variables: dict[str, Any], saved: dict[str, bytes], start: str, advice: str
) -> list[tuple[Any, tf.Tensor]]:
    """Returns each variable with its value. Those saved must be just the paths with that start."""
    paths = {path for path in saved if path.startswith(start)}
    if paths != variables.keys():
        odd = min(paths ^ variables.keys())
        raise MisfitError(
            f"The version has {len(paths)} variables under {start!r}, and the model has "
            f"{len(variables)}. Only the {'version' if odd in paths else 'model'} has {odd!r}. "
            f"{advice}"
        )
    pairs = []
    for path, variable in variables.items():
        value = tf.constant(tf.make_ndarray(internals.TensorProto.FromString(saved[path])))
        wanted = tf.TensorSpec(variable.shape, variable.dtype)
        if not wanted.is_compatible_with(value):
            raise MisfitError(
                f"The version has {value.dtype.name} of shape {value.shape} for the variable "
                f"{getattr(variable, 'path', path)!r}, which is {wanted.dtype.name} of shape "
                f"{wanted.shape}. {advice}"
            )
        pairs.append((variable, value))
    return pairs

"""The layer that reads the rows of many features at once."""

import math
import urllib.parse
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments import bagging
from carls_ops._arguments.conversions import Arguments
from carls_ops._keras import key_casts
from carls_ops._keras.base import Trains, deserialize_table, register, serialize_table
from carls_ops._keras.padding_mask import mask_of
from carls_ops._models.feature import Feature
from carls_ops._table import pooling
from carls_ops._table.table import Table

Shape = tuple[int | None, ...]
_OPTIONS = ("combiner", "prefix", "cross", "weights")


@register
class FeatureEmbedding(Trains):
    """Turns a dict of inputs into a dict of rows, in one op and one call to each server.

    Inputs that no feature reads are passed over. A step counts and trains the keys of every
    feature, even of one whose rows the model does not use.

    >>> ids = carls.Table(8)
    >>> embed = carls.layers.FeatureEmbedding(
    ...     {
    ...         "user": carls.Feature(ids, prefix="user"),
    ...         "history": carls.Feature(ids, prefix="movie", combiner="mean", weights="stars"),
    ...         "taste": carls.Feature(carls.Table(4), cross=["user", "genres"], combiner="sum"),
    ...     },
    ...     concatenate=True,
    ... )
    >>> embed({"user": tf.constant(["ann"]), "genres": tf.constant([["war", "drama"]]),
    ...        "history": tf.constant([[7, 12]]), "stars": tf.constant([[5.0, 2.0]])}).shape
    TensorShape([1, 20])

    Args:
        features: A `carls.Feature` for each name. It reads the input of that name, or those that
            it crosses.
        concatenate: Returns one matrix, with the features' rows side by side in the dict's order.
            Each must then give one row for each example.
    """

    def __init__(
        self, features: Mapping[str, Feature], *, concatenate: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(features, Mapping):
            raise _checks.wrong_type("features", features, "a dict of carls.Feature by name")
        if not features:
            raise ValueError("features is empty, but must have a carls.Feature.")
        for name, feature in features.items():
            _checks.instance("A name in features", name, str)
            _checks.instance(f"features[{name!r}]", feature, Feature)
        self.concatenate = _checks.flag("concatenate", concatenate)
        # Hidden from Keras's tracking, so that a save has each table in one place.
        self._features = SimpleNamespace(by_name=dict(features))
        # Files know a table by these attributes, of which Keras tries the first in the alphabet
        # first. Those saved before tables went by their features have their places instead.
        for name, table in self._named_tables().items():
            setattr(self, name, table)
        for place, table in enumerate(self.tables):
            object.__setattr__(self, f"table_{place}", table)
        self._add_anchor()

    @property
    def features(self) -> dict[str, Feature]:
        """A copy of the dict of features."""
        return dict(self._features.by_name)

    @property
    def tables(self) -> list[Table]:
        """The features' tables, each once."""
        return list(dict.fromkeys(own.table for own in self.features.values()))

    def _named_tables(self) -> dict[str, Table]:
        by_name = sorted(self._features.by_name.items())
        return {f"feature_{urllib.parse.quote(name, '')}": own.table for name, own in by_name}

    def _lookup_dependency(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        found = super()._lookup_dependency(name, *arguments, **keywords)
        return vars(self).get(name) if found is None and name.startswith("table_") else found

    def call(self, inputs: Mapping[str, Any], training: bool | None = None) -> Any:
        self._check_names(inputs)
        requests = []
        for name, feature in self.features.items():
            requests.append(feature._request(name, inputs))
            if self.concatenate:
                _check_one_row(name, requests[-1].bags)
        rows = pooling.look_up(requests, self._reading(training), self.concatenate)
        if self.concatenate:
            return tf.cast(rows, self.compute_dtype)
        return {
            name: tf.cast(part, self.compute_dtype)
            for name, part in zip(self.features, rows, strict=True)
        }

    def _check_names(self, inputs: Any) -> None:
        if not isinstance(inputs, Mapping):
            raise _checks.wrong_type("inputs", inputs, "a dict by name")
        for name, feature in self.features.items():
            for own in filter(None, [*feature._inputs(name), feature.weights]):
                if own not in inputs:
                    raise ValueError(
                        f"Feature {name!r} reads the input {own!r}, but inputs has only "
                        f"{sorted(inputs)}."
                    )

    def compute_mask(self, inputs: Mapping[str, Any], previous_mask: Any = None) -> Any:
        if self.concatenate:
            return None
        return {name: _mask(name, feature, inputs) for name, feature in self.features.items()}

    def compute_output_spec(self, inputs: Mapping[str, Any], training: bool | None = None) -> Any:
        self._check_names(inputs)
        specs = {}
        for name, feature in self.features.items():
            keys = {own: inputs[own] for own in feature._inputs(name)}
            for part in keys.values():
                key_casts.mark(part, _arguments_for(feature, part).padding_key)
            shape = _leading_shape(feature, {own: part.shape for own, part in keys.items()})
            if self.concatenate and (not shape or any(size != 1 for size in shape[1:])):
                raise _needs_combiner(name, shape)
            # A cross takes sparse inputs for ragged ones.
            lists = (part.ragged or (part.sparse and feature.cross) for part in keys.values())
            specs[name] = keras.KerasTensor(
                (*shape, feature.table.dim),
                self.compute_dtype,
                ragged=len(shape) > 1 and any(lists),
            )
        if not self.concatenate:
            return specs
        shapes = [spec.shape for spec in specs.values()]
        return keras.KerasTensor((shapes[0][0], sum(own[-1] for own in shapes)), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        # A list, since Keras may sort a dict.
        features = [
            {"name": name, "table": self.tables.index(feature.table)}
            | {option: getattr(feature, option) for option in _OPTIONS}
            for name, feature in self.features.items()
        ]
        return {
            **super().get_config(),
            "tables": [serialize_table(table) for table in self.tables],
            "features": features,
            "concatenate": self.concatenate,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FeatureEmbedding":
        options = dict(config)
        tables = [deserialize_table(saved) for saved in options.pop("tables")]
        features = {}
        for saved in options.pop("features"):
            own = {name: keras.saving.deserialize_keras_object(saved[name]) for name in _OPTIONS}
            features[saved["name"]] = Feature(tables[saved["table"]], **own)
        return cls(features, **options)


def _needs_combiner(name: str, shape: Shape) -> ValueError:
    return ValueError(
        f"Feature {name!r} gives rows in the shape {shape}, but concatenate=True needs one for "
        "each example. For keys of shape [batch, keys], give the feature a combiner."
    )


def _check_one_row(name: str, bags: bagging.Bags) -> None:
    """The op checks what is not known yet."""
    if bags.arrange is not bagging.unchanged:
        raise _needs_combiner(name, (None, None))
    for keys, splits, _ in bags.columns if bags.combiner is None else ():
        if splits is not None:
            raise _needs_combiner(name, (None, None))
        if keys.shape.rank == 0 or keys.shape[1:].num_elements() not in (1, None):
            raise _needs_combiner(name, tuple(keys.shape))


def _leading_shape(feature: Feature, shapes: Mapping[str, Shape]) -> Shape:
    """Returns the shape of a feature's rows, less their last axis."""
    for name, shape in shapes.items():
        if not feature.cross:
            bagging.check_pooled_shape(f"inputs[{name!r}]", tf.TensorShape(shape), feature.combiner)
            return shape if feature.combiner is None else shape[:-1]
        bagging.check_crossed_shape(f"inputs[{name!r}]", tf.TensorShape(shape))
    batch = next(iter(shapes.values()))[:1]
    widths = [shape[1] for shape in shapes.values() if len(shape) == 2]
    if feature.combiner is not None or not widths:
        return batch
    return (*batch, None if None in widths else math.prod(filter(None, widths)))


def _arguments_for(feature: Feature, keys: keras.KerasTensor) -> Arguments:
    own = feature.table._args
    return own if (keys.dtype == "string") == (own.key_dtype == tf.string) else own.for_other_type()


def _mask(name: str, feature: Feature, inputs: Mapping[str, Any]) -> Any:
    """Only a sequence of rows has one, and a cross has no order."""
    if feature.cross:
        return None
    keys, pooled = inputs[name], feature.combiner is not None
    if keras.backend.is_keras_tensor(keys):
        arguments = _arguments_for(feature, keys)
    else:
        any_type = bool(feature.prefix)
        arguments, keys = bagging.convert(feature.table._args, name, keys, any_type, pooled)
    return mask_of(arguments, name, keys, pooled) if len(keys.shape) > 1 else None

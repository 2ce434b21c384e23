"""Stands in for a table while an endpoint is traced, and cuts the graph wherever it is used."""

from typing import Any, NamedTuple, NoReturn

import tensorflow as tf

from carls_lite._following.endpoint import Step
from carls_ops._arguments.bagging import Bags, Column
from carls_ops._backends.backend import Backend, Reading, Search
from carls_ops._base import internals
from carls_ops._base.results import TopKResult
from carls_ops._table.table import Table


class Cut(NamedTuple):
    """A step of the plan. It holds tensors where the plan will name values."""

    step: Step
    results: list[tf.Tensor]  # Placeholders.


def unservable(layer: str, cause: str) -> ValueError:
    return ValueError(f"Layer {layer!r} cannot be served: {cause}")


def _refuse(cause: str) -> NoReturn:
    raise unservable(next(internals.calling_layers()).name, cause)


class CuttingBackend(Backend):
    """`name` is the table's in the archive. The backends of one trace share their `cuts`."""

    is_live = False

    def __init__(self, table: Table, name: str, graph: tf.Graph, cuts: list[Cut]) -> None:
        super().__init__(table._args)
        self._name, self._graph, self._cuts = name, graph, cuts

    @property
    def resources(self) -> NoReturn:
        _refuse(f"an endpoint can only look keys up in table {self._name!r}, and search it.")

    def feature_keys(self, bags: Bags) -> NoReturn:
        _refuse(f"{bags.name} crosses lists of keys without a combiner.")

    def lookup(self, keys: tf.Tensor, reading: Reading) -> tf.Tensor:
        if reading.biased:
            _refuse("only the scores of a search can have a table's biases.")
        return self.pool(Bags("keys", [Column(keys, None, self._padding)], None), reading)

    def pool(self, bags: Bags, reading: Reading) -> tf.Tensor:
        if any(column.splits is not None for column in bags.columns):
            _refuse("it makes ragged or sparse keys. Pad them instead.")
        step = {
            "kind": "lookup",
            "keys": [column.keys for column in bags.columns],
            "weights": bags.weights,
            "weighted": bags.weighted_column,
            "combiner": bags.combiner or "",
            "prefix": bags.prefix.decode(),
            "initial_values": bool(reading.initial_values),
        }
        return self._cut(step, bags.static_shape.concatenate([self._dim]), [tf.float32])[0]

    def top_k(self, search: Search) -> TopKResult:
        k, recall = (tf.get_static_value(own) for own in (search.k, search.recall))
        is_padded = all(lists.splits.shape == [0] for lists in search.filters.values())
        if k is None or recall is None or "own" in search.filters or not is_padded:
            _refuse("a search must be top_k, with a constant k and recall, and padded filters.")
        step = {
            "kind": "search",
            "queries": search.inputs,
            "k": int(k),
            "similarity": None if search.similarity.name == "own" else search.similarity.name,
            "recall": float(recall),
            "fallback": "popular" if search.popular else None,
            "filters": {name: lists.keys for name, lists in search.filters.items()},
        }
        shape = search.inputs.shape[:-1].concatenate([int(k)])
        return TopKResult(*self._cut(step, shape, [self._key_dtype, tf.float32]))

    def _cut(self, step: Step, shape: tf.TensorShape, dtypes: list[tf.DType]) -> list[Any]:
        if tf.compat.v1.get_default_graph() is not self._graph:
            _refuse(f"it uses table {self._name!r} inside a loop, a branch or a tf.function.")
        # TensorFlow would not freeze a function with a plain placeholder inside it.
        sizes = [size or 1 for size in shape] if shape.rank else []
        results = [
            tf.raw_ops.PlaceholderWithDefault(input=tf.zeros(sizes, dtype), shape=shape)
            for dtype in dtypes
        ]
        self._cuts.append(Cut(step | {"table": self._name}, results))
        return results

"""Keeps pickles loadable, wherever their classes are defined by now.

Keras's files find a class by its registered name, and a SavedModel names none.
"""

import sys
import types
from typing import Any

from carls_lite._archive.directory import Directory
from carls_lite._credentials import Credentials
from carls_ops import layers
from carls_ops._archive import Archive
from carls_ops._base import results
from carls_ops._models.counter import Counter
from carls_ops._models.feature import Feature
from carls_ops._table.table import Table
from carls_ops.dynamic_embedding_ops import DynamicEmbeddingLookup

# What the pickles of earlier releases look for in each module.
_FORMER_PLACES: dict[str, list[Any]] = {
    "_archive.archive": [Archive],
    "_archive.directory": [Directory],
    "_counter": [Counter],
    "_feature": [Feature],
    "_layers.embedding": [layers.DynamicEmbedding],
    "_layers.features": [layers.FeatureEmbedding],
    "_layers.lookup_by_name": [DynamicEmbeddingLookup],
    "_layers.losses": [layers.SampledSigmoid, layers.SampledSoftmax],
    "_layers.top_k": [layers.TopK],
    "_remote": [Credentials],
    "_results": [
        *(results.MostCommon, results.SampledLogits, results.SampledNegatives),
        *(results.SampleResult, results.Snapshot, results.TopKResult),
    ],
    "_table": [Table, Table._unpickle],
    "_table.losses": [results.SampledLogits],
    "_table.negatives": [results.SampledNegatives],
    "_table.saving": [results.Snapshot],
    "_table.search": [results.SampleResult, results.TopKResult],
}

for _place, _values in _FORMER_PLACES.items():
    _name = f"carls_ops.{_place}"
    _module = sys.modules.setdefault(_name, types.ModuleType(_name))
    for _value in _values:
        setattr(_module, _value.__name__, _value)
        # New pickles and Keras files get the public path, which no move changes.
        if isinstance(_value, type) and _value.__module__.startswith("carls_ops."):
            _is_layer = _value.__name__ in layers.__all__
            _value.__module__ = layers.__name__ if _is_layer else "carls_ops"

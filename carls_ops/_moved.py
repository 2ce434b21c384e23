"""Keeps what users have pickled or saved loadable, wherever its class is defined by now."""

import sys
import types
from typing import Any

from carls_ops import layers
from carls_ops._base import results
from carls_ops._base.remote import Credentials
from carls_ops._carls.lookup import DynamicEmbeddingLookup
from carls_ops._keras.padding_mask import PaddingMask
from carls_ops._models.counter import Counter
from carls_ops._models.feature import Feature
from carls_ops._table import table

# What the pickles and Keras files of earlier releases look for in each module.
_FORMER_PLACES: dict[str, list[Any]] = {
    "_counter": [Counter],
    "_feature": [Feature],
    "_layers.embedding": [layers.DynamicEmbedding],
    "_layers.features": [layers.FeatureEmbedding],
    "_layers.lookup_by_name": [DynamicEmbeddingLookup],
    "_layers.losses": [layers.SampledSigmoid, layers.SampledSoftmax],
    "_layers.padding_mask": [PaddingMask],
    "_layers.top_k": [layers.TopK],
    "_remote": [Credentials],
    "_results": [
        *(results.MostCommon, results.SampledLogits, results.SampledNegatives),
        *(results.SampleResult, results.Snapshot, results.TopKResult),
    ],
    "_table": [table.Table, table._unpickle],
    "_table.losses": [results.SampledLogits],
    "_table.negatives": [results.SampledNegatives],
    "_table.saving": [results.Snapshot],
    "_table.search": [results.SampleResult, results.TopKResult],
}


def _offer(place: str, values: list[Any]) -> None:
    module = sys.modules.setdefault(place, types.ModuleType(place))
    vars(module).update({value.__name__: value for value in values})


for _place, _values in _FORMER_PLACES.items():
    _offer(f"carls_ops.{_place}", _values)

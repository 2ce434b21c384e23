"""What a row holds before it is trained. Each function returns an `EmbeddingInitializer`.

A key's initial value is a pure function of the table's seed and the key. At inference, a key
without a row reads as the initializer's mean.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from carls_lite import _checks
from carls_ops._base.native import kernels
from carls_ops.dynamic_embedding_config_pb2 import EmbeddingInitializer

__all__ = ["constant", "normal", "uniform", "zeros"]


def zeros() -> EmbeddingInitializer:
    """Every row starts at zero."""
    return _checked(zero_initializer={})


def constant(values: Iterable[float]) -> EmbeddingInitializer:
    """Every row starts as `values`, which has one number for each column."""
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise _checks.wrong_type("values", values, "a list with one number for each column")
    return _checked(default_embedding={"value": array.tolist()})


def uniform(low: float = -0.05, high: float = 0.05) -> EmbeddingInitializer:
    """Values are uniform between `low` and `high`. With its defaults, this is a table's default."""
    bounds = {"low": _checks.number("low", low), "high": _checks.number("high", high)}
    return _checked(random_uniform_initializer=bounds)


def normal(mean: float = 0.0, stddev: float = 0.05) -> EmbeddingInitializer:
    """Values are normally distributed."""
    moments = {"mean": _checks.number("mean", mean), "stddev": _checks.number("stddev", stddev)}
    return _checked(random_normal_initializer=moments)


def _checked(**fields: Any) -> EmbeddingInitializer:
    initializer = EmbeddingInitializer(**fields)
    kernels.check_initializer(initializer.SerializeToString())
    return initializer

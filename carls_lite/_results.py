"""The named tuples that a table returns."""

from typing import Any, NamedTuple

import numpy as np

from carls_lite import _frames


class TopKResult(NamedTuple):
    """The best keys and their scores, best first."""

    keys: np.ndarray
    scores: np.ndarray

    def to_pandas(self, index: Any = None, *, as_bytes: bool = False) -> Any:
        """Returns a frame of `query`, `rank` (from 1), `key` and `score`, without the padding.

        Integer keys are int64. `frame["key"].astype("uint64")` turns unsigned ids back.

        Args:
            index: A label for each query. By default they are numbered.
            as_bytes: Leaves string keys as bytes, which those that are not UTF-8 need.
        """
        # The neighbours of ragged keys are ragged tensors, or here arrays of arrays.
        keys, scores = (np.asarray(getattr(part, "flat_values", part)) for part in self)
        if scores.dtype == object:
            keys, scores = (np.concatenate(part.reshape(-1)) for part in self)
        return _frames.of_search(keys, scores, index, as_bytes)


class MostCommon(NamedTuple):
    """The most counted keys and their counts, the most counted first."""

    keys: np.ndarray
    counts: np.ndarray

"""What `fit` has measured."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
import tensorflow as tf

from carls_lite._history import History, Key, Past
from carls_ops._models import baselines, ranks

CUTOFFS = (10, 20)
_MEASURES = {f"{name}@{k}": (name, k) for k in CUTOFFS for name in ("recall", "ndcg")}


@dataclasses.dataclass(repr=False)
class Report:
    """`figures` has a row for the recommender and for each baseline. It is empty on tiny data."""

    summary: str
    figures: pd.DataFrame

    def __repr__(self) -> str:
        if self.figures.empty:
            return f"{self.summary}\nToo few users have two events to measure the recommender."
        own = self.figures.loc["recommender"]
        leads = (self.figures - own).drop(index="recommender")
        verdict = "No baseline did better."
        if len(better := leads[leads.max(axis=1) > 0].idxmax(axis=1)):
            named = ", ".join(f"{name} ({measure})" for name, measure in better.items())
            verdict = f"A baseline did better than the recommender: {named}."
        return (
            f"{self.summary}\n\n{self.figures.to_string(float_format='{:.4f}'.format)}\n\n{verdict}"
        )


def figures(
    best: tuple[np.ndarray, np.ndarray],
    pasts: Sequence[Past],
    wanted: Sequence[list[Key]],
    history: History,
    counts: np.ndarray,
    recent_counts: np.ndarray,
) -> pd.DataFrame:
    """The baselines leave a user's items out if the recommender does."""
    depth, padding = max(CUTOFFS), history.padding
    seen, positives = (_ragged(own, history) for own in ([past.keys for past in pasts], wanted))
    excluded = None if history.settings["repeats"] else seen
    hits = {"recommender": ranks.hits(tf.constant(best[0]), best[1], positives, padding)}
    for name, own in (("popularity", counts), ("recent popularity", recent_counts)):
        popular = _ragged([history.keys_of(np.lexsort([-counts, -own])[:100_000])], history).values
        hits[name] = baselines.hits(popular, positives, excluded, depth, padding)
    repeats = baselines.repeats(seen, popular, depth)
    hits["own repeats"] = baselines.hits(repeats, positives, None, depth, padding)
    means = [
        [float(np.mean(own.measure(*one))) for one in _MEASURES.values()] for own in hits.values()
    ]
    return pd.DataFrame(means, list(hits), list(_MEASURES))


def _ragged(lists: Sequence[list[Key]], history: History) -> tf.RaggedTensor:
    keys = tf.constant(
        [key for own in lists for key in own], tf.int64 if history.has_integers else tf.string
    )
    return tf.RaggedTensor.from_row_lengths(keys, np.array(list(map(len, lists)), np.int64))

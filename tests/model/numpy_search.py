"""Holds a table's searches against brute force on a `NumpyTable`."""

import numpy as np

from model.numpy_losses import Scores, log_softmax
from model.numpy_table import PADDING


def check_top_k(table, queries, similarity, exclude, allow, keys, scores):
    rows = table.values.value
    expected = Scores(queries, rows, similarity).matrix
    for i, eligible in enumerate(_eligible(table, exclude, allow)):
        found, found_scores = _results(eligible, keys[i], scores[i])
        expected[i, found].check(found_scores, "top_k's scores")
        ranking = list(zip(-found_scores, found, strict=True))
        assert ranking == sorted(ranking), "top_k's results are out of order."
        eligible[found] = False
        if eligible.any():
            others = expected[i, eligible]
            assert (others.value - others.error <= found_scores[-1]).all(), "top_k missed a key."
            tied = eligible & (rows == rows[found[-1]]).all(-1)
            assert not tied[: found[-1]].any(), "Of equal rows, top_k took the larger key."


def check_sample(table, queries, exclude, keys, log_probs):
    options = table.scenario
    scores = Scores(queries, table.values.value, options.similarity, options.temperature).matrix
    for i, eligible in enumerate(_eligible(table, exclude)):
        found, found_log_probs = _results(eligible, keys[i], log_probs[i])
        if found.size:
            log_softmax(scores[i], eligible)[found].check(found_log_probs, "sample's log_probs")


def _eligible(table, exclude, allow=None):
    keys = np.arange(len(table.stored))
    allowed = table.stored if allow is None else table.stored & np.isin(keys, allow)
    return [allowed & ~np.isin(keys, own) for own in exclude]


def _results(eligible, keys, scores):
    """Checks that there are as many distinct keys as there can be, and drops the padding."""
    count = min(len(keys), eligible.sum())
    assert eligible[keys[:count]].all(), "A result is not eligible."
    assert len(set(keys[:count])) == count, "A result is repeated."
    assert (keys[count:] == PADDING).all(), "There are too many results."
    assert (scores[count:] == -np.inf).all(), "The padding key has a score."
    return keys[:count], scores[:count]

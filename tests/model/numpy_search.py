"""Holds a table's searches against brute force on a `NumpyTable`."""

import numpy as np

from model.numpy_losses import Scores, log_softmax
from model.numpy_table import PADDING, TAGS


def check_top_k(table, queries, similarity, filters, keys, scores):
    rows = np.c_[table.values.value, table.biases]
    expected = Scores.of_search(table, queries, similarity).matrix
    popular = filters.pop("fallback", "popular")
    for i, eligible in enumerate(_eligible(table, **filters)):
        found, found_scores = _results(eligible, keys[i], scores[i])
        if popular and not queries[i].any():
            assert found.tolist() == most_common(table, eligible)[: len(found)].tolist()
            assert not found_scores.any()
            continue
        expected[i, found].check(found_scores, "top_k's scores")
        ranking = list(zip(-found_scores, found, strict=True))
        assert ranking == sorted(ranking), "top_k's results are out of order."
        eligible[found] = False
        if eligible.any():
            others = expected[i, eligible]
            assert (others.value - others.error <= found_scores[-1]).all(), "top_k missed a key."
            tied = eligible & (rows == rows[found[-1]]).all(-1)
            assert not tied[: found[-1]].any(), "Of equal rows, top_k took the larger key."


def recall_of(table, queries, similarity, filters, keys, scores):
    """Checks all that an approximate search promises of each query, and returns its mean recall."""
    expected, recalls = Scores.of_search(table, queries, similarity).matrix, []
    for i, eligible in enumerate(_eligible(table, **filters)):
        found, found_scores = _results(eligible, keys[i], scores[i])
        expected[i, found].check(found_scores, "top_k's scores")
        assert (np.diff(found_scores) <= 0).all(), "top_k's results are out of order."
        if found.size:
            lowest = (expected.value[i] - expected.error[i])[eligible]
            recalls.append(np.mean(found_scores >= np.partition(lowest, -len(found))[-len(found)]))
    return np.mean(recalls) if recalls else 1.0


def check_sample(table, queries, exclude, keys, log_probs):
    scores = Scores.of_loss(table, queries).matrix
    for i, eligible in enumerate(_eligible(table, exclude)):
        found, found_log_probs = _results(eligible, keys[i], log_probs[i])
        if found.size:
            log_softmax(scores[i], eligible)[found].check(found_log_probs, "sample's log_probs")


def most_common(table, eligible):
    keys = np.flatnonzero(eligible)
    return keys[np.argsort(-table.counts[keys], kind="stable")]


def _eligible(table, exclude, allow=None, deny=(), among=None, **tags):
    keys = np.arange(len(table.stored))
    allowed = table.stored & ~np.isin(keys, deny)
    if allow is not None:
        allowed &= np.isin(keys, allow)
    for name, wanted in tags.items():
        held = table.tags[:, np.isin(TAGS, wanted)]
        allowed &= (held.all(1) if name == "with_tags" else held.any(1)) != (name == "without_tags")
    among = [keys] * len(exclude) if among is None else among
    return [
        allowed & np.isin(keys, own) & ~np.isin(keys, out)
        for own, out in zip(among, exclude, strict=True)
    ]


def _results(eligible, keys, scores):
    """Checks that there are as many distinct keys as there can be, and drops the padding."""
    count = min(len(keys), eligible.sum())
    assert eligible[keys[:count]].all(), "A result is not eligible."
    assert len(set(keys[:count])) == count, "A result is repeated."
    assert (keys[count:] == PADDING).all(), "There are too many results."
    assert (scores[count:] == -np.inf).all(), "The padding key has a score."
    return keys[:count], scores[:count]

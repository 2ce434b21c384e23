"""Learns from held-out events how much popularity, recency and repeats add to a trained score."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carls_lite._history import Key
from carls_lite._reranking import POPULARITY, SIGNS, Candidates
from carls_ops._recommending.columns import TEXT

# An item's counts in these shares of the latest events are the signs of its popularity.
SHARES = (1, 1 / 4, 1 / 16, 1 / 64, 1 / 256)
RECENT = 2
# With these, the table's score stands as it was trained.
NEUTRAL = {"popular_weights": [0.0] * len(SHARES), "weights": [[1.0] + [0.0] * (SIGNS - 1)] * 2}


def of_popularity(
    found: Sequence[Candidates], wanted: Sequence[list[Key]], keys: pa.Array, counts: np.ndarray
) -> list[float]:
    """Returns what each sign adds to a bias."""
    stored = keys.view(pa.large_binary() if keys.type == TEXT else pa.int64())
    numbers = pc.index_in(pa.array([key for own in found for key in own.keys], stored.type), stored)
    signs = np.log1p(counts[numbers.to_numpy()])
    others = np.vstack([own.signs for own in found])
    others[:, POPULARITY] = 0  # The bias is to take all that it can, since the search sees that.
    weights = _fitted(found, wanted, np.hstack([others, signs]))
    # Where the score deserves little weight, dividing by that would let noise decide what is found.
    return (weights[SIGNS:] / max(weights[0], 1)).tolist()


def of_signs(found: Sequence[Candidates], wanted: Sequence[list[Key]]) -> list[float]:
    signs = np.vstack([np.zeros((0, SIGNS)), *(own.signs for own in found)])
    return _fitted(found, wanted, signs).tolist()


def _fitted(
    found: Sequence[Candidates], wanted: Sequence[list[Key]], signs: np.ndarray
) -> np.ndarray:
    """Returns the weights of a softmax over each user's candidates, by Newton's method.

    Few hits leave the score's weight near 1, and the others near 0.
    """
    # A hit weighs what it adds to its user's recall.
    pairs = zip(found, map(set, wanted), strict=True)
    hits = np.array([(key in keys) / len(keys) for own, keys in pairs for key in own.keys])
    sizes = np.array([len(own.keys) for own in found if own.keys], int)
    starts, users = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    weights = start = (identity := np.eye(signs.shape[1]))[0]
    for _ in range(25 if hits.any() else 0):
        logits = signs @ weights
        shares = np.exp(logits - np.maximum.reduceat(logits, starts)[users])
        shares /= np.add.reduceat(shares, starts)[users]
        centred = signs - np.add.reduceat(shares[:, None] * signs, starts)[users]
        curve = centred.T * (np.add.reduceat(hits, starts)[users] * shares) @ centred + identity
        step = np.linalg.solve(curve, hits @ centred - (weights - start))
        weights = weights + step / max(1, np.abs(step).max())
        if np.abs(step).max() < 0.01:
            break
    return weights

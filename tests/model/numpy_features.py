"""The keys that features make, as the file format defines them, and batches that hold them."""

import itertools
import re
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from model.numpy_table import PADDING

IDS, WORDS = [7, -(2**40)], [b"tea", b"a|b:\\"]
# A prefix and its parts. An id and a word share the first prefix.
RECIPES = [
    *((b"p:", part) for part in IDS + WORDS),
    *((b"x", *parts) for parts in itertools.product(IDS, WORDS)),
]


def made_key(key_dtype, prefix, *parts):
    if key_dtype == "string":
        texts = [part if isinstance(part, bytes) else b"%d" % part for part in parts]
        return _escaped(prefix) + b":" + b"|".join(map(_escaped, texts) if parts[1:] else texts)
    key = _fingerprint(prefix)
    for part in parts:
        label = _fingerprint(part) if isinstance(part, bytes) else part % 2**64
        key = _mix(_mix((key + 0x9E3779B97F4A7C15) % 2**64) ^ label)
    return key - 2**64 * (key >= 2**63)


def _escaped(text):
    return re.sub(rb"[\\:|]", rb"\\\g<0>", text)


def _fingerprint(text):
    return int(tf.bitcast(tf.fingerprint([text]), tf.uint64)[0])


def _mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


class Read(NamedTuple):
    """The options of a `Feature`, and the model's keys that it must read, `[B, L]`."""

    options: dict
    keys: np.ndarray


def drawn(data, keys, weights):
    """Returns the inputs of a layer, and a `Read` for each feature."""
    size, width = weights.shape
    ids, words = (
        np.where(data.rng.random(shape) < 0.2, PADDING, data.rng.integers(2, size=shape))
        for shape in [(size, 1), (size, width)]
    )
    own = data.keys(size, width)
    padding = {"int64": -1, "string": b"", data.scenario.key_dtype: keys.padding_of(data.scenario)}
    inputs = {
        "own": keys.tensor(own),
        "ragged": keys.ragged(own),
        "id": tf.constant(np.array([*IDS, padding["int64"]])[ids[:, 0]]),
        "words": tf.constant(np.array([*WORDS, padding["string"]], object)[words]),
        "weights": tf.constant(weights),
    }

    def made(places, *parts):
        return np.where(
            np.min(np.broadcast_arrays(*parts), 0) == PADDING, PADDING, keys.made[places]
        )

    def pooled(weighted=True):
        name = "weights" if weighted and data.chance(0.5) else None
        return {"combiner": data.choice(["sum", "mean", "sqrtn"]), "weights": name}

    cross = {"prefix": "x", "cross": ["id", "words"]}
    reads = {
        "own": Read(pooled(), own),
        "ragged": Read(pooled(weighted=False), own),
        "id": Read({"prefix": "p:"}, made(ids, ids)),
        "words": Read({"prefix": "p:", **pooled()}, made(2 + words, words)),
        "pairs": Read({**cross, **pooled()}, made(4 + 2 * ids + words, ids, words)),
    }
    names = data.rng.permutation(list(reads))[: data.choice([1, 3, 5])]
    return inputs, {name: reads[name] for name in names.tolist()}

"""Exact search on rows that are hard to code, beside Gaussian rows and a plain float32 scan."""

from collections.abc import Callable
from functools import partial

import faiss
import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness

ROWS = 2**18
DIM = 128
K = 100

# What each makes of Gaussian rows, and the similarity that it is searched by.
KINDS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
    "one huge dimension": (lambda rows: rows * np.where(np.arange(DIM) == 3, 1000, 1), "dot"),
    "a common offset": (lambda rows: rows + 100, "dot"),
    "a common offset, cosine": (lambda rows: rows + 100, "cosine"),
    "near duplicates": (lambda rows: rows[0] + 1e-4 * rows, "dot"),
    "near duplicates, cosine": (lambda rows: rows[0] + 1e-4 * rows, "cosine"),
    "equal rows": (lambda rows: rows[0] + 0 * rows, "dot"),
    "rows of zeros": (lambda rows: 0 * rows, "dot"),
    "rows of zeros, cosine": (lambda rows: 0 * rows, "cosine"),
    "rows of 1e-15, cosine": (lambda rows: 1e-15 * rows, "cosine"),
    "rows of 1e18, cosine": (lambda rows: 1e18 * rows, "cosine"),
    "denormal rows": (lambda rows: 1e-40 * rows, "dot"),
}


def _search(
    table: carls.Table, inputs: list[np.ndarray], **options: object
) -> Callable[[int], object]:
    return harness.on_batches(partial(table.top_k, k=K, **options), [[batch] for batch in inputs])


def _inputs(queries: int) -> list[np.ndarray]:
    random = np.random.default_rng(1)
    return [harness.gaussian(random, queries, DIM) for _ in range(harness.BATCHES)]


def _race(kind: str, queries: int, beside_scan: bool) -> harness.Race:
    change, similarity = KINDS[kind]
    rows, inputs = harness.gaussian(np.random.default_rng(0), ROWS, DIM), _inputs(queries)
    ours = _search(harness.table_of(np.float32(change(rows))), inputs, similarity=similarity)
    if not beside_scan:
        plain = _search(harness.table_of(rows), inputs, similarity=similarity)
        return harness.Race(ours, {"Gaussian rows": plain})
    index, matrix = faiss.IndexFlatIP(DIM), tf.Variable(rows)
    index.add(rows)
    stock = harness.on_batches(
        lambda batch: tf.math.top_k(tf.matmul(batch, matrix, transpose_b=True), K),
        [[batch] for batch in inputs],
    )
    scans = {
        "matmul + top_k": stock,
        "Faiss IndexFlatIP": lambda number: index.search(inputs[number % len(inputs)], K),
    }
    return harness.Race(ours, scans)


def _most_allowed(by_tag: bool) -> harness.Race:
    table = harness.table_of(harness.gaussian(np.random.default_rng(0), 10**6, DIM))
    keys, inputs = harness.keys_of(np.arange(900_000)), _inputs(16)
    plain = _search(table, inputs)
    if by_tag:
        table.tag(keys, "most")
        return harness.Race(_search(table, inputs, with_tags="most"), {"no filter": plain})
    both = {"no filter, and contains": lambda number: (plain(number), table.contains(keys))}
    return harness.Race(_search(table, inputs, allow=keys), both)


RACES = {
    f"{kind}, {queries} queries": partial(_race, kind, queries, number >= 3)
    for number, kind in enumerate(KINDS)
    for queries in (1, 16, 256)
} | {
    "allow, with 900,000 keys of a million": partial(_most_allowed, False),
    "a tag on those keys": partial(_most_allowed, True),
}

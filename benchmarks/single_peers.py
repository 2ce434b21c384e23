"""Serves timings of one index to single.py. It runs in an environment without TensorFlow."""

import bisect
import importlib
import json
import math
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

# Takes k, an effort that raises the recall, and one query as a matrix. Returns the rows found.
Search = Callable[[int, int, np.ndarray], Any]
EFFORTS = sorted({round(1.1**power) for power in range(90)})


def scann_searches(rows: np.ndarray, cosine: bool) -> dict[str, Search]:
    scann = importlib.import_module("scann")
    leaves = round(1.3 * math.sqrt(len(rows)))
    builder = scann.scann_ops_pybind.builder(rows, 10, "dot_product")
    builder.set_n_training_threads(len(os.sched_getaffinity(0)))
    builder.tree(leaves, 50, 250_000, spherical=cosine, quantize_centroids=True)
    index = builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(100).build()

    def search(depth: int, k: int, effort: int, query: np.ndarray) -> Any:
        return index.search(query[0], k, depth * k, min(effort, leaves))[0]

    return {f"rescoring {depth} k": partial(search, depth) for depth in (3, 6, 12, 25, 60)}


def ivf_searches(rows: np.ndarray, cosine: bool) -> dict[str, Search]:
    def search(index: Any, k: int, effort: int, query: np.ndarray) -> Any:
        return index.search(query, k, effort)[0]

    searches: dict[str, Search] = {}
    for factor in (1, 4):
        cells = round(factor * math.sqrt(len(rows)))
        index = importlib.import_module("rabitqlib").IvfIndex(
            rows.shape[1], cells, nbits=32, metric="cosine" if cosine else "ip", seed=0
        )
        index.add(rows)
        searches[f"{cells} cells"] = partial(search, index)
    return searches


def graph_searches(rows: np.ndarray, cosine: bool) -> dict[str, Search]:
    index = importlib.import_module("rabitqlib").SymqgIndex(
        rows.shape[1], metric="cosine" if cosine else "ip", seed=0
    )
    index.add(rows)
    return {"degree 32": lambda k, effort, query: index.search(query, k, effort)[0]}


BUILDERS = {"ScaNN": scann_searches, "IVF-RaBitQ": ivf_searches, "SymphonyQG": graph_searches}


def measure(
    search: Callable[[np.ndarray], Any], queries: np.ndarray, exact: np.ndarray
) -> tuple[float, list[float]]:
    """Returns the recall, and each query's seconds."""
    found, seconds = [], []
    for query in queries[:, None]:
        start = time.perf_counter()
        found.append(search(query))
        seconds.append(time.perf_counter() - start)
    hits = sum(len({*own} & {*np.ravel(got)}) for own, got in zip(exact, found, strict=True))
    return hits / exact.size, seconds


def fastest(
    searches: dict[str, Search], queries: np.ndarray, exact: np.ndarray, target: float
) -> Callable[[np.ndarray], Any]:
    """Returns the quickest setting that reaches the target, or else the one that comes nearest."""
    k, tried = exact.shape[1], {}

    def is_enough(name: str, effort: int) -> bool:
        recall, seconds = measure(partial(searches[name], k, effort), queries, exact)
        best = min(tried.values(), default=(0, math.inf))
        tried[name, effort] = max(target - recall, 0), sum(seconds)
        return recall >= target or (best[0] == 0 and sum(seconds) > 1.2 * best[1])

    for name in reversed(searches):
        # From below, since high efforts are slow to try.
        end = next((n for n in range(8, len(EFFORTS), 8) if is_enough(name, EFFORTS[n])), 0)
        bisect.bisect_left(EFFORTS, True, max(end - 8, 0), end, key=partial(is_enough, name))
    name, effort = min(tried, key=tried.__getitem__)
    return partial(searches[name], k, effort)


def main() -> None:
    data = dict(np.load(sys.argv[2]))
    start = time.perf_counter()
    searches = BUILDERS[sys.argv[1]](data["rows"], bool(data["cosine"]))
    print(time.perf_counter() - start, flush=True)
    chosen = {}
    for line in sys.stdin:
        k, target = json.loads(line)
        task = data["queries"], data["exact"][:, :k]
        if (k, target) not in chosen:
            chosen[k, target] = fastest(searches, *task, target)
        print(json.dumps(measure(chosen[k, target], *task)), flush=True)


if __name__ == "__main__":
    main()

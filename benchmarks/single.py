"""One query at a time, as a recommender is served, beside ScaNN and RaBitQ's two indexes."""

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import carls_lite
from benchmarks import harness, single_peers
from benchmarks.approximate import TARGETS
from benchmarks.real_tables import Subject

DEPTHS = (10, 100)
# SymphonyQG takes too long to build more.
MOST_GRAPH_ROWS = 500_000
TURNS = 3

# Takes k and the target. Returns the recall, and each query's seconds.
Contender = Callable[[int, float], tuple[float, list[float]]]


def _race(contenders: Mapping[str, Contender], k: int, target: float) -> dict[str, Any]:
    """A peer gets its best turn. Ours are averaged, since audits come now and then."""
    for search in contenders.values():
        search(k, target)
    turns = [{name: search(k, target) for name, search in contenders.items()} for _ in range(TURNS)]
    results = {}
    for name in contenders:
        own = [turn[name] for turn in turns]
        if name != harness.OURS:
            own = [min(own, key=lambda turn: sum(turn[1]))]
        recalls, seconds = zip(*own, strict=True)
        results[name] = {
            "recall": np.mean(recalls),
            "is_enough": bool(np.mean(recalls) >= target),
            "mean_us": 1e6 * np.mean(seconds),
            "p99_us": 1e6 * np.percentile(seconds, 99),
        }
    return results


def run(subject: Subject, every: int, pythons: Mapping[str, Path], folder: Path) -> dict[str, Any]:
    """Searches every so many of the table's rows."""
    rows = subject.table.to_tensors()[1].numpy()[::every]
    table = carls_lite.Table(rows.shape[1], key_dtype="int64")
    table.assign(np.arange(len(rows)), rows)
    top_k = partial(table.top_k, similarity=subject.similarity)
    queries, cosine = subject.queries, subject.similarity == "cosine"
    start = time.perf_counter()
    table.build_index(similarity=subject.similarity)
    builds = {harness.OURS: time.perf_counter() - start}
    exact = top_k(queries, max(DEPTHS)).keys
    if cosine:
        rows, queries = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (rows, queries))
    np.savez(data := folder / "peer.npz", rows=rows, queries=queries, exact=exact, cosine=cosine)

    def ours(k: int, target: float) -> tuple[float, list[float]]:
        return single_peers.measure(
            lambda query: top_k(query, k, recall=target).keys, queries, exact[:, :k]
        )

    results: dict[str, Any] = {"rows": len(rows), "build_seconds": builds, "races": {}}
    contenders: dict[str, Contender] = {harness.OURS: ours}
    with contextlib.ExitStack() as stack:
        for name, python in pythons.items():
            if name != "SymphonyQG" or len(rows) <= MOST_GRAPH_ROWS:
                peer = harness.index_peer(python, "single_peers.py", name, data)
                builds[name], contenders[name] = stack.enter_context(peer)
        data.unlink()
        print(f"{len(rows):,} rows; builds:", *(f"{n} {s:.1f} s" for n, s in builds.items()))
        for k, target in itertools.product(DEPTHS, TARGETS):
            race = results["races"][f"top {k}, recall {target}"] = _race(contenders, k, target)
            print(f"top {k}, recall {target}")
            for name, own in race.items():
                print(
                    f"  {name:12}{own['mean_us']:8.0f} µs, p99 {own['p99_us']:6.0f}, at "
                    f"{own['recall']:.3f}{own['mean_us'] / race[harness.OURS]['mean_us']:7.2f}x",
                    flush=True,
                )
    return results

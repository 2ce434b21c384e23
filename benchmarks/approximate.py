"""Recall against speed on real tables, beside ScaNN and Faiss."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
import tensorflow as tf

from benchmarks import harness
from benchmarks.real_tables import Subject

TARGETS = (0.95, 0.99)
OUR_RECALLS = (0.8, 0.9, 0.95, 0.99, 1.0)
# A peer's settings: the thousandths of its leaves to search, and the multiples of k to rescore.
SHARES = (3, 5, 8, 12, 17, 25, 35, 50, 70, 100, 150, 220, 320, 500, 750)
DEPTHS = (3, 6, 10, 18, 30, 60)

# Answers all queries, and returns the seconds and the rows found.
Search = Callable[[], tuple[float, Any]]
# The same, for some leaves and a depth of rescoring.
Peer = Callable[[int, int], tuple[float, Any]]


class Point(NamedTuple):
    recall: float
    speed: float  # Queries a second.
    setting: Sequence[float]


def recall_of(found: Any, exact: np.ndarray) -> float:
    return statistics.mean(
        np.isin(own, ours).mean() for own, ours in zip(exact, found, strict=True)
    )


def our_search(subject: Subject, recall: float, **filters: Any) -> Search:
    top_k = partial(
        subject.table.top_k, k=subject.k, similarity=subject.similarity, recall=recall, **filters
    )
    batch = tf.constant(subject.queries)

    def search() -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        found = top_k(batch).keys
        return time.perf_counter() - start, harness.ids_of(found)

    return search


def _faiss(rows: np.ndarray, queries: np.ndarray, k: int, leaves: int) -> tuple[float, Peer]:
    start = time.perf_counter()
    recipe = f"IVF{leaves},PQ{rows.shape[1] // 2}x4fsr,RFlat"
    index = faiss.index_factory(rows.shape[1], recipe, faiss.METRIC_INNER_PRODUCT)
    index.train(rows[np.random.default_rng(0).choice(len(rows), 50 * leaves, replace=False)])
    index.add(rows)

    def search(probes: int, depth: int) -> tuple[float, np.ndarray]:
        faiss.extract_index_ivf(index).nprobe, index.k_factor = probes, depth / k
        begin = time.perf_counter()
        found = index.search(queries, k)[1]
        return time.perf_counter() - begin, found

    return time.perf_counter() - start, search


def _sweep(peer: Peer, leaves: int, exact: np.ndarray) -> list[Point]:
    """Tries the settings, but none that is sure to be slower than one with no less recall."""
    points: list[Point] = []
    for depth in DEPTHS:
        before = 0.0
        for share in SHARES:
            setting = max(1, leaves * share // 1000), depth * exact.shape[1]
            seconds, found = peer(*setting)
            points.append(point := Point(recall_of(found, exact), len(exact) / seconds, setting))
            enough = [other.speed for other in points if other.recall >= max(TARGETS)]
            if point.speed <= max(enough, default=300) or 0 < point.recall - before < 0.001:
                break
            before = point.recall
    return points


def _in_turns(searches: dict[str, Search], exact: np.ndarray, rounds: int) -> dict[str, Point]:
    runs = [{name: search() for name, search in searches.items()} for _ in range(rounds)]
    # By the mean, since ours spends some searches on its audits.
    return {
        name: Point(
            statistics.mean(recall_of(run[name][1], exact) for run in runs),
            len(exact) / statistics.mean(run[name][0] for run in runs),
            (),
        )
        for name in searches
    }


def run(subject: Subject, scann_python: Path, directory: Path) -> dict[str, Any]:
    start = time.perf_counter()
    subject.table.build_index(similarity=subject.similarity)
    # These make the audits by which it learns how far to look.
    warming = [our_search(subject, 0.95)()[0] for _ in range(3)]
    results: dict[str, Any] = {"build_seconds": {harness.OURS: time.perf_counter() - start}}
    print(f"Our first three batches took {', '.join(f'{own:.2f}' for own in warming)} s.")
    exact = our_search(subject, 1.0)()[1]
    stats = subject.table.stats()
    results |= {"rows": stats["rows"], "index_bytes_a_row": stats["index_bytes"] / stats["rows"]}

    keys, rows = subject.table.to_tensors()
    ids, rows = harness.ids_of(keys), rows.numpy()
    queries = subject.queries.copy()
    if is_cosine := subject.similarity == "cosine":
        faiss.normalize_L2(rows)
        faiss.normalize_L2(queries)
    own = np.sort(queries[:20] @ rows.T, 1)[:, : -subject.k - 1 : -1]
    found = subject.table.top_k(queries[:20], subject.k, similarity=subject.similarity)
    np.testing.assert_allclose(found.scores, own, rtol=1e-4, atol=1e-5)
    leaves = 2000 if len(rows) > 10**6 else 500
    data = directory / "peer.npz"
    np.savez(data, rows=rows, queries=queries, k=subject.k, leaves=leaves, spherical=is_cosine)

    def by_key(peer: Peer) -> Peer:
        def search(*setting: Any) -> tuple[float, list[np.ndarray]]:
            seconds, found = peer(*setting)
            return seconds, [ids[own] for own in found]

        return search

    results["build_seconds"]["Faiss"], peer = _faiss(rows, queries, subject.k, leaves)
    curves = results["curves"] = {"Faiss": _sweep(by_key(peer), leaves, exact)}
    with harness.index_peer(scann_python, "scann_peer.py", data) as (seconds, peer):
        results["build_seconds"]["ScaNN"] = seconds
        data.unlink()
        curves["ScaNN"] = _sweep(by_key(peer), leaves, exact)
        ours = {str(recall): our_search(subject, recall) for recall in OUR_RECALLS}
        curves[harness.OURS] = list(_in_turns(ours, exact, 3).values())
        results["ratios"] = []
        for target in TARGETS:
            reaching = [point for point in curves["ScaNN"] if point.recall >= target]
            best = max(reaching, key=lambda point: point.speed, default=max(curves["ScaNN"]))
            searches = {
                harness.OURS: our_search(subject, target),
                "ScaNN": partial(by_key(peer), *best.setting),
            }
            if target == TARGETS[0]:
                searches["exact"] = ours["1.0"]
            race = _in_turns(searches, exact, 5)
            name = f"recall {target}"
            results["ratios"].append(race[harness.OURS].speed / race["ScaNN"].speed)
            results[name] = race | {"setting": best.setting}
            print(f"{name}; ScaNN with {best.setting[0]} leaves, rescoring {best.setting[1]}")
            for contender, point in race.items():
                ratio = point.speed / race["ScaNN"].speed
                print(f"  {contender:12}{point.speed:8.0f}/s at {point.recall:.3f}{ratio:7.2f}x")
    print(
        {name: results[name] for name in ("rows", "index_bytes_a_row", "build_seconds")}, flush=True
    )
    return results

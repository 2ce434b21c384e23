"""Time and extra memory when one size of a job is ten times the usual."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness, training

DIM = 32
ROWS = 200_000
Job = Callable[[], object]


def _values(count: int, dim: int = DIM) -> np.ndarray:
    return harness.gaussian(np.random.default_rng(0), count, dim)


def _keys(*shape: int) -> tf.Tensor:
    return harness.keys_of(np.random.default_rng(0).integers(ROWS, size=shape))


def _step(
    batch: int = 1024, slots: int = 1024, positives: int = 1, dim: int = DIM, shared: bool = True
) -> Job:
    table = harness.table_of(_values(ROWS, dim))
    step = tf.function(training.our_step(table, slots, carls.samplers.frequency(shared=shared)))
    return partial(step, _keys(batch, positives), tf.constant(_values(batch, dim)))


def _search(rows: int = ROWS, queries: int = 64, k: int = 100, excluded: int = 1) -> Job:
    table = harness.table_of(_values(rows))
    return partial(table.top_k, tf.constant(_values(queries)), k, exclude=_keys(queries, excluded))


def _add(rows: int, length: int = 0) -> Job:
    keys = harness.keys_of(np.arange(rows)) + "k" * length
    return lambda: carls.Table(DIM).add(keys)


def _on_rows(action: Callable[[carls.Table], object], rows: int) -> Job:
    return partial(action, harness.table_of(_values(rows)))


def _jobs(directory: Path) -> dict[str, tuple[Callable[[int], Job], int]]:
    """For each job, how to make it at a size, and its usual size."""
    inputs, labels = tf.constant(_values(64)), _keys(64)

    def save_and_load(table: carls.Table) -> None:
        table.save(directory / "table")
        carls.Table.load(directory / "table")

    def vector_file(table: carls.Table) -> None:
        table.save_word2vec(directory / "vectors")
        carls.Table.load_word2vec(directory / "vectors")

    return {
        "add, by rows": (_add, ROWS),
        "add, by key length": (partial(_add, 20_000), 1000),
        "lookup, by keys": (
            lambda size: partial(harness.table_of(_values(ROWS)).lookup, _keys(size)),
            65536,
        ),
        "shared step, by batch": (lambda size: _step(batch=size), 1024),
        "shared step, by slots": (lambda size: _step(slots=size), 1024),
        "shared step, by positives": (lambda size: _step(positives=size), 10),
        "shared step, by dim": (lambda size: _step(dim=size), 64),
        "per-example step, by batch": (lambda size: _step(size, 64, shared=False), 1024),
        "per-example step, by slots": (lambda size: _step(slots=size, shared=False), 64),
        "top_k, by rows": (lambda size: _search(rows=size), ROWS),
        "top_k, by queries": (lambda size: _search(queries=size), 64),
        "top_k, by k": (lambda size: _search(k=size), 100),
        "top_k, by exclusions": (lambda size: _search(excluded=size), 1000),
        "sample, by rows": (partial(_on_rows, lambda table: table.sample(inputs, 10)), ROWS),
        "exact loss, by rows": (
            partial(_on_rows, lambda table: table.softmax_loss(labels, inputs)),
            ROWS,
        ),
        "save and load, by rows": (partial(_on_rows, save_and_load), ROWS),
        "vector file, by rows": (partial(_on_rows, vector_file), 5_000),
    }


def _measure(job: Job) -> tuple[float, float]:
    """Returns the median milliseconds, and the most megabytes above those held before."""
    harness.release_and_reset_peak()
    before = harness.memory("VmRSS")
    times = []
    for _ in range(6):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:]), (harness.memory("VmHWM") - before) / 1e6


def run(only: str) -> dict[str, Any]:
    print(f"{'':30}{'ms':>8}{'at 10x':>9}{'ratio':>7}{'MB':>8}{'at 10x':>8}")
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        for name, (make, size) in _jobs(Path(directory)).items():
            if only not in name:
                continue
            (ms, mb), (ms10, mb10) = (_measure(make(size * factor)) for factor in (1, 10))
            results[name] = {"ms": [ms, ms10], "extra_mb": [mb, mb10]}
            print(f"{name:30}{ms:8.1f}{ms10:9.1f}{ms10 / ms:7.1f}{mb:8.1f}{mb10:8.1f}", flush=True)
    return results

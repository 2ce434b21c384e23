"""Memory and step time as a table grows from nothing to ten million rows."""

import itertools
import time
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness, training

DIM = 32
SMALL, LARGE = 1_000_000, 10_000_000


def run(seconds: float) -> dict[str, Any]:
    large, results = _grow(LARGE)
    small, _ = _grow(SMALL)
    print(
        f"slowest of the steps that added {LARGE:,} rows: {results['slowest_ms']:.1f} ms "
        f"(median {results['median_ms']:.1f})"
    )
    print(
        f"bytes a row beyond values, slots and key bytes: {results['overhead']:.1f} "
        f"(most on the way: {results['most_overhead']:.1f})"
    )
    stock = _stock_overhead()
    print(
        f"the same for tf.lookup's MutableHashTable: {stock:.1f}, "
        f"{stock / results['overhead']:.1f}x ours"
    )
    print(f"{'step':28}{'1M rows, ms':>14}{'10M rows, ms':>14}{'ratio':>8}")
    kinds = [carls.samplers.uniform, carls.samplers.log_uniform, carls.samplers.frequency]
    for kind, shared, unique in itertools.product(kinds, [True, False], [False, True]):
        name = f"{kind.__name__}, {'shared' if shared else 'own'}{', unique' * unique}"
        steps = [
            _step(table, 1025 if shared else 64, kind(shared=shared, unique=unique))
            for table in (small, large)
        ]
        result = harness.run(harness.Race(steps[0], {"large": steps[1]}), seconds)
        print(
            f"{name:28}{result.ours:14.2f}{result.peers['large']:14.2f}{result.ratio:8.2f}",
            flush=True,
        )
        results[name] = result.ratio
    return {**results, "stock_overhead": stock}


def _step(table: carls.Table, slots: int, sampler: Any) -> Any:
    batches = training.workload_batches(len(table), DIM)
    return harness.on_batches(training.our_step(table, slots, sampler), batches)


def _overhead(resident_before: int, rows: int, floats: int) -> float:
    key_bytes = len("item:") + np.mean(np.char.str_len(np.arange(0, rows, 97).astype(str)))
    return (harness.memory("VmRSS") - resident_before) / rows - 4 * floats - key_bytes


def _grow(rows: int) -> tuple[carls.Table, dict[str, float]]:
    """Trains with the default sampler on positives that are all new."""
    table = carls.Table(DIM)
    step = tf.function(training.our_step(table, 256, None))
    inputs = tf.constant(harness.gaussian(np.random.default_rng(0), 4000, DIM))
    times, overheads = [], []
    for start in range(0, rows, len(inputs)):
        keys = harness.keys_of(np.arange(start, start + len(inputs)))
        begun = time.perf_counter()
        step(keys, inputs)
        if start == 0:  # This step traced the function.
            resident = harness.memory("VmRSS")
            continue
        times.append(1000 * (time.perf_counter() - begun))
        if len(table) % SMALL == 0:
            overheads.append(_overhead(resident, len(table), 2 * DIM))
    assert len(table) == rows
    return table, {
        "slowest_ms": max(times),
        "median_ms": float(np.median(times)),
        "overhead": overheads[-1],
        "most_overhead": max(overheads),
    }


def _stock_overhead() -> float:
    resident = harness.memory("VmRSS")
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, tf.zeros(DIM))
    for ids in np.split(np.arange(LARGE), 1000):
        table.insert(harness.keys_of(ids), tf.ones([len(ids), DIM]))
    return _overhead(resident, LARGE, DIM)

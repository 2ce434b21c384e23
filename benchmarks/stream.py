"""Memory and step time while 50 million distinct keys pass through a table of one million rows."""

import time
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness, training

DIM = 32
MAX_SIZE = 1_000_000
KEYS = 50_000_000
BATCH = 10_000
PERIODS = 10


def run() -> dict[str, Any]:
    """A table that gets the same million keys over and over takes turns, and shows the drift."""
    bounded, steady = (carls.Table(DIM, max_size=MAX_SIZE) for _ in range(2))
    bounded_step, steady_step = (
        tf.function(training.our_step(table, 64, None)) for table in (bounded, steady)
    )
    inputs = tf.constant(harness.gaussian(np.random.default_rng(0), BATCH, DIM))

    def timed(step: Any, start: int) -> float:
        keys = harness.keys_of(np.arange(start, start + BATCH))
        begun = time.perf_counter()
        step(keys, inputs)
        return 1000 * (time.perf_counter() - begun)

    for start in range(0, MAX_SIZE, BATCH):
        timed(steady_step, start)
    resident = harness.memory("VmRSS")
    timed(bounded_step, KEYS)  # Traces it.
    print(
        f"{'keys so far':>12}{'memory, MB':>12}{'median, ms':>12}{'slowest':>10}{'of steady':>11}"
    )
    results = {}
    for period in np.split(np.arange(0, KEYS, BATCH), PERIODS):
        times, others = [], []
        for number, start in enumerate(period):
            times.append(timed(bounded_step, start))
            if number % 10 == 0:
                others.append(timed(steady_step, start % MAX_SIZE))
        figures = results[str(period[-1] + BATCH)] = {
            "memory_mb": (harness.memory("VmRSS") - resident) / 1e6,
            "median_ms": float(np.median(times)),
            "slowest_ms": max(times),
            "of_steady": float(np.median(times) / np.median(others)),
        }
        print(
            f"{period[-1] + BATCH:12,}" + "".join(f"{x:11.2f}" for x in figures.values()),
            flush=True,
        )
    assert bounded.stats()["evictions"] == KEYS + BATCH - MAX_SIZE
    return results

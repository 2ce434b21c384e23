"""A server's memory through a long run of training, search, eviction and saving."""

import collections
import itertools
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness, training

DIM = 32
MAX_SIZE = 200_000
BATCH = 512
REPORTS = 12


def _jobs(address: str, directory: str) -> dict[str, tuple[Callable[[], object], float]]:
    """For each job, which has a client and a thread of its own, the pause between its calls."""

    def client() -> carls.Table:
        return carls.Table(
            DIM, name="items", min_count=2, max_size=MAX_SIZE, service_address=address
        )

    inputs = tf.constant(harness.gaussian(np.random.default_rng(0), BATCH, DIM))
    serials = itertools.count()

    def keys() -> tf.Tensor:
        """A quarter are popular, a quarter come once, and half are new and come twice."""
        serial, quarter = next(serials), BATCH // 4
        popular = training.zipf_ids(np.random.default_rng(serial), MAX_SIZE, quarter)
        new = MAX_SIZE + serial * BATCH + np.arange(2 * quarter)
        ids = np.concatenate([popular, new, new[:quarter]])
        # Long keys are stored apart from their rows.
        return harness.keys_of(ids) + tf.constant(["-" * (number % 40) for number in ids])

    def trainer(slots: int, sampler: Any, **scoring: Any) -> Callable[[], object]:
        step = tf.function(training.our_step(client(), slots, sampler, **scoring))
        return lambda: step(keys(), inputs)

    searcher, saver = client(), client()
    return {
        "shared steps": (trainer(256, None), 0.1),
        "per-example steps": (
            trainer(16, carls.samplers.uniform(shared=False), similarity="cosine"),
            0.1,
        ),
        "searches": (lambda: searcher.top_k(inputs[:8], 20), 0.25),
        "samples": (lambda: searcher.sample(inputs[:2], 5), 2),
        "new clients": (lambda: client().remove(keys()[:8]), 2),
        "saves and restores": (
            lambda: (saver.save(f"{directory}/save"), saver.restore(f"{directory}/save")),
            60,
        ),
    }


def run(seconds: float) -> dict[str, Any]:
    calls: collections.Counter[str] = collections.Counter()
    ended = threading.Event()

    def repeat(name: str, job: Callable[[], object], pause: float) -> None:
        while not ended.wait(pause):
            job()
            calls[name] += 1

    with tempfile.TemporaryDirectory() as directory:
        options = ["--data-dir", f"{directory}/data", "--save-every", "30"]
        command = [sys.executable, "-m", "carls_ops", "serve", *options]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
            ThreadPoolExecutor(8) as pool,
        ):
            try:
                address = server.stdout.readline().split()[-1]
                running = [
                    pool.submit(repeat, name, *job)
                    for name, job in _jobs(address, directory).items()
                ]
                watcher = carls.Table(
                    DIM, name="items", min_count=2, max_size=MAX_SIZE, service_address=address
                )
                results = _watch(watcher, server.pid, seconds, running)
            finally:
                ended.set()
                pool.shutdown()
                server.terminate()
    print(", ".join(f"{count:,} {name}" for name, count in calls.items()))
    return {"by_minute": results, "calls": dict(calls)}


def _watch(table: carls.Table, server: int, seconds: float, running: list[Any]) -> dict[str, Any]:
    print(
        f"{'minutes':>8}{'server, MB':>12}{'its peak':>10}"
        f"{'clients, MB':>13}{'rows':>10}{'evictions':>12}"
    )
    results = {}
    for number in range(1, REPORTS + 1):
        for failed in wait(running, seconds / REPORTS, FIRST_EXCEPTION).done:
            failed.result()
        now, peak = (harness.memory(field, server) / 1e6 for field in ("VmRSS", "VmHWM"))
        own, stats, minutes = (
            harness.memory("VmRSS") / 1e6,
            table.stats(),
            number * seconds / REPORTS / 60,
        )
        results[f"{minutes:.1f}"] = {"server_mb": now, "peak_mb": peak, "clients_mb": own, **stats}
        print(
            f"{minutes:8.1f}{now:12.0f}{peak:10.0f}{own:13.0f}{stats['rows']:10,}{stats['evictions']:12,}",
            flush=True,
        )
    return results

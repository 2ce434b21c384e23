"""What searches, saves, archives and a server's log cost a large table that is training."""

import contextlib
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import carls_ops as carls
from benchmarks import harness, remote, training

ROWS = 10_000_000
DIM = 64
BATCH = 1024

Step = Callable[[int], object]
Figures = dict[str, float]


def _filled(**place: str) -> carls.Table:
    table = carls.Table(DIM, seed=0, **place)
    random = np.random.default_rng(0)
    for ids in np.split(np.arange(ROWS), 100):
        table.assign(harness.keys_of(ids), harness.gaussian(random, len(ids), DIM, deviation=0.05))
    return table


def _step_of(table: carls.Table, shared: bool = True) -> Step:
    random = np.random.default_rng(0)
    batches = [
        (
            harness.keys_of(training.zipf_ids(random, ROWS, BATCH)),
            harness.gaussian(random, BATCH, DIM),
        )
        for _ in range(256)
    ]
    slots, sampler = (
        (1025, carls.samplers.log_uniform())
        if shared
        else (64, carls.samplers.uniform(shared=False))
    )
    step = harness.on_batches(training.our_step(table, slots, sampler), batches)
    step(0)
    return step


@contextlib.contextmanager
def _repeating(call: Step, pause: float = 0) -> Iterator[list[float]]:
    """Makes calls in another thread during the block, and gathers their times."""
    stop, times = threading.Event(), []

    def repeat() -> None:
        while not stop.wait(pause):
            times.append(harness.seconds_of(lambda: call(len(times))))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield times
        finally:
            stop.set()
        running.result()


def _beside(table: carls.Table, name: str, work: Callable[[], object]) -> Figures:
    step, keys = _step_of(table), harness.keys_of(np.arange(0, ROWS, ROWS // 256))

    def measure(meanwhile: Callable[[], object]) -> tuple[float, float]:
        with _repeating(step) as steps, _repeating(lambda _: table.lookup(keys), 0.01) as lookups:
            meanwhile()
        return statistics.mean(steps), 1000 * max(*steps, *lookups)

    usual, usual_wait = measure(lambda: time.sleep(5))
    harness.release_and_reset_peak()
    resident = harness.memory("VmRSS")
    slowed, wait = measure(work)
    return {
        f"{name}: training's speed, of its usual": usual / slowed,
        f"{name}: longest step or lookup, ms": wait,
        f"{name}: the same without it, ms": usual_wait,
        f"{name}: extra memory, MB": (harness.memory("VmHWM") - resident) / 1e6,
    }


def _searches(table: carls.Table) -> Figures:
    queries = harness.gaussian(np.random.default_rng(1), 256, DIM)
    table.top_k(queries, 100)
    keys = harness.keys_of(np.arange(256))
    return {
        **_beside(table, "256 queries", lambda: [table.top_k(queries, 100) for _ in range(12)]),
        **_beside(table, "1 query", lambda: [table.top_k(query, 100) for query in queries[:100]]),
        **_beside(table, "exact loss", lambda: table.softmax_loss(keys, queries)),
    }


def _archive(table: carls.Table, directory: Path) -> Figures:
    archive, served = carls.Archive(directory), carls.Table(DIM)
    whole = harness.seconds_of(lambda: archive.save(table))
    random, saves, delays = np.random.default_rng(0), [], []
    with carls.Archive(directory).follow(served, every=0.1):
        served.top_k(np.ones(DIM), 100)
        for _ in range(5):
            keys = harness.keys_of(random.choice(ROWS, ROWS // 100, replace=False))
            table.assign(keys, rows := harness.gaussian(random, len(keys), DIM, deviation=0.05))
            saves.append(harness.seconds_of(lambda: archive.save(table)))
            start = time.perf_counter()
            while not np.array_equal(served.lookup(keys[-1]), rows[-1]):
                time.sleep(0.002)
            served.top_k(rows[-1], 100)
            delays.append(time.perf_counter() - start)
    sizes = [next(directory.glob(f"{version}-*")).stat().st_size for version in (1, 2)]
    return {
        "a whole version, seconds": whole,
        "1% changed: bytes, % of that": 100 * sizes[1] / sizes[0],
        "1% changed: time, % of that": 100 * statistics.median(saves) / whole,
        "from there to a follower's search, longest, seconds": max(delays),
    }


def _log(directory: Path, seconds: float) -> Figures:
    with (
        remote.process("-m", "carls_ops", "serve", "--in-memory") as plain,
        remote.process("-m", "carls_ops", "serve", "--data-dir", str(directory)) as logging,
    ):
        tables = [_filled(name="t", service_address=address) for address in (plain, logging)]
        while any(directory.glob("*.log")):  # Until the rows have been saved.
            time.sleep(1)
        figures = {}
        for kind, shared in (("shared", True), ("per-example", False)):
            without, logged = (_step_of(table, shared) for table in tables)
            result = harness.run(harness.Race(logged, {"without": without}), seconds)
            figures[f"a remote {kind} step with the log, over one without"] = 1 / result.ratio
        return figures


def _in_process(directory: Path, only: str) -> Iterator[Figures]:
    # What TensorFlow takes at its first ops is not the table's.
    harness.table_of(np.zeros((1, DIM))).sample_negatives(1)
    harness.release_and_reset_peak()
    before = harness.memory("VmRSS")
    table = _filled()
    table.sample_negatives(1)  # The frequency sampler's memory counts too.
    harness.release_and_reset_peak()
    key_bytes = np.char.str_len(np.arange(0, ROWS, 101).astype(str)).mean() + len("item:")
    row_bytes = (harness.memory("VmRSS") - before) / ROWS
    yield {"bytes a row beyond values, slots and key": row_bytes - 8 * DIM - key_bytes}
    if only in "save":
        yield _beside(table, "a save", lambda: table.save(directory / "whole"))
        (directory / "whole").unlink()
    if only in "search":
        yield _searches(table)
    if only in "archive":
        yield _archive(table, directory / "archive")


def run(output: Path, only: str, seconds: float) -> Figures:
    results: Figures = {}

    def report(figures: Figures) -> None:
        results.update(figures)
        for name, value in figures.items():
            print(f"{name:60}{value:8.2f}", flush=True)

    if only != "log":
        with tempfile.TemporaryDirectory(dir=output) as scratch:
            for figures in _in_process(Path(scratch), only):
                report(figures)
    if only in "log":
        harness.release_and_reset_peak()
        with tempfile.TemporaryDirectory(dir=output) as scratch:
            report(_log(Path(scratch), seconds))
    return results

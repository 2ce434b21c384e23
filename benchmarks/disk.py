"""Tables larger than memory: steps beside the disk and RocksDB, a reader's start, and searches."""

import contextlib
import json
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import carls_lite
import carls_ops as carls
from benchmarks import harness, real_tables, rocksdb_peer, training

DIM, BAGS, BAG, BATCH, NEGATIVES = 64, 2048, 50, 1024, 1024
ROWS = 100_000_000
# 4 GiB for those.
BYTES_PER_ROW = 2**32 / ROWS
# The table that is timed in memory. A larger one would not fit beside the others.
MOST_IN_MEMORY = 30_000_000
# All but the last 2,256 warm the cache, as earlier traffic would.
QUERIES = 22_256
Batches = Callable[[], np.ndarray]


def zipf(rows: int, seed: int, *shape: int) -> Batches:
    """Every batch is new, and the popular ids are spread over the table."""
    random, size = np.random.default_rng(seed), int(np.prod(shape))
    return lambda: training.zipf_ids(random, rows, size).reshape(shape) * 2_147_483_647 % rows


def blocks_read() -> float:
    """Of 4 KiB, from the disk itself."""
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0]) / 4096


def timed(step: Callable[[Any], object], batches: Batches, warm_up: int) -> dict[str, float]:
    """Means, since the steps that write or evict count too."""
    count = 40
    for _ in range(warm_up):
        step(batches())
    own, before = [batches() for _ in range(count)], blocks_read()
    seconds = harness.seconds_of(lambda: [step(batch) for batch in own])
    return {"ms": 1000 * seconds / count, "reads": (blocks_read() - before) / count}


def both_steps(pooled: Any, sampled: Any, rows: int) -> dict[str, Any]:
    """The pooled steps first turn a full cache over, until it holds what they would keep."""
    return {
        "pooled": timed(pooled, zipf(rows, 1, BAGS, BAG), max(rows // 400_000, 20)),
        "sampled": timed(sampled, zipf(rows, 2, BATCH), 20),
    }


def train(rows: int, saved: Path | None = None, **disk: Any) -> dict[str, Any]:
    def make(**options: Any) -> tuple[carls.Table, Any, Any]:
        optimizer = carls.optimizers.rowwise_adagrad(0.01)
        table = carls.Table(DIM, key_dtype="int64", dtype="float16", optimizer=optimizer, **options)
        inputs = tf.constant(harness.gaussian(np.random.default_rng(0), BATCH, DIM))
        sampled = tf.function(training.our_step(table, NEGATIVES, carls.samplers.frequency()))

        @tf.function
        def pooled(keys: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = 1e-3 * tf.reduce_sum(table.lookup(keys, combiner="sum"))
            tape.gradient(loss, table.trainable_variables)

        return table, pooled, lambda keys: sampled(keys, inputs)

    _, pooled, sampled = make()  # So that an empty process has traced and run both.
    pooled(zipf(100, 0, BAGS, BAG)()), sampled(zipf(100, 0, BATCH)())
    harness.release_and_reset_peak()
    empty, start = harness.memory("VmRSS"), time.perf_counter()
    table, pooled, sampled = make(**disk)
    for first in range(0, rows, 100_000):
        table.add(np.arange(first, min(first + 100_000, rows)))
    results: dict[str, Any] = {"filling_s": time.perf_counter() - start}
    results |= both_steps(pooled, sampled, rows)
    if saved:
        (file,) = disk["directory"].iterdir()
        results |= {"directory_bytes": file.stat().st_size, "fio_reads_per_s": fio(file)}
        results["saving_s"] = harness.seconds_of(lambda: table.save(saved))
    return results | {"peak_bytes": harness.memory("VmHWM") - empty}


def fio(file: Path) -> float:
    """The better of two depths, on the table's own file."""
    options = "--name=a --readonly --rw=randread --bs=4k --direct=1 --ioengine=libaio --runtime=3"
    command = ["fio", f"--filename={file}", "--output-format=json", *options.split()]
    reports = (
        subprocess.check_output([*command, f"--iodepth={depth}", f"--iodepth_batch={depth // 4}"])
        for depth in (64, 256)
    )
    return max(json.loads(report)["jobs"][0]["read"]["iops"] for report in reports)


def train_rocksdb(rows: int, directory: Path, max_memory: int) -> dict[str, Any]:
    store = rocksdb_peer.Store(directory, rows, DIM, max_memory)
    inputs = harness.gaussian(np.random.default_rng(0), BATCH, DIM)
    # Nearly all counts are 0, so ours draws about evenly too.
    random = np.random.default_rng(3)
    with contextlib.closing(store):
        return both_steps(
            store.pooled_step,
            lambda keys: store.sampled_step(keys, random.integers(0, rows, NEGATIVES), inputs),
            rows,
        )


def start_reader(saved: Path, **disk: Any) -> dict[str, float]:
    harness.release_and_reset_peak()
    empty = harness.memory("VmRSS")
    start = time.perf_counter()
    table = carls_lite.open(saved, **disk)
    table.lookup([7])
    return {"s": time.perf_counter() - start, "peak_bytes": harness.memory("VmHWM") - empty}


def apart(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Runs it in a process of its own, and prints what it returns."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(function, *arguments, **options).result()
    print(function.__name__, json.dumps(result), flush=True)
    return result


def run_steps(output: Path, rows: int) -> dict[str, Any]:
    """Needs `fio`, and 320 bytes of disk for each row."""
    limit = int(BYTES_PER_ROW * rows)
    with tempfile.TemporaryDirectory(dir=output) as folder:
        disk, saved = {"directory": Path(folder, "rows"), "max_memory": limit}, Path(folder, "save")
        ours = apart(train, rows, saved, **disk)
        starts = [apart(start_reader, saved, **disk) for _ in range(2)]
    in_memory = apart(train, min(rows, MOST_IN_MEMORY))
    with tempfile.TemporaryDirectory(dir=output) as folder:
        peer = apart(train_rocksdb, rows, Path(folder), limit)
    print(f"peak memory: {ours['peak_bytes'] / limit:.2f} of max_memory")
    for name in ("pooled", "sampled"):
        own = ours[name]
        floor = max(in_memory[name]["ms"], 1000 * own["reads"] / ours["fio_reads_per_s"])
        print(
            f"{name} step: {own['ms']:.1f} ms, {own['ms'] / floor:.2f} of its floor, and "
            f"{peer[name]['ms'] / own['ms']:.1f} times as fast as RocksDB"
        )
    return {"on disk": ours, "in memory": in_memory, "RocksDB": peer, "starts": starts}


def run_search(subject: real_tables.Subject, output: Path) -> dict[str, Any]:
    """Top 10 at recall 0.95. A table's size is its bytes in training, without an index."""
    size, queries = subject.table.stats()["bytes"], subject.queries
    asked = {"k": 10, "similarity": subject.similarity}
    first, warming, singly, batch = np.split(queries, [400, -2256, -256])
    best = subject.table.top_k(queries[-2256:], **asked).keys.numpy()
    results = {}
    with tempfile.TemporaryDirectory(dir=output) as folder:
        subject.table.save(saved := Path(folder, "save"))
        for name, share in {"in memory": 0, "a quarter": 4, "an eighth": 8}.items():
            disk = {"directory": folder, "max_memory": size // share} if share else {}
            table = carls_lite.open(saved, **disk)

            def search(some: np.ndarray, table: carls_lite.Table = table) -> np.ndarray:
                return table.top_k(some, **asked, recall=0.95).keys

            own = {"first_s": harness.seconds_of(lambda: search(first))}
            for some in np.array_split(warming, 300):
                search(some)
            found, seconds = [], []
            for some in [*singly[:, None], batch]:
                start = time.perf_counter()
                found += list(search(some))
                seconds.append(time.perf_counter() - start)
            hits = [len(set(a) & set(b)) for a, b in zip(found, best, strict=True)]
            results[name] = own | {
                "one_query_ms": 1000 * statistics.mean(seconds[:-1]),
                "256_queries_ms": 1000 * seconds[-1],
                "recall": statistics.mean(hits) / 10,
            }
            print(name, json.dumps(results[name]), flush=True)
    return results

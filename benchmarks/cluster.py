"""A table on `ps` tasks over loopback: the bytes of a step, and the memory of a shard."""

import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness, remote, training
from examples.local_cluster import LocalCluster

SIZES = (2**17, 2**21)
DIM = 128


def run() -> dict[str, Any]:
    """A process can join one cluster, so each gets its own."""
    print(
        f"{'shards':>6}{'rows':>11}{'MB a shard':>12}"
        f"{'shared: MB':>12}{'ms':>7}{'per example: MB':>17}{'ms':>7}"
    )
    results = {}
    for shards in (1, 2, 4):
        command = [sys.executable, "-m", __name__, str(shards)]
        results[f"{shards} shards"] = figures = json.loads(subprocess.check_output(command))
        for rows, line in zip(SIZES, figures, strict=True):
            print(
                f"{shards:6}{rows:11,}{line['shard_bytes'] / 1e6:12.0f}"
                f"{line['shared']['bytes'] / 1e6:12.2f}{line['shared']['ms']:7.1f}"
                f"{line['per_example']['bytes'] / 1e6:17.2f}{line['per_example']['ms']:7.1f}",
                flush=True,
            )
    return results


def _measure(shards: int) -> list[dict[str, Any]]:
    cluster = LocalCluster(ps=shards, workers=1)
    with cluster.strategy().scope():
        table = carls.Table(DIM, seed=0)

    def memory() -> np.ndarray:
        return np.array(
            [harness.memory("VmRSS", cluster.tasks["ps", i].pid) for i in range(shards)]
        )

    def grow(begin: int, end: int) -> None:
        for start in range(begin, end, 2**16):
            table.add(harness.keys_of(np.arange(start, start + 2**16)))
        assert len(table) == end

    results, before, held = [], 0, np.zeros(shards)
    for rows in SIZES:
        # Only growth is counted, and not the buffers that the steps in between leave behind.
        start = memory()
        grow(before, rows)
        held += memory() - start
        steps = {name: _steps(table, rows, name == "shared") for name in ("shared", "per_example")}
        results.append({"shard_bytes": held.max(), **steps})
        before = rows
    return results


def _steps(table: carls.Table, rows: int, shared: bool) -> dict[str, float]:
    step = training.workload_step(table, shared)
    with tf.device("/job:worker/task:0"):
        batches = [
            [tf.identity(part) for part in batch] for batch in training.workload_batches(rows, DIM)
        ]
        compiled = tf.function(lambda *batch: step(*batch)[0])
        times = []

        def call(number: int) -> None:
            start = time.perf_counter()
            compiled(*batches[number]).numpy()
            times.append(time.perf_counter() - start)

        moved = [remote.traffic(call) for _ in range(4)][1:]
    return {"bytes": statistics.mean(moved), "ms": 1000 * statistics.median(times)}


if __name__ == "__main__":
    print(json.dumps(_measure(int(sys.argv[1]))), flush=True)
    os._exit(0)

"""Saving and loading a table of 4 GB, beside a plain write of as many bytes."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import carls_ops as carls
from benchmarks import harness

ROWS = 4_000_000
DIM = 128


def run(directory: Path) -> dict[str, Any]:
    before = harness.memory("VmRSS")
    table = carls.Table(DIM)
    for ids in np.split(np.arange(ROWS), 100):
        table.add(harness.keys_of(ids))
    table_bytes = harness.memory("VmRSS") - before
    probe = harness.keys_of(np.arange(0, ROWS, 997))
    seconds: dict[str, list[float]] = {"save": [], "plain write": [], "load": []}
    extra = {"save": 0.0, "load": 0.0}

    def measure(name: str, action: Callable[[], Any], kept_bytes: int = 0) -> Any:
        harness.release_and_reset_peak()
        resident, start = harness.memory("VmRSS"), time.perf_counter()
        result = action()
        seconds[name].append(time.perf_counter() - start)
        if name in extra:
            extra[name] = max(
                extra[name], (harness.memory("VmHWM") - resident - kept_bytes) / table_bytes
            )
        return result

    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        path = Path(scratch, "table")
        for _ in range(3):
            measure("save", lambda: table.save(path))
            loaded = measure("load", lambda: carls.Table.load(path), table_bytes)
            np.testing.assert_array_equal(loaded.lookup(probe, False), table.lookup(probe, False))
            del loaded
            size = path.stat().st_size
            path.unlink()
            measure("plain write", lambda size=size: _write(path, size))
            path.unlink()

    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print(f"plain write and sync of {size / 1e9:.2f} GB: {medians['plain write']:.2f} s")
    results = {}
    for name, share in extra.items():
        ratio = medians["plain write"] / medians[name]
        print(
            f"{name}: {medians[name]:.2f} s, {ratio:.2f}x that speed, {share:.1%} of extra memory"
        )
        results[name] = {"seconds": medians[name], "ratio": ratio, "extra_memory": share}
    return results


def _write(path: Path, size: int) -> None:
    block = memoryview(os.urandom(4 << 20))
    with path.open("wb", buffering=0) as file:
        while size > 0:
            size -= file.write(block[:size])
        os.fsync(file.fileno())

"""Serving without TensorFlow: the start, a large load, and queries over HTTP."""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import carls_lite
import carls_ops as carls
from benchmarks import disturbances, harness

REPEATS = 5
_FIRST_ANSWER = {
    "carls_lite": "import carls_lite; table = carls_lite.open(sys.argv[1])",
    "carls_ops": "import carls_ops; table = carls_ops.Table.load(sys.argv[1])",
}
_SERVE = ("-m", "carls_ops", "serve")


@contextlib.contextmanager
def _started(*arguments: str) -> Iterator[tuple[subprocess.Popen[str], float]]:
    """Gives a process, and the seconds until its first line."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline()
            yield child, time.perf_counter() - start
        finally:
            child.kill()


def _start_of(*arguments: str) -> dict[str, float]:
    runs = []
    for _ in range(REPEATS):
        with _started(*arguments) as (child, seconds):
            fields = ("VmRSS", "VmHWM", "RssAnon")
            runs.append([seconds, *(harness.memory(field, child.pid) / 1e6 for field in fields)])
    return dict(zip(("seconds", "mb", "peak_mb", "private_mb"), np.median(runs, 0), strict=True))


def start(folder: Path) -> Iterator[tuple[str, dict[str, float]]]:
    harness.table_of(harness.gaussian(np.random.default_rng(0), 1000, 64)).save(folder / "small")
    for name, load in _FIRST_ANSWER.items():
        ask = "print(table.top_k([1.0] * 64, 1).scores, flush=True); time.sleep(60)"
        yield name, _start_of("-c", f"import sys, time; {load}; {ask}", str(folder / "small"))
    yield "an empty server", _start_of(*_SERVE, "--in-memory")
    yield "with HTTP", _start_of(*_SERVE, "--in-memory", "--http-port", "0")


def load(folder: Path) -> Iterator[tuple[str, dict[str, float]]]:
    for dim, key_dtype in ((64, "string"), (64, "int64"), (32, "string")):
        values = harness.gaussian(np.random.default_rng(0), 10_000_000, dim)
        np.save(folder / "values.npy", values)
        harness.table_of(values, key_dtype).save(folder / "large")
        del values
        loads = {
            "ours": lambda: carls_lite.open(folder / "large"),
            "numpy": lambda: np.load(folder / "values.npy"),
        }
        runs = [[harness.seconds_of(call) for call in loads.values()] for _ in range(REPEATS)]
        ours, numpy = np.median(runs, 0)
        yield f"dim {dim}, {key_dtype}", {"seconds": ours, "np.load": numpy, "times": ours / numpy}


async def _clients(port: int, bodies: list[bytes], count: int, seconds: float) -> list[float]:
    """Each sends its next query when it has an answer. They are bare, to leave the cores free."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < deadline:
            body = bodies[len(times) % len(bodies)]
            head = "POST /v1/tables/t/top_k HTTP/1.1\r\nHost: localhost\r\n"
            head += f"Content-Length: {len(body)}"
            writer.write(f"{head}\r\n\r\n".encode() + body)
            reply = await reader.readuntil(b"]]}")
            assert reply.startswith(b"HTTP/1.1 200")
            times.append(time.perf_counter() - sent)
        writer.close()

    await asyncio.gather(*(client() for _ in range(count)))
    return times


def http(folder: Path) -> Iterator[tuple[str, dict[str, float]]]:
    random, seconds = np.random.default_rng(0), 5
    for dim in (128, 64):
        archive = folder / f"archive-{dim}"
        carls.Archive(archive).save({"t": harness.table_of(harness.gaussian(random, 2**20, dim))})
        queries = harness.gaussian(random, 256, 1, dim)
        bodies = [json.dumps({"inputs": query.tolist(), "k": 10}).encode() for query in queries]
        with _started(*_SERVE, "--follow", str(archive), "--http-port", "0") as (child, _):
            port = int(child.stdout.readline().rpartition(":")[2])
            asyncio.run(_clients(port, bodies, 32, 2))
            for count in (1, 32):
                times = asyncio.run(_clients(port, bodies, count, seconds))
                cuts = statistics.quantiles(times, n=100)
                figures = {"p50_ms": 1000 * cuts[49], "p99_ms": 1000 * cuts[98]}
                yield f"dim {dim}, {count} clients", {"a_second": len(times) / seconds, **figures}


def run(output: Path, only: str) -> dict[str, Any]:
    results = {}
    for part in (
        part for part in (start, load, http, *disturbances.PARTS) if only in part.__name__
    ):
        with tempfile.TemporaryDirectory(dir=output) as folder:
            for name, figures in part(Path(folder)):
                results[title := f"{part.__name__}: {name}"] = figures
                listed = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
                print(f"{title:32}{listed}", flush=True)
    return results

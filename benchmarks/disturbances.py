"""What a request to a follower costs, and how much its other work holds that up."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import carls_lite

DIM, ROWS = 64, 2_000_000
PAUSE_SECONDS = 0.002
Figures = Iterator[tuple[str, dict[str, float]]]


class Client:
    """A bare one, to leave the cores free. Its `version` is that of the last reply."""

    def __init__(self, port: int) -> None:
        self.port, self._socket = port, socket.create_connection(("127.0.0.1", port))
        self._replies = self._socket.makefile("rb")

    def prepare(self, method: str, body: dict[str, Any]) -> Callable[[], bytes]:
        data = json.dumps(body)
        head = f"POST /v1/tables/t/{method} HTTP/1.1\r\nHost: localhost\r\n"
        return partial(self._ask, f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())

    def _ask(self, request: bytes) -> bytes:
        self._socket.sendall(request)
        assert self._replies.readline().startswith(b"HTTP/1.1 200")
        headers = dict(line.split(b":", 1) for line in iter(self._replies.readline, b"\r\n"))
        self.version = int(headers[b"Carls-Version"])
        return self._replies.read(int(headers[b"Content-Length"]))


@contextlib.contextmanager
def _follower(archive: Path, *options: str) -> Iterator[tuple[Client, psutil.Process]]:
    command = [sys.executable, "-m", "carls_lite", "serve", "--follow", archive, *options]
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([*command, "--http-port", "0"], **pipes) as child:
        try:
            child.stdout.readline()
            yield Client(int(child.stdout.readline().rpartition(":")[2])), psutil.Process(child.pid)
        finally:
            child.kill()


def _table(rows: int, seed: int = 0) -> carls_lite.Table:
    """Rows around a thousand topics, so that an index helps."""
    random, table = np.random.default_rng(seed), carls_lite.Table(DIM, name="t", key_dtype="int64")
    topics = np.random.default_rng(0).standard_normal((1000, DIM), np.float32)
    values = random.standard_normal((rows, DIM), np.float32) / 2
    table.assign(np.arange(rows), values + topics[np.arange(rows) % 1000])
    return table


def _times(ask: Callable[[], Any], until: Callable[[], bool]) -> list[float]:
    times = []
    while not until():
        start = time.perf_counter()
        ask()
        times.append(time.perf_counter() - start)
        time.sleep(PAUSE_SECONDS)
    return times


def _for(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def _beside(usual: list[float], during: list[float]) -> dict[str, float]:
    before, after = (1000 * np.percentile(own, 99) for own in (usual, during))
    figures = {"usual_p99_ms": before, "p99_ms": after, "times": after / before}
    return figures | {"longest_ms": 1000 * max(during), "requests": len(during)}


def overhead(folder: Path) -> Figures:
    carls_lite.Archive(folder).save(table := _table(1000))
    query, count = table.lookup([0]), 20_000
    start = time.process_time()
    for _ in range(count):
        table.top_k(query, 10)
    in_process = (time.process_time() - start) / count
    with _follower(folder) as (client, server):
        ask = client.prepare("top_k", {"inputs": query.tolist(), "k": 10})
        ask()
        start = sum(server.cpu_times()[:2])
        for _ in range(count):
            ask()
        served = (sum(server.cpu_times()[:2]) - start) / count
    yield "CPU, ms", {"request": 1000 * served, "beyond_the_call": 1000 * (served - in_process)}


def switch(folder: Path) -> Figures:
    """The versions are written first, so that no writer shares the cores."""
    archive, table = carls_lite.Archive(folder, keep=None), _table(ROWS)
    archive.save(table)
    archive.save(_table(ROWS, seed=1), replace=True)
    os.sync()
    lookup = {"table": "t", "keys": [7]}
    requests = {
        "lookup": ("lookup", {"keys": list(range(20))}),
        "exact search": ("top_k", {"inputs": lookup, "k": 10}),
        "recall 0.95": ("top_k", {"inputs": lookup, "k": 10, "recall": 0.95}),
    }
    archive.label("live", number := 1)
    with _follower(folder, "--at", "live") as (client, _):
        for name, request in requests.items():
            _times(ask := client.prepare(*request), _for(1))
            usual, start = _times(ask, _for(3)), time.monotonic()
            archive.label("live", number := 3 - number)
            during = _times(ask, lambda wanted=number: client.version == wanted)
            seconds = time.monotonic() - start
            yield name, _beside(usual, during + _times(ask, _for(0.5))) | {"seconds": seconds}


def tag_file(folder: Path) -> Figures:
    carls_lite.Archive(folder / "archive").save(_table(1_000_000))
    for name, odd in ("tags.csv", 0), ("next.csv", 1):
        lines = (f"{key},{'in' if key // 1000 % 2 == odd else 'out'}\n" for key in range(1_000_000))
        (folder / name).write_text("key,tag\n" + "".join(lines))
    with _follower(folder / "archive", "--tags", f"t={folder}/tags.csv") as (client, _):
        search = {"inputs": {"table": "t", "keys": [7]}, "k": 10, "with_tags": "in"}
        before = (ask := client.prepare("top_k", search))()
        usual, start, replies = _times(ask, _for(3)), time.monotonic(), [before]
        (folder / "next.csv").replace(folder / "tags.csv")
        during = _times(lambda: replies.append(ask()), lambda: replies[-1] != before)
        seconds = time.monotonic() - start
        yield (
            "a million lines",
            _beside(usual, during + _times(ask, _for(0.5))) | {"seconds": seconds},
        )


def _ask_for_much(port: int) -> float:
    ask = Client(port).prepare("lookup", {"keys": list(range(16_384))})
    return float(np.median(_times(ask, _for(3))))


def large_replies(folder: Path) -> Figures:
    carls_lite.Archive(folder).save(_table(20_000))
    with _follower(folder) as (client, _), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(Path.cwd).result()  # It has started.
        usual = _times(ask := client.prepare("lookup", {"keys": list(range(20))}), _for(3))
        large = pool.submit(_ask_for_much, client.port)
        figures = _beside(usual, _times(ask, large.done))
        yield "16,384 vectors", figures | {"its_own_ms": 1000 * large.result()}


PARTS = overhead, switch, tag_file, large_replies

"""Tables on a server in another process, over loopback."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import harness, training
from examples.local_cluster import free_address

ROWS = 2**20
IN_PROCESS = "the same step in process"

_STOCK_SERVER = """
import sys, tensorflow as tf
server = tf.distribute.Server({"ps": [sys.argv[1]]})
print("listening on", sys.argv[1], flush=True)
server.join()
"""


def run(only: str, seconds: float) -> dict[str, Any]:
    stock_address = free_address()
    with (
        process("-m", "carls_ops", "serve", "--in-memory") as ours,
        process("-c", _STOCK_SERVER, stock_address),
        # A session reaches that server without making this process a member of its cluster.
        contextlib.closing(tf.compat.v1.Session(f"grpc://{stock_address}", tf.Graph())) as session,
    ):
        races = {
            "step, 1,024 shared negatives": lambda: _step(ours, shared=True),
            "step, 64 slots per example": lambda: _step(ours, shared=False),
            "lookup of 65,536 keys": lambda: _lookup(ours, session, 65536),
            "lookup of 1,024 keys": lambda: _lookup(ours, session, 1024),
        }
        print(f"{'':52}{'ours, ms':>10}{'peer, ms':>10}{'ratio':>8}  peer")
        results = {}
        for name in (name for name in races if only in name):
            race = races[name]()
            results[name] = harness.report(name, harness.run(race, seconds))
            results[name]["bytes_per_call"] = moved = traffic(race.ours)
            print(f"  {moved / 1e6:.2f} MB a call, both ways together")
        return results


@contextlib.contextmanager
def process(*arguments: str) -> Iterator[str]:
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child.stdout.readline().split()[-1]
        finally:
            child.kill()


def traffic(call: Callable[[int], object]) -> float:
    """Returns the bytes that a call puts on the loopback interface, with TCP's own."""

    def sent() -> int:
        lines = Path("/proc/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[0]) for line in lines if "lo:" in line)

    before = sent()
    for number in range(harness.BATCHES):
        call(number)
    return (sent() - before) / harness.BATCHES


def _step(address: str, shared: bool) -> harness.Race:
    values = harness.gaussian(np.random.default_rng(0), ROWS, 128, deviation=0.05)
    remote, local = (
        harness.on_batches(
            training.workload_step(harness.table_of(values, **place), shared),
            training.workload_batches(),
        )
        for place in ({"name": f"step {shared}", "service_address": address}, {})
    )
    for number in range(2):
        np.testing.assert_array_equal(remote(number)[1], local(number)[1])
    return harness.Race(remote, {IN_PROCESS: local})


def _lookup(address: str, session: Any, count: int) -> harness.Race:
    """The peer gets integer ids, and gathers on its server, so only the rows asked for travel."""
    random = np.random.default_rng(0)
    values = harness.gaussian(random, ROWS, 64)
    ids = [random.integers(ROWS, size=count) for _ in range(harness.BATCHES)]
    table = harness.table_of(values, name=f"lookup {count}", service_address=address)
    ours = harness.on_batches(
        lambda keys: table.lookup(keys), [[harness.keys_of(part)] for part in ids]
    )

    with session.graph.as_default(), tf.device("/job:ps"):
        initial, wanted = (tf.compat.v1.placeholder(kind) for kind in (tf.float32, tf.int64))
        variable = tf.Variable(tf.ensure_shape(initial, values.shape), name=f"rows_{count}")
        rows = tf.gather(variable, wanted)
    session.run(variable.initializer, {initial: values})
    gather = session.make_callable(rows, [wanted])
    np.testing.assert_array_equal(ours(0), gather(ids[0]))
    return harness.Race(
        ours,
        {"tf.Variable on a tf.distribute.Server": lambda number: gather(ids[number % len(ids)])},
    )

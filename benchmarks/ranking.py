"""Pooled lookups and their steps, beside FBGEMM, which is given row numbers."""

import dataclasses
import math
import os
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness, training

RATE = 0.01
EPSILON = 1e-4
# The keys in a bag of each feature of MLPerf's DLRM-DCNv2.
LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# Else FBGEMM maps its buffers anew in each step, and its two threads may spin on one core.
PEER_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "OMP_PROC_BIND": "true",
}


@dataclasses.dataclass(frozen=True)
class Shape:
    """Each feature has a table of its own."""

    sizes: Sequence[int] = (2**20,)
    lengths: Sequence[int] = (50,)
    batch: int = 2048
    dim: int = 64
    key_dtype: str = "int64"
    # Our keys are the row numbers times this.
    spacing: int = 1


MANY = Shape(
    np.random.default_rng(0).permutation(np.geomspace(10, 1e6, 26).round().astype(int)),
    LENGTHS,
    dim=32,
)


class Task:
    def __init__(self, shape: Shape) -> None:
        random = np.random.default_rng(0)
        self.shape = shape
        self.rows = [
            harness.gaussian(random, size, shape.dim, deviation=0.05) for size in shape.sizes
        ]
        self.upstream = harness.gaussian(
            random, shape.batch, shape.dim * len(shape.sizes), deviation=1e-3
        )
        # The popular ids are spread over the table.
        orders = [random.permutation(size) for size in shape.sizes]
        self.batches = [
            [
                order[training.zipf_ids(random, len(order), shape.batch * length)].reshape(
                    -1, length
                )
                for order, length in zip(orders, shape.lengths, strict=True)
            ]
            for _ in range(harness.BATCHES)
        ]

    def ours(self, **options: Any) -> dict[str, Callable[[int], Any]]:
        """Returns the forward pass and the step, on new tables."""
        options.setdefault("optimizer", carls.optimizers.rowwise_adagrad(RATE, 0, EPSILON))
        key_dtype, spacing = self.shape.key_dtype, self.shape.spacing
        tables = [harness.table_of(rows, key_dtype, spacing, **options) for rows in self.rows]
        features = {str(n): carls.Feature(table, combiner="sum") for n, table in enumerate(tables)}
        layer = carls.layers.FeatureEmbedding(features, concatenate=True)
        upstream = tf.constant(self.upstream)

        def forward(*keys: tf.Tensor) -> tf.Tensor:
            if len(tables) == 1:
                return tables[0].lookup(keys[0], True, combiner="sum")
            return layer(dict(zip(features, keys, strict=True)), training=True)

        def step(*keys: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                pooled = forward(*keys)
            tape.gradient(pooled, [table.trainable_variables for table in tables], upstream)

        batches = [
            [harness.keys_of(spacing * ids, key_dtype) for ids in own] for own in self.batches
        ]
        return {work.__name__: harness.on_batches(work, batches) for work in (forward, step)}


class Fbgemm:
    """A process that runs fbgemm_peer.py, and has taken one step."""

    def __init__(self, python: Path, task: Task) -> None:
        # FBGEMM takes only a dim that 4 divides. Copies of the columns change no result.
        copies = 4 // math.gcd(task.shape.dim, 4)
        lengths = np.repeat(task.shape.lengths, task.shape.batch)
        with tempfile.TemporaryDirectory() as folder:
            np.savez(
                Path(folder, "task.npz"),
                sizes=task.shape.sizes,
                dim=task.shape.dim * copies,
                rate=RATE,
                epsilon=EPSILON,
                batches=[np.concatenate([ids.ravel() for ids in own]) for own in task.batches],
                offsets=np.concatenate([[0], np.cumsum(lengths)]),
                upstream=task.upstream.repeat(copies, 1),
                **{
                    f"rows_{number}": rows.repeat(copies, 1)
                    for number, rows in enumerate(task.rows)
                },
            )
            command = [python, Path(__file__).with_name("fbgemm_peer.py"), folder]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | PEER_SETTINGS,
            )
            weakref.finalize(self, self._process.communicate)
            self._read()
            self.after_a_step = np.load(Path(folder, "after_a_step.npy"))[:, ::copies]

    def _read(self) -> str:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"FBGEMM's process ended with status {self._process.wait()}.")
        return line

    def time(self, work: str, number: int) -> harness.Seconds:
        print(work, number, file=self._process.stdin, flush=True)
        return harness.Seconds(self._read())


def race(python: Path, work: str, shape: Shape) -> harness.Race:
    task = Task(shape)
    ours, peer = task.ours(), Fbgemm(python, task)
    ours["step"](0)
    scale = np.abs(peer.after_a_step).max()
    np.testing.assert_allclose(ours["forward"](0), peer.after_a_step, atol=1e-4 * scale)
    return harness.Race(ours[work], {"FBGEMM": partial(peer.time, work)})


def workloads(python: Path) -> dict[str, Callable[[], harness.Race]]:
    return {
        "pooled step": partial(race, python, "step", Shape()),
        "its forward pass": partial(race, python, "forward", Shape()),
        "step of 26 features": partial(race, python, "step", MANY),
    }


def sweep(python: Path) -> dict[str, Callable[[], harness.Race]]:
    """Changes one thing at a time."""
    shapes = {
        "bags of 1": Shape(lengths=[1]),
        "bags of 1, batch 65,536": Shape(lengths=[1], batch=65536),
        "bags of 10": Shape(lengths=[10]),
        "bags of 1,000, batch 256": Shape(lengths=[1000], batch=256),
        **{f"dim {dim}": Shape(dim=dim) for dim in (1, 16, 100, 256)},
        "1,000 rows": Shape(sizes=[1000]),
        "large int64 keys": Shape(spacing=10**12 + 1),
        "string keys": Shape(key_dtype="string"),
    }
    return {
        f"{name}, {work}": partial(race, python, work, shape)
        for name, shape in shapes.items()
        for work in ("step", "forward")
    }

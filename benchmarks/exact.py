"""A training step on the softmax over all rows: its time, and the memory beyond the table's."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness, training

PEER = "matmul, cross entropy"
SHAPES = {
    "50,000 rows": {},
    "50,000 rows, a loss for each example": {"reduction": "none"},
    "5,000 rows, batch 256": {"rows": 5000, "batch": 256},
    "200,000 rows, dim 128, batch 256": {"rows": 200_000, "dim": 128, "batch": 256},
}


def contenders(
    rows: int = 50_000, dim: int = 64, batch: int = 1024, reduction: str = "mean"
) -> tuple[harness.Race, carls.Table, training.Peer]:
    random = np.random.default_rng(0)
    values = harness.gaussian(random, rows, dim, deviation=0.05)
    ids = [training.zipf_ids(random, rows, batch) for _ in range(harness.BATCHES)]
    inputs = [harness.gaussian(random, batch, dim) for _ in ids]
    optimizer = carls.optimizers.adagrad(training.RATE, training.ACCUMULATOR, epsilon=0)
    table, peer = harness.table_of(values, optimizer=optimizer), training.Peer(values)

    def our_step(keys: tf.Tensor, queries: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(queries)
            loss = tf.reduce_mean(
                table.softmax_loss(keys, queries, reduction=reduction, training=True)
            )
        to_inputs, _ = tape.gradient(loss, [queries, table.trainable_variables])
        return loss, to_inputs

    def peer_step(labels: tf.Tensor, queries: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(queries)
            logits = tf.matmul(queries, peer.rows, transpose_b=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        to_inputs, to_rows = tape.gradient(loss, [queries, peer.rows])
        tf.raw_ops.ResourceApplyAdagrad(
            var=peer.rows.handle, accum=peer.accumulators.handle, lr=training.RATE, grad=to_rows
        )
        return loss, to_inputs

    ours = harness.on_batches(our_step, list(zip(map(harness.keys_of, ids), inputs, strict=True)))
    stock = harness.on_batches(peer_step, list(zip(ids, inputs, strict=True)))
    return harness.Race(ours, {PEER: stock}), table, peer


def checked_race(**shape: Any) -> harness.Race:
    race, table, peer = contenders(**shape)
    for found, expected in zip(race.ours(0), race.peers[PEER](0), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-7)
    np.testing.assert_allclose(table.to_tensors()[1], peer.rows, atol=1e-6)
    return race


def extra_bytes(ours: bool, shape: dict[str, Any]) -> int:
    """Returns how far five steps, and their tracing, raise a new process's peak."""
    race, *_ = contenders(**shape)
    step = race.ours if ours else race.peers[PEER]
    warm, *_ = contenders(rows=100, batch=4)  # Loads the code, and starts the threads.
    (warm.ours if ours else warm.peers[PEER])(0)
    harness.release_and_reset_peak()
    before = harness.memory("VmRSS")
    for number in range(5):
        step(number)
    return harness.memory("VmHWM") - before


def run(only: str, seconds: float) -> dict[str, Any]:
    races = {name: partial(checked_race, **shape) for name, shape in SHAPES.items()}
    results = harness.run_all(races, only, seconds)
    print("extra memory, MB")
    for name, result in results.items():
        for side in ("ours", "peer"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result[f"{side}_mb"] = (
                    process.submit(extra_bytes, side == "ours", SHAPES[name]).result() / 1e6
                )
        ours, peer = result["ours_mb"], result["peer_mb"]
        print(f"{name:52}{ours:10.1f}{peer:10.1f}{peer / ours:7.2f}x", flush=True)
    return results

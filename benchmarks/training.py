"""A training step: the loss, the gradient to the inputs, and Adagrad on the rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness

RATE = 0.1
ACCUMULATOR = 0.1


class Peer:
    """A dense variable, updated by TensorFlow's fastest sparse Adagrad."""

    def __init__(self, values: np.ndarray) -> None:
        self.rows = tf.Variable(values)
        self.accumulators = tf.Variable(tf.fill(values.shape, ACCUMULATOR))
        self.biases = tf.zeros(len(values))

    def shared_loss(self, ids: tf.Tensor, inputs: tf.Tensor, draw: Any) -> tf.Tensor:
        return tf.nn.sampled_softmax_loss(
            self.rows,
            self.biases,
            ids[:, None],
            inputs,
            draw[0].shape[0],
            len(self.biases),
            sampled_values=draw,
        )

    def per_example_loss(self, ids: tf.Tensor, inputs: tf.Tensor, draw: Any) -> tf.Tensor:
        negatives, log_counts = draw
        logits = tf.linalg.matvec(
            tf.gather(self.rows, tf.concat([ids[:, None], negatives], 1)), inputs
        )
        return -tf.nn.log_softmax(logits if log_counts is None else logits - log_counts)[:, 0]

    def step(self, shared: bool, ids: tf.Tensor, inputs: tf.Tensor, draw: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            losses = (self.shared_loss if shared else self.per_example_loss)(ids, inputs, draw)
            loss = tf.reduce_mean(losses)
        to_inputs, to_rows = tape.gradient(loss, [inputs, self.rows])
        touched, places = tf.unique(to_rows.indices)
        tf.raw_ops.ResourceSparseApplyAdagrad(
            var=self.rows.handle,
            accum=self.accumulators.handle,
            lr=RATE,
            grad=tf.math.unsorted_segment_sum(to_rows.values, places, tf.size(touched)),
            indices=touched,
        )
        return loss, to_inputs


def zipf_ids(random: np.random.Generator, rows: int, count: int) -> np.ndarray:
    return np.minimum(np.exp(random.random(count) * np.log(rows + 1)).astype(np.int64), rows) - 1


def our_step(table: carls.Table, slots: int, sampler: Any, **scoring: Any) -> Callable[..., Any]:
    def step(keys: tf.Tensor, inputs: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = table.sampled_softmax_loss(keys, inputs, slots, sampler=sampler, **scoring)
        to_inputs, _ = tape.gradient(loss, [inputs, table.trainable_variables])
        return loss, to_inputs

    return step


def race(
    *,
    shared: bool,
    negatives: int,
    rows: int = 2**20,
    dim: int = 128,
    batch: int = 1024,
    key_dtype: str = "string",
    sampler: Any = None,
    unique: bool = False,
) -> harness.Race:
    """Shared negatives are log-uniform and per-example ones uniform, unless `sampler` is given."""
    random = np.random.default_rng(0)
    values = harness.gaussian(random, rows, dim, deviation=0.05)
    ids = [zipf_ids(random, rows, batch) for _ in range(harness.BATCHES)]
    inputs = [harness.gaussian(random, batch, dim) for _ in ids]
    keys = [harness.keys_of(part, key_dtype) for part in ids]
    if sampler is None:
        sampler = carls.samplers.log_uniform if shared else carls.samplers.uniform
    sampler = sampler(shared=shared, unique=unique)

    def new_table() -> carls.Table:
        optimizer = carls.optimizers.adagrad(RATE, ACCUMULATOR, epsilon=0)
        return harness.table_of(values, key_dtype, optimizer=optimizer)

    # A table with the same seed shows which negatives the first step will take.
    first_draw = new_table().sampled_logits(keys[0], inputs[0], negatives + 1, sampler=sampler)
    table, peer = new_table(), Peer(values)
    ours = harness.on_batches(
        our_step(table, negatives + 1, sampler), list(zip(keys, inputs, strict=True))
    )
    if not unique:
        first_draw = _as_the_softmax_counts(first_draw, shared, table.padding_key)
    _check(ours(0), table, peer, shared, tf.constant(ids[0]), tf.constant(inputs[0]), first_draw)

    def peer_step(ids: tf.Tensor, inputs: tf.Tensor) -> Any:
        if shared:
            draw = tf.random.log_uniform_candidate_sampler(ids[:, None], 1, negatives, unique, rows)
        else:
            # Equal expected counts need no correction.
            draw = tf.random.uniform([batch, negatives], 0, rows, tf.int64), None
        return peer.step(shared, ids, inputs, draw)

    name = "tf.nn.sampled_softmax_loss" if shared else "gather, matvec, log-softmax"
    return harness.Race(
        ours, {name: harness.on_batches(peer_step, list(zip(ids, inputs, strict=True)))}
    )


def _as_the_softmax_counts(
    slots: carls.SampledLogits, shared: bool, padding: bytes | int
) -> carls.SampledLogits:
    """Lets each positive stand for the slots that it would have filled, as docs/training.md has."""
    log_counts = slots.log_expected_counts.numpy()
    hits = np.sum(slots.keys == padding, 1) if shared else np.exp(log_counts[:, 0])
    log_counts[:, 0] -= np.log1p(hits)
    return slots._replace(log_expected_counts=tf.constant(log_counts))


def _check(
    result: Any,
    table: carls.Table,
    peer: Peer,
    shared: bool,
    ids: tf.Tensor,
    inputs: tf.Tensor,
    slots: carls.SampledLogits,
) -> None:
    """Gives the peer our first step's negatives, and compares the loss, gradient and rows."""
    drawn = harness.ids_of(slots.keys[:, 1:])
    counts = np.exp(slots.log_expected_counts.numpy())
    if shared:
        # The peer leaves out only one copy of a negative that equals the positive, so it gets
        # each once, with the weight of all. A slot is void (-1) in the rows of that positive.
        fullest = drawn.argmax(0), np.arange(drawn.shape[1])
        distinct, first, copies = np.unique(drawn[fullest], return_index=True, return_counts=True)
        weights = counts[:, 1:][fullest][first] / copies
        draw: Any = (
            tf.constant(distinct[distinct >= 0]),
            counts[:, :1],
            np.float32(weights[distinct >= 0]),
        )
    else:
        draw = tf.constant(drawn), slots.log_expected_counts
    expected = peer.step(shared, ids, inputs, draw)
    for ours, theirs in zip(result, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4 * np.abs(theirs).max())
    touched = np.union1d(ids, draw[0])
    rows = table.lookup(harness.keys_of(touched, table.key_dtype))
    np.testing.assert_allclose(rows, tf.gather(peer.rows, touched), rtol=1e-4, atol=1e-6)


def workload_step(table: carls.Table, shared: bool, **scoring: Any) -> Callable[..., Any]:
    if shared:
        return our_step(table, 1025, carls.samplers.log_uniform(), **scoring)
    return our_step(table, 64, carls.samplers.uniform(shared=False), **scoring)


def workload_batches(rows: int = 2**20, dim: int = 128) -> list[tuple[tf.Tensor, np.ndarray]]:
    random = np.random.default_rng(0)
    return [
        (harness.keys_of(zipf_ids(random, rows, 1024)), harness.gaussian(random, 1024, dim))
        for _ in range(harness.BATCHES)
    ]

"""Awkward uses, each beside the ordinary one that it should cost about as much as."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness

ROWS = 2**20
DIM = 64
BATCH = 256
SLOTS = 64


def _steps(samplers: Sequence[object], heavy: bool = False) -> Callable[[int], object]:
    """Returns training steps that take the samplers in turn."""
    random = np.random.default_rng(0)
    counts = random.integers(20, size=ROWS)
    heavy_keys = random.choice(ROWS, 10, replace=False)
    if heavy:
        counts[heavy_keys] = np.geomspace(1e7, 1e8, 10)
    table = carls.Table(DIM, key_dtype="int64", seed=0)
    table.assign(np.arange(ROWS), harness.gaussian(random, ROWS, DIM, deviation=0.1), counts=counts)
    labels = tf.constant(random.choice(heavy_keys, BATCH))
    inputs = tf.constant(harness.gaussian(random, BATCH, DIM))

    def step(sampler: object) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = table.sampled_softmax_loss(labels, inputs, SLOTS, sampler=sampler)
        return tape.gradient(loss, table.trainable_variables)

    steps = [tf.function(partial(step, sampler)) for sampler in samplers]
    for traced in steps:
        traced()
    return lambda number: steps[number % len(steps)]()


def _powers(count: int) -> harness.Race:
    samplers = [carls.samplers.frequency(power) for power in np.linspace(0.1, 1, count)]
    return harness.Race(_steps(samplers), {"one power": _steps(samplers[:1])})


def _heavy_keys(**sampler_options: object) -> harness.Race:
    samplers = [carls.samplers.frequency(shared=False, **sampler_options)]
    return harness.Race(_steps(samplers, heavy=True), {"even counts": _steps(samplers)})


RACES = {
    "5 powers in turn": partial(_powers, 5),
    "20 powers in turn": partial(_powers, 20),
    "ten huge counts, unique, power 1": partial(_heavy_keys, power=1, unique=True),
    "ten huge counts, unique, power 4": partial(_heavy_keys, power=4, unique=True),
    "ten huge counts, with replacement, power 4": partial(_heavy_keys, power=4),
}

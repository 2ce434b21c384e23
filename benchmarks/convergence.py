"""How far from the true probabilities the sampled softmax ends, as a KL divergence."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf

import carls_ops as carls
from carls_ops._base import strategies

SAMPLERS = {
    f"{make.__name__}-{'shared' if shared else 'own'}{'-unique' * unique}": make(
        shared=shared, unique=unique
    )
    for make, shared, unique in itertools.product(
        [carls.samplers.uniform, carls.samplers.log_uniform, carls.samplers.frequency],
        [True, False],
        [False, True],
    )
}


class Case(NamedTuple):
    """The key of rank r is a label in proportion to r ** -skew."""

    keys: int
    num_samples: int
    positives: int
    skew: float
    steps: int = 2000
    batch: int = 64


CASES = [
    Case(2, 2, 1, 3.0),
    Case(2, 32, 1, 3.0),
    Case(3, 2, 1, 2.0),
    Case(5, 4, 1, 1.7),
    Case(5, 32, 1, 1.7),
    Case(8, 6, 4, 2.0, 8000),
    Case(8, 32, 4, 2.0),
    Case(200, 32, 1, 1.0, 5000, 128),
    Case(200, 32, 4, 1.0, 5000, 128),
]
LARGE_CASES = [
    Case(200, 8, 4, 1.0, 20_000),
    Case(10_000, 256, 1, 1.0, 8000, 256),
    Case(10_000, 256, 4, 1.0, 8000, 128),
]


def draw_labels(case: Case) -> np.ndarray:
    """Returns `[steps, batch, positives]`. An example's positives are distinct."""
    random = np.random.default_rng(0)
    weights = np.arange(1, case.keys + 1) ** -case.skew
    labels = np.zeros([case.steps * case.batch, case.positives], np.int64)
    for place in range(case.positives):
        missing = np.arange(len(labels))
        while len(missing):
            labels[missing, place] = random.choice(
                case.keys, len(missing), p=weights / sum(weights)
            )
            repeats = labels[missing, :place] == labels[missing, place, None]
            missing = missing[repeats.any(1)]
    return labels.reshape(case.steps, case.batch, case.positives)


def divergence(case: Case, loss: Callable[..., tf.Tensor], **table_options: Any) -> float:
    """Trains one score for each key on `loss(table, labels)`, and averages the second half."""
    labels = draw_labels(case)
    keys = tf.range(case.keys, dtype=tf.int64)
    optimizer = carls.optimizers.adagrad(0.5, 1e-6)
    table = carls.Table(1, key_dtype="int64", seed=0, optimizer=optimizer, **table_options)
    table.add(keys)

    @tf.function
    def run(batches: tf.Tensor) -> tf.Tensor:
        total = tf.zeros(case.keys)
        for number in tf.range(case.steps):
            with tf.GradientTape() as tape:
                value = loss(table, batches[number])
            tape.gradient(value, table.trainable_variables)
            if 2 * number >= case.steps and number % 10 == 0:
                total += table.lookup(keys, training=False)[:, 0]
        return total / (case.steps // 20)

    # Handing such small ops between threads would cost more than they do.
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        scores = run(tf.constant(labels)).numpy().astype(np.float64)
    truth = np.bincount(labels.flat, minlength=case.keys) / labels.size
    seen = truth > 0
    learned = scores - np.logaddexp.reduce(scores)
    return float(np.sum(truth[seen] * (np.log(truth[seen]) - learned[seen])))


def sampled_softmax(case: Case, sampler: Any) -> Callable[..., tf.Tensor]:
    return lambda table, labels: table.sampled_softmax_loss(
        labels, tf.ones([case.batch, 1]), case.num_samples, sampler=sampler
    )


@contextlib.contextmanager
def _options_for(store: str) -> Iterator[dict[str, Any]]:
    if store == "remote":
        with carls.Server() as server:
            yield {"name": "scores", "service_address": server.address}
    else:
        devices = ["/CPU:0"] * 3 if store == "sharded" else []
        with mock.patch.object(strategies, "shard_devices", return_value=devices):
            yield {}


def run(only: str) -> dict[str, Any]:
    results = {}
    for store, case in itertools.product(("local", "remote", "sharded"), CASES + LARGE_CASES):
        name = f"{store}, {case.keys} keys, {case.num_samples} slots, {case.positives} positives"
        if only not in name:
            continue
        found = results[name] = {}
        for sampler_name, sampler in SAMPLERS.items():
            with _options_for(store) as options:
                found[sampler_name] = divergence(case, sampled_softmax(case, sampler), **options)
        worst = max(found, key=found.__getitem__)
        print(f"{name:52}{found[worst]:9.4f} at worst, with {worst}", flush=True)
    return results

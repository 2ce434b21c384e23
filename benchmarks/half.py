"""Steps and searches on 16-bit rows, beside the same on float32 rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import carls_ops as carls
from benchmarks import harness, ranking, training

ROWS = 2**20
DIM = 128
BATCH = 1024
Work = Callable[[int], Any]


def _table(dtype: str, **options: Any) -> carls.Table:
    values = harness.gaussian(np.random.default_rng(0), ROWS, DIM, deviation=0.05)
    return harness.table_of(values, dtype=dtype, **options)


def sampled_step(dtype: str, shared: bool, **options: Any) -> Work:
    random = np.random.default_rng(1)
    batches = [
        (
            harness.keys_of(training.zipf_ids(random, ROWS, BATCH)),
            harness.gaussian(random, BATCH, DIM),
        )
        for _ in range(harness.BATCHES)
    ]
    sampler = carls.samplers.log_uniform() if shared else carls.samplers.uniform(shared=False)
    step = training.our_step(_table(dtype, **options), 1025 if shared else 64, sampler)
    return harness.on_batches(step, batches)


def search(dtype: str, queries: int) -> Work:
    random, table = np.random.default_rng(1), _table(dtype)
    batches = [[harness.gaussian(random, queries, DIM)] for _ in range(harness.BATCHES)]
    return harness.on_batches(lambda inputs: table.top_k(inputs, 100), batches)


def exact_loss(dtype: str) -> Work:
    random, table = np.random.default_rng(1), _table(dtype)
    batch = harness.keys_of(random.integers(ROWS, size=64)), harness.gaussian(random, 64, DIM)
    return harness.on_batches(table.softmax_loss, [batch])


def pooled(dtype: str, work: str) -> Work:
    return ranking.Task(ranking.Shape()).ours(dtype=dtype)[work]


WORK: dict[str, Callable[[str], Work]] = {
    "pooled step": partial(pooled, work="step"),
    "pooled lookup": partial(pooled, work="forward"),
    "step, shared": partial(sampled_step, shared=True),
    "step, per example": partial(sampled_step, shared=False),
    "step, per example, Adam": partial(
        sampled_step, shared=False, optimizer=carls.optimizers.adam()
    ),
    "top 100, 1 query": partial(search, queries=1),
    "top 100, 256 queries": partial(search, queries=256),
    "exact loss of 64 examples": exact_loss,
}


def _race(make: Callable[[str], Work], dtype: str) -> harness.Race:
    return harness.Race(make(dtype), {"float32": make("float32")})


RACES = {
    f"{dtype}: {name}": partial(_race, make, dtype)
    for dtype in ("float16", "bfloat16")
    for name, make in WORK.items()
}

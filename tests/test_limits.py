"""Each stated limit, in a process with little memory and time: at it, and past it."""

import resource
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from servers import tables_on
from support import run_python, table_of, train

import carls_ops as carls

pytestmark = pytest.mark.one_store
SPARE_BYTES = 2 << 30
CPU_SECONDS = 120
ONE = [[1.0]]


def wide(dim):
    table = carls.Table(dim)
    train(table, lambda: table.sampled_softmax_loss(["a"], table.lookup(["b"]), 4))
    return table.top_k(tf.ones(dim), 1)


def long_key(size):
    table = carls.Table(1)
    table.add([b"k" * size])
    assert len(table.to_tensors()[0][0].numpy()) == size


def loss(count, **sampler):
    table = table_of(ONE * 9)
    sampler = carls.samplers.uniform(**sampler)
    train(table, lambda: table.sampled_softmax_loss(["k0"], ONE, count, sampler=sampler))
    table.flush()


# Each call is made with the limit, and with one more.
LIMITS = [
    ("dim", 16384, wide),
    ("key", 65536, long_key),
    ("num_samples", 2**20, loss),
    ("num_samples", 2**20, lambda count: loss(count, shared=False, unique=True)),
    ("num_samples", 2**20, lambda count: table_of(ONE).sampled_logits(["k0"], ONE, count)),
    ("k", 2**20, lambda k: table_of(ONE).top_k(ONE, k)),
    ("n", 2**20, lambda n: table_of(ONE).sample(ONE, n)),
    ("n", 2**20, lambda n: table_of(ONE).sample_negatives(n)),
    ("min_count", 65535, lambda count: table_of(ONE, min_count=count)),
    ("max_size", 2**30, lambda size: table_of(ONE, max_size=size)),
    ("counts", 2**62, lambda count: table_of(ONE).assign(["k0"], ONE, counts=count)),
    (
        "power",
        4,
        lambda power: table_of(ONE).sample_negatives(1, sampler=carls.samplers.frequency(power)),
    ),
]
# Within every limit, but not within the memory.
TOO_BIG = [
    lambda: table_of(ONE).top_k(tf.ones([4096, 1]), 2**20),
    lambda: table_of(ONE).sampled_logits(["k0"] * 1000, tf.ones([1000, 1]), 2**20),
    lambda: table_of(ONE).sampled_softmax_loss(["k0"] * 2048, tf.ones([2048, 1]), 2**20),
    lambda: carls.Table(16384, key_dtype="int64").add(np.arange(2**20)),
    lambda: carls.Table(16384, key_dtype="int64").lookup(np.arange(2**20)),
]


def try_all():
    wide(1)  # Starts the threads, whose stacks count.
    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (held + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    for store in ("local", "remote", "sharded"):
        for name, limit, call in LIMITS:
            with tables_on(store):
                call(limit)
                with pytest.raises((ValueError, tf.errors.InvalidArgumentError)) as refusal:
                    call(limit + 1)
            assert all(str(part) in str(refusal.value) for part in (name, limit, limit + 1)), (
                refusal
            )
        for call in TOO_BIG:
            with tables_on(store), pytest.raises(tf.errors.ResourceExhaustedError):
                call()


@pytest.mark.gigabytes(3)
def test_a_limit_can_be_reached_and_past_it_comes_a_refusal():
    run_python(__file__)


if __name__ == "__main__":
    try_all()

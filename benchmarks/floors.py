"""The least time that this machine's arithmetic and memory allow each workload, in seconds."""

import dataclasses
import timeit

import tensorflow as tf

ROWS = 2**20


@dataclasses.dataclass(frozen=True)
class Machine:
    flops: float
    bandwidth: float


def measure() -> Machine:
    """Takes the best of several large matrix products, and of several sums over a gigabyte."""
    matrix, array = tf.random.normal([2048, 2048]), tf.ones([2**28])
    product = min(timeit.repeat(lambda: tf.matmul(matrix, matrix), number=1, repeat=15))
    total = min(timeit.repeat(lambda: tf.reduce_sum(array), number=1, repeat=10))
    return Machine(2 * 2048**3 / product, 2**30 / total)


def shared_step(machine: Machine) -> float:
    """Three products, over the about 720 distinct rows among 1,024 log-uniform draws."""
    return 3 * 2 * 1024 * 720 * 128 / machine.flops


def per_example_step(machine: Machine) -> float:
    """Each slot's row is read, and then it and its accumulator are read and written."""
    return 5 * 1024 * 64 * 512 / machine.bandwidth


def search(queries: int, machine: Machine) -> float:
    """A byte a value is read, and byte arithmetic is taken as four times as fast as float32."""
    return max(ROWS * 128 / machine.bandwidth, 2 * queries * ROWS * 128 / (4 * machine.flops))


def lookup(machine: Machine) -> float:
    """The rows are read and written."""
    return 2 * 65536 * 256 / machine.bandwidth

"""What several test files need."""

import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import pytest
import tensorflow as tf
from forks import Fork

import carls_ops as carls

ROOT = Path(__file__).parent.parent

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
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
# The kernels' own tests have every sampler. These have every way to get a draw to a loss.
WAYS_TO_DRAW = [
    "frequency-shared",
    "log_uniform-own",
    "uniform-shared-unique",
    "frequency-own-unique",
]
every_way_to_draw = pytest.mark.parametrize(
    "sampler", [SAMPLERS[name] for name in WAYS_TO_DRAW], ids=WAYS_TO_DRAW
)
both_modes = pytest.mark.parametrize(
    "sampler", [SAMPLERS["frequency-shared"], SAMPLERS["frequency-own"]], ids=["shared", "own"]
)
eager_and_traced = pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function], ids=["eager", "traced"]
)


unsharded = pytest.mark.unsharded


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def names(count):
    return [f"k{i}".encode() for i in range(count)]


def table_of(values, keys=None, **options):
    """Returns a table with these rows, by default under the keys k0, k1 and so on."""
    values = np.asarray(values, np.float32)
    table = carls.Table(values.shape[1], **{"seed": 1, **options})
    table.assign(names(len(values)) if keys is None else keys, values)
    return table


def plain_table(dim=2, **options):
    """Returns a table whose rows are minus the sum of their gradients."""
    defaults = {"initializer": carls.initializers.zeros(), "optimizer": carls.optimizers.sgd(1.0)}
    return carls.Table(dim, **{**defaults, **options})


def train(table, compute_loss):
    with tf.GradientTape() as tape:
        loss = compute_loss()
    tape.gradient(loss, table.trainable_variables)
    return loss


def trained_gradient(table, tape, target, source, *upstream):
    """Returns the gradient for `source`, of a pass that trains the table too."""
    return tape.gradient(target, [source, table.trainable_variables], *upstream)[0]


def repeated(function, times, spec=tf.float32):
    """Returns function(0), function(1) and so on, stacked.

    It runs on one thread, since handing such small ops between threads costs more than they do.
    """
    loop = tf.function(lambda: tf.map_fn(function, tf.range(times), fn_output_signature=spec))
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        return loop()


def count(table, keys):
    """Counts the keys, with a gradient of zero."""
    train(table, lambda: 0 * table.lookup(keys))


def rows_of(table):
    keys, values = table.to_tensors()
    return dict(zip(keys.numpy().tolist(), values.numpy().tolist(), strict=True))


def state_of(table):
    keys, values = table.to_tensors()
    return (
        keys.numpy().tolist(),
        values.numpy().tobytes(),
        table.counts(keys).numpy().tolist(),
        int(table.step),
    )


def by_shard(table, keys):
    """Returns the order of `to_tensors`, for keys that were added in this one."""
    if "shard_rows" not in table.stats():
        return keys
    return (
        tf.concat(table._backend._route(tf.constant(keys, table.key_dtype))[0], 0).numpy().tolist()
    )


def saved_bytes(table):
    return b"".join(table.snapshot().parts.numpy())


def assert_close(actual, expected, tolerance=1e-5):
    """Compares relative to the largest expected value."""
    expected = np.asarray(expected, np.float64)
    assert np.shape(actual) == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def run_python(*arguments, code=None, check=True, fresh=False, **options):
    """Runs Python in another process, on `code` if that is given.

    With `fresh` or any of `subprocess`'s options, that is a new interpreter, which takes seconds.
    """
    if code is not None:
        arguments = ("-c", textwrap.dedent(code), *arguments)
    arguments = [str(argument) for argument in arguments]
    with NamedTemporaryFile("w+") as stdout, NamedTemporaryFile("w+") as stderr:
        if fresh or options:
            path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
            options.setdefault("env", {**os.environ, "PYTHONPATH": path})
            command = [sys.executable, *arguments]
            status = subprocess.call(command, stdout=stdout, stderr=stderr, timeout=600, **options)
        else:
            status = Fork(arguments, stdout, stderr).wait(600)
        output = (Path(file.name).read_text() for file in (stdout, stderr))
        result = subprocess.CompletedProcess(arguments, status, *output)
    if check:
        assert result.returncode == 0, result.stdout + result.stderr
    return result

"""Importing and packaging."""

import os

import pytest
import tensorflow as tf
from support import run_python

import carls_ops as carls
from tools.build import job_count

pytestmark = pytest.mark.one_store


def test_importing_initialises_no_device_and_needs_no_pandas():
    # Each of these raises once TensorFlow has set its devices up.
    run_python(
        fresh=True,
        code="""
        import sys
        sys.modules["pandas"] = sys.modules["pyarrow"] = None
        import carls_ops as carls, tensorflow as tf
        carls.samplers.frequency(), carls.optimizers.adagrad(), carls.build_info()
        tf.config.threading.set_intra_op_parallelism_threads(3)
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        assert len(carls.Table(2)) == 0
        assert carls.Table(2).contains([{"a"}, None]).to_list() == [[False], []]
        """,
    )


def test_another_tensorflow_is_an_import_error_that_says_what_to_do():
    result = run_python(
        fresh=True,
        code="import tensorflow as tf; tf.__version__ = '2.99.1'; import carls_ops",
        check=False,
    )
    error = result.stderr.splitlines()[-1]
    assert error.startswith("ImportError")
    assert all(
        part in error for part in ("2.99.1", tf.__version__, "pip install --no-build-isolation")
    )


def test_build_info():
    info = carls.build_info()
    assert info["tensorflow"] == tf.__version__
    assert info["instruction_set"] == carls._base.native.kernels.supported_instruction_sets()[0]


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        ({"cpu.max": "max 100000", "memory.max": "max"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"memory.max": 4 << 30}, 4),
        ({"memory/memory.limit_in_bytes": 1 << 20}, 1),
    ],
)
def test_a_build_keeps_to_a_containers_limits(tmp_path, monkeypatch, files, jobs):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20)
    assert job_count(tmp_path) == jobs

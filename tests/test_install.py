"""Importing and packaging."""

import pytest
import tensorflow as tf
from support import run_python

import carls_ops as carls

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

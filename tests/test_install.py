"""Importing and packaging."""

import shutil
import subprocess
import sys
import zipfile

import pytest
import tensorflow as tf
from support import ROOT, run_python

import carls_ops as carls

pytestmark = pytest.mark.one_store


def test_importing_initialises_no_device():
    # Each of these raises once TensorFlow has set its devices up.
    run_python(
        code="""
        import carls_ops as carls, tensorflow as tf
        carls.samplers.frequency(), carls.optimizers.adagrad(), carls.build_info()
        tf.config.threading.set_intra_op_parallelism_threads(3)
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        assert len(carls.Table(2)) == 0
        """
    )


def test_another_tensorflow_is_an_import_error_that_says_what_to_do():
    result = run_python(
        code="import tensorflow as tf; tf.__version__ = '2.99.1'; import carls_ops", check=False
    )
    error = result.stderr.splitlines()[-1]
    assert error.startswith("ImportError")
    assert all(
        part in error for part in ("2.99.1", tf.__version__, "pip install --no-build-isolation")
    )


def test_build_info():
    info = carls.build_info()
    assert info["tensorflow"] == tf.__version__
    assert info["instruction_set"] == carls._native.kernels.supported_instruction_sets()[0]


@pytest.mark.skipif(not (ROOT / "build").exists(), reason="needs the objects of `make build`")
def test_a_wheel_pins_tensorflow_and_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    generated = ["*.so", "*_pb2.py*", "_build.py", "*.egg-info", "lib.*"]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", *generated))
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--wheel-dir", tmp_path]
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, source], check=True)
    (path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(tmp_path / "site")
    (metadata,) = (tmp_path / "site").glob("*.dist-info/METADATA")
    series = ".".join(tf.__version__.split(".")[:2])
    assert f"=={series}.*" in metadata.read_text().split("Requires-Dist: tensorflow")[1].split()[0]
    code = """
        import carls_ops as carls
        with carls.Server() as server:
            table = carls.Table(2, name="t", service_address=server.address)
            table.add(["a"])
            print(carls.__file__, len(table))
        """
    found = run_python(code=code, cwd=tmp_path / "site").stdout.split()
    assert found == [str(tmp_path / "site/carls_ops/__init__.py"), "1"]

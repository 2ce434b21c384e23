"""Loads the compiled library, once it is known to fit the installed TensorFlow."""

import importlib
import importlib.util
from typing import Any

import tensorflow as tf


def _load() -> tuple[str, Any, Any]:
    spec = importlib.util.find_spec("carls_ops._kernels")
    if spec is None:
        raise ImportError(
            "carls_ops was imported from a source tree that has not been built. "
            "Run `make build` there, or import the installed package from another directory."
        )
    built_for = importlib.import_module("carls_ops._build").TENSORFLOW_VERSION
    if built_for.split(".")[:2] != tf.__version__.split(".")[:2]:
        series = ".".join(built_for.split(".")[:2])
        raise ImportError(
            f"carls-ops was compiled for TensorFlow {built_for}, but {tf.__version__} is "
            f"installed. Either run `pip install 'tensorflow=={series}.*'`, or compile it for this "
            "version: `pip install --no-build-isolation --no-cache-dir --no-deps "
            "--force-reinstall SOURCE`, where SOURCE is the path or git URL of carls-ops."
        )
    # In this order: TensorFlow only wraps the ops that register while it loads the file.
    library = tf.load_op_library(spec.origin)
    return built_for, library, importlib.import_module(spec.name)


_built_for, ops, kernels = _load()


def build_info() -> dict[str, str]:
    """Returns the TensorFlow version and compiler of this build, and the instruction set in use."""
    return {
        "tensorflow": _built_for,
        "compiler": kernels.COMPILER,
        "instruction_set": kernels.instruction_set(),
    }

"""The compiled library's ops. It leans on TensorFlow's internals."""

import sys
import types
from typing import Any

from tensorflow.core.framework import op_def_pb2
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.framework import _pywrap_python_op_gen

from carls_lite._native import BUILT_FOR, kernels

__all__ = ["build_info", "kernels", "ops"]


def _wrap_ops() -> Any:
    """As `tf.load_op_library`, which would miss the ops if carls_lite had loaded them first."""
    listed = pywrap_tf_session.TF_GetAllOpList()
    every = op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(listed))
    pywrap_tf_session.TF_DeleteBuffer(listed)
    ours = op_def_pb2.OpList(op=[op for op in every.op if op.name.startswith("Carls")])
    module = types.ModuleType("carls_ops._ops")
    exec(_pywrap_python_op_gen.GetPythonWrappers(ours.SerializeToString()), vars(module))
    # AutoGraph leaves the functions of such a module as they are.
    vars(module)["_IS_TENSORFLOW_PLUGIN"] = True
    sys.modules[module.__name__] = module
    return module


ops = _wrap_ops()


def build_info() -> dict[str, str]:
    """Returns the TensorFlow version and compiler of this build, and the instruction set in use."""
    return {
        "tensorflow": BUILT_FOR,
        "compiler": kernels.COMPILER,
        "instruction_set": kernels.instruction_set(),
    }

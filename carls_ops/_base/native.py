"""The compiled library's ops."""

import atexit

from carls_lite._native import BUILT_FOR, kernels
from carls_ops._base import internals

__all__ = ["build_info", "kernels", "ops"]

if BUILT_FOR is None:
    raise ImportError(
        "carls-lite was installed over carls-ops, which already contains it. "
        "Run `pip uninstall carls-lite carls-ops`, and then install carls-ops again."
    )

ops = internals.wrap_ops("Carls", "carls_ops._ops")
# Python need not destroy a table before it exits.
atexit.register(kernels.send_last_steps)


def build_info() -> dict[str, str]:
    """Returns the TensorFlow version and compiler of this build, and the instruction set in use."""
    return {
        "tensorflow": BUILT_FOR,
        "compiler": kernels.COMPILER,
        "instruction_set": kernels.instruction_set(),
    }

"""Loads the compiled library. That of carls-ops must first be known to fit TensorFlow."""

import ctypes
import functools
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any


def _tensorflow_folder() -> Path:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        raise ImportError("carls-ops needs the libraries of TensorFlow, which is not installed.")
    return Path(spec.origin).parent


def _installed_version() -> str:
    if "tensorflow" in sys.modules:
        return sys.modules["tensorflow"].__version__
    from importlib import metadata  # It takes a while to import.

    beside = [str(_tensorflow_folder().parent)]
    for name in ("tensorflow", "tensorflow-cpu", "tf-nightly"):
        for found in metadata.distributions(name=name, path=beside):
            return found.version
    return importlib.import_module("tensorflow").__version__


def _load() -> tuple[str | None, Any]:
    if importlib.util.find_spec("carls_lite._kernels") is None:
        raise ImportError(
            "carls-ops was imported from a source tree that has not been built. "
            "Run `make build` there, or import the installed package from another directory."
        )
    built_for = importlib.import_module("carls_lite._build").TENSORFLOW_VERSION
    if built_for is None:  # The wheel of carls-lite holds all that the library needs.
        return None, importlib.import_module("carls_lite._kernels")
    if built_for.split(".")[:2] != (installed := _installed_version()).split(".")[:2]:
        series = ".".join(built_for.split(".")[:2])
        raise ImportError(
            f"carls-ops was compiled for TensorFlow {built_for}, but {installed} is "
            f"installed. Either run `pip install 'tensorflow=={series}.*'`, or compile it for this "
            "version: `pip install --no-build-isolation --no-cache-dir --no-deps "
            "--force-reinstall SOURCE`, where SOURCE is the path or git URL of carls-ops."
        )
    if "tensorflow" in sys.modules:
        return built_for, importlib.import_module("carls_lite._kernels")
    ctypes.CDLL(str(_tensorflow_folder() / "libtensorflow_framework.so.2"))
    library = importlib.import_module("carls_lite._kernels")
    library.release_library_pages()
    return built_for, library


if not re.fullmatch(r"([1-9][0-9]{0,8})?", _threads := os.environ.get("CARLS_NUM_THREADS", "")):
    raise ValueError(f"CARLS_NUM_THREADS is {_threads!r}, but must be a whole number from 1 up.")

# While Python imports the package of the module that it is to run, the first argument is "-m".
COMMAND = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
COMMAND = os.path.basename(COMMAND).removeprefix("-m")
IMPORTS_TENSORFLOW = sys.argv[1:2] in (["convert"], ["fit"])
if COMMAND in ("carls-ops", "carls_ops", "carls_lite"):
    # TensorFlow's library prints notices from its load on. A server's warnings go the same way.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3" if IMPORTS_TENSORFLOW else "1")

BUILT_FOR, kernels = _load()


@functools.cache
def load_grpc() -> None:
    """Comes before any use of a server. Without that library, the use says what to install."""
    if BUILT_FOR is None or "tensorflow" in sys.modules:
        return
    if (library := _tensorflow_folder() / "libtensorflow_cc.so.2").exists():
        ctypes.CDLL(str(library))
        kernels.release_library_pages()

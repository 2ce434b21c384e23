"""Finds the TensorFlow to build against, in the Python that PYTHON_BIN_PATH names."""

_BUILD = """\
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

py_runtime(name = "runtime", interpreter_path = {python}, python_version = "PY3")

py_runtime_pair(name = "runtimes", py3_runtime = ":runtime")

toolchain(
    name = "python_toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)
"""

_CANNOT_BUILD = """\
{python} cannot build carls-ops. Install tensorflow, pybind11 and grpcio-tools in it, or set \
PYTHON_BIN_PATH to a Python that has them.
{error}"""

_FIND_TENSORFLOW = """\
import grpc_tools, importlib.util, pybind11
print(importlib.util.find_spec("tensorflow").submodule_search_locations[0])"""

_FLAGS = ["CXX", "CXXFLAGS", "LDFLAGS"]

def _quoted(value):
    """For a genrule's command."""
    return "'{}'".format(str(value).replace("'", "'\\''").replace("$", "$$"))

def _tensorflow_impl(ctx):
    python = ctx.os.environ.get("PYTHON_BIN_PATH") or str(ctx.which("python3"))
    if not python.startswith("/"):
        fail("Set PYTHON_BIN_PATH to the absolute path of a Python with TensorFlow. Got:", python)
    result = ctx.execute([python, "-c", _FIND_TENSORFLOW])
    if result.return_code:
        fail(_CANNOT_BUILD.format(python = python, error = result.stderr))

    # TensorFlow's 20,000 headers are too many to link into the sandbox, so this one stands for them.
    # It changes with the version.
    header = result.stdout.strip() + "/include/tensorflow/core/public/release_version.h"
    ctx.watch(header)
    settings = {name: ctx.os.environ[name] for name in _FLAGS if name in ctx.os.environ}
    settings["TENSORFLOW_HEADERS"] = hash(ctx.read(header))
    environment = " ".join(["{}={}".format(name, _quoted(value)) for name, value in settings.items()])
    ctx.file("toolchain.bzl", "PYTHON = {}\nENVIRONMENT = {}\n".format(repr(_quoted(python)), repr(environment)))
    ctx.file("BUILD.bazel", _BUILD.format(python = repr(python)))

_tensorflow = repository_rule(
    implementation = _tensorflow_impl,
    environ = _FLAGS + ["PATH", "PYTHON_BIN_PATH"],
)

def carls_workspace():
    """Declares @carls_tensorflow. Call it from the WORKSPACE."""
    _tensorflow(name = "carls_tensorflow")

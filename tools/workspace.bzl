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

def _tensorflow_impl(ctx):
    python = ctx.os.environ.get("PYTHON_BIN_PATH") or str(ctx.which("python3"))
    if not python.startswith("/"):
        fail("Set PYTHON_BIN_PATH to the absolute path of a Python with TensorFlow. Got:", python)
    result = ctx.execute([python, ctx.attr._script])
    if result.return_code:
        fail(_CANNOT_BUILD.format(python = python, error = result.stderr))
    toolchain = json.decode(result.stdout)

    # TensorFlow's 20,000 headers are too many to link into each sandbox, so its version stands for
    # them in every action. This header changes with the version.
    ctx.watch(toolchain["header_links"]["tf"] + "/tensorflow/core/public/release_version.h")
    ctx.file("toolchain.bzl", "PYTHON = {}\nTOOLCHAIN = struct(**{})\n".format(repr(python), toolchain))
    ctx.file("BUILD.bazel", _BUILD.format(python = repr(python)))

_tensorflow = repository_rule(
    implementation = _tensorflow_impl,
    attrs = {"_script": attr.label(default = "//tools:toolchain.py")},
    environ = ["CXX", "CXXFLAGS", "LDFLAGS", "PATH", "PYTHON_BIN_PATH"],
)

def carls_workspace():
    """Declares @carls_tensorflow. Call it from the WORKSPACE."""
    _tensorflow(name = "carls_tensorflow")

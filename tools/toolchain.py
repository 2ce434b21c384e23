"""Finds the compiler, and the headers and flags of the TensorFlow at hand."""

import dataclasses
import importlib.metadata
import os
import shlex
import sys
import sysconfig
from pathlib import Path

# Under TensorFlow's headers. Highway and gRPC had the longer names until 2.21.
BUNDLED_HEADERS = [
    "external/highway",
    "external/com_google_highway",
    "external/grpc/include",
    "external/com_github_grpc_grpc/include",
    "external/farmhash_archive/src",
    "external/boringssl/src/include",
]


@dataclasses.dataclass
class Toolchain:
    """The compiler must run in a folder that holds `kernels` and the `header_links`.

    No command then names the checkout or the environment, so the libraries hold neither path, and
    ccache can share objects between make, pip and Bazel.
    """

    tensorflow_version: str
    compiler: list[str]
    header_links: dict[str, str]
    compile_flags: list[str]
    link_flags: list[str]
    # For a program. A library finds TensorFlow already loaded.
    rpath_flag: str


def installed_tensorflow() -> tuple[str, str]:
    """Returns the name and version of the distribution that provides TensorFlow."""
    for name in ("tensorflow", "tensorflow-cpu"):
        try:
            return name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    sys.exit(f"carls-ops is compiled against TensorFlow, which {sys.executable} does not have.")


def find_toolchain() -> Toolchain:
    version = installed_tensorflow()[1]
    import pybind11
    import tensorflow as tf

    include = Path(tf.sysconfig.get_include())
    links = {
        "tf": str(include),
        "pybind": pybind11.get_include(),
        "python": sysconfig.get_path("include"),
    }
    bundled = [f"tf/{folder}" for folder in BUNDLED_HEADERS if (include / folder).is_dir()]
    defines = [flag for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")]
    if tuple(map(int, version.split(".")[:2])) < (2, 22):
        defines.append("-DCARLS_DEFINE_HIGHWAY_RUNTIME")
    return Toolchain(
        tensorflow_version=version,
        compiler=shlex.split(os.environ.get("CXX", "c++")),
        header_links=links,
        compile_flags=[
            *defines,
            # As system headers, they stay out of our warnings.
            *(f"-isystem{folder}" for folder in ["tf", *bundled, "pybind", "python"]),
            *shlex.split(os.environ.get("CXXFLAGS", "")),
        ],
        link_flags=[*tf.sysconfig.get_link_flags(), *shlex.split(os.environ.get("LDFLAGS", ""))],
        rpath_flag=f"-Wl,-rpath,{tf.sysconfig.get_lib()}",
    )

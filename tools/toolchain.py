"""Finds a compiler and the C++ libraries: those inside TensorFlow, or conda-forge's."""

import dataclasses
import importlib.metadata
import os
import platform
import shlex
import shutil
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

    tensorflow_version: str | None
    compiler: list[str]
    header_links: dict[str, str]
    compile_flags: list[str]
    link_flags: list[str]
    grpc_link_flags: list[str]
    # For a program. A library finds the others already loaded, or beside it.
    rpath_flag: str


def installed_tensorflow() -> tuple[str, str]:
    """Returns the name and version of the distribution that provides TensorFlow."""
    for name in ("tensorflow", "tensorflow-cpu"):
        try:
            return name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    sys.exit(f"carls-ops is compiled against TensorFlow, which {sys.executable} does not have.")


def tensorflows_toolchain() -> Toolchain:
    """Two copies of Abseil cannot share types, so whatever is linked with the ops takes these."""
    version = installed_tensorflow()[1]
    import tensorflow as tf

    include = Path(tf.sysconfig.get_include())
    links = {"tf": str(include), **_binding_headers()}
    bundled = [f"tf/{folder}" for folder in BUNDLED_HEADERS if (include / folder).is_dir()]
    defines = [flag for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")]
    if tuple(map(int, version.split(".")[:2])) < (2, 22):
        defines.append("-DCARLS_DEFINE_HIGHWAY_RUNTIME")
    return Toolchain(
        tensorflow_version=version,
        compiler=_words_of("CXX") or ["c++"],
        header_links=links,
        compile_flags=[
            *defines,
            # As system headers, they stay out of our warnings.
            *(f"-isystem{folder}" for folder in ["tf", *bundled, "pybind", "python"]),
            *_words_of("CXXFLAGS"),
        ],
        link_flags=[*tf.sysconfig.get_link_flags(), *_words_of("LDFLAGS")],
        # gRPC is spread over both of TensorFlow's libraries.
        grpc_link_flags=["-l:libtensorflow_cc.so.2"],
        rpath_flag=f"-Wl,-rpath,{tf.sysconfig.get_lib()}",
    )


def condas_toolchain() -> Toolchain:
    """That of the environment that runs this. Its compiler targets an old glibc."""
    prefix = Path(sys.prefix)
    links = {"conda": str(prefix / "include"), **_binding_headers()}
    abseil = sorted(f"-l:{path.name}" for path in prefix.glob("lib/libabsl_*.so"))
    compiler = str(prefix / f"bin/{platform.machine()}-conda-linux-gnu-c++")
    return Toolchain(
        tensorflow_version=None,
        compiler=["ccache", compiler] if shutil.which("ccache") else [compiler],
        header_links=links,
        compile_flags=[
            # The wheel has its own C++ runtime, and so shares no state with other pybind11 modules.
            '-DPYBIND11_COMPILER_TYPE="_carls"',
            *(f"-isystem{folder}" for folder in links),
            *_words_of("CXXFLAGS"),
        ],
        link_flags=[f"-L{prefix}/lib", "-Wl,--as-needed", "-lprotobuf", "-lhwy", *abseil],
        grpc_link_flags=["-lgrpc++", "-lgrpc", "-lgpr", "-lcrypto"],
        rpath_flag=f"-Wl,-rpath,{prefix}/lib",
    )


def _binding_headers() -> dict[str, str]:
    import pybind11

    return {"pybind": pybind11.get_include(), "python": sysconfig.get_path("include")}


def _words_of(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))

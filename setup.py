"""Builds the kernels for the TensorFlow at hand."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# pip runs this file without its folder on the path.
sys.path.insert(0, str(Path(__file__).parent))

from tools.build import build_package
from tools.toolchain import installed_tensorflow

# `make oldest-test` reads this list. TensorFlow admits NumPy 1.26, but crashes on it.
FLOORS = [
    "aiohttp>=3.13.3",
    "keras>=3.12",
    "numpy>=2.0",
    "prometheus-client>=0.20",
    "protobuf>=6.31.1",
    "tqdm>=4.66",
    "webencodings>=0.5.1",
    "xopen>=2.1",
]


def requirements() -> list[str]:
    name, version = installed_tensorflow()
    major, minor = version.split(".")[:2]
    return [f"{name}=={major}.{minor}.*", *FLOORS]


class BuildKernels(build_ext):
    def run(self) -> None:
        build_package(Path("build/kernels"), Path(self.get_ext_fullpath(self.extensions[0].name)))


setup(
    install_requires=requirements(),
    ext_modules=[Extension("carls_lite._kernels", [])],
    cmdclass={"build_ext": BuildKernels},
)

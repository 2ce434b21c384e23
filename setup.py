"""Builds the kernels for the TensorFlow at hand."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# pip runs this file without its folder on the path.
sys.path.insert(0, str(Path(__file__).parent))

from tools import floors
from tools.build import build_package
from tools.toolchain import installed_tensorflow


def requirements() -> list[str]:
    name, version = installed_tensorflow()
    major, minor = version.split(".")[:2]
    return [f"{name}=={major}.{minor}.*", *floors.OF_OPS]


class BuildKernels(build_ext):
    def run(self) -> None:
        build_package(Path("build/kernels"), Path(self.get_ext_fullpath(self.extensions[0].name)))


setup(
    install_requires=requirements(),
    ext_modules=[Extension("carls_lite._kernels", [])],
    cmdclass={"build_ext": BuildKernels},
)

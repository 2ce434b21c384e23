"""Generates the protos' code and compiles the kernels for the TensorFlow at hand."""

import os
import runpy
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# pip runs this file without its folder on the path.
sys.path.insert(0, str(Path(__file__).parent))

from tools.generate import generate, write_if_changed
from tools.toolchain import find_toolchain, installed_tensorflow

RECIPE = runpy.run_path("tools/recipe.bzl")
PROTOS, SOURCES, GRPC_SOURCES, OP_SOURCES = (
    sorted(Path().glob(RECIPE[name]))
    for name in ("PROTOS", "SOURCES", "GRPC_SOURCES", "OP_SOURCES")
)
# `make oldest-test` reads this line. TensorFlow admits NumPy 1.26, but crashes on it.
FLOORS = ["keras>=3.12", "numpy>=2.0", "protobuf>=6.31.1", "webencodings>=0.5.1", "xopen>=2.1"]
# A file that includes TensorFlow's op headers takes about this much to compile.
BYTES_PER_JOB = 1 << 30


def requirements() -> list[str]:
    name, version = installed_tensorflow()
    major, minor = version.split(".")[:2]
    return [f"{name}=={major}.{minor}.*", *FLOORS]


def job_count() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(os.cpu_count() or 1, memory // BYTES_PER_JOB))


class BuildKernels(build_ext):
    """Builds in parallel, and again only what a changed file or flag affects."""

    def run(self) -> None:
        self.work = Path(self.build_temp).resolve()
        self.toolchain = find_toolchain()
        library = Path(self.get_ext_fullpath(self.extensions[0].name))
        package = library.parent
        package.mkdir(parents=True, exist_ok=True)
        generate(
            root=Path(),
            protos=PROTOS,
            op_sources=OP_SOURCES,
            tensorflow_version=self.toolchain.tensorflow_version,
            python_out=package.parent,
            cpp_out=self.work / "generated",
        )

        # The slowest comes first, so that no core waits for it at the end.
        sources = [Path("generated/ops.cc"), Path("generated/descriptors.cc")]
        sources += [path for path in SOURCES if path not in OP_SOURCES + GRPC_SOURCES]
        objects = self.compile_all(sources + GRPC_SOURCES)
        self.link(library, objects[: len(sources)], "kernels.map", RECIPE["KERNELS_LINK_FLAGS"])
        # The dot keeps Python from taking this one for a module.
        transport = package / "libcarls.grpc.so"
        self.link(transport, objects[len(sources) :], "grpc.map", RECIPE["GRPC_LINK_FLAGS"])

    def compile_all(self, sources: list[Path]) -> list[Path]:
        toolchain = self.toolchain
        command = [*toolchain.compiler, *RECIPE["COMPILE_FLAGS"], *toolchain.compile_flags]
        settings = [toolchain.tensorflow_version, *toolchain.header_links.values(), *command]
        write_if_changed(self.work / "settings", shlex.join(settings))
        links = {
            "kernels": Path("kernels").resolve(),
            "generated": self.work / "generated",
            **toolchain.header_links,
        }
        with tempfile.TemporaryDirectory() as stage, ThreadPoolExecutor(job_count()) as pool:
            for name, folder in links.items():
                Path(stage, name).symlink_to(folder)
            return list(pool.map(lambda path: self.compile(command, path, Path(stage)), sources))

    def compile(self, command: list[str], source: Path, stage: Path) -> Path:
        target = self.work / source.with_suffix(".o")
        rule = target.with_suffix(".d")
        if target.exists() and rule.exists():
            names = shlex.split(rule.read_text().replace("\\\n", "").partition(": ")[2])
            inputs = [self.work / "settings", *(stage / name for name in names)]
            built = target.stat().st_mtime
            if all(path.exists() and path.stat().st_mtime < built for path in inputs):
                return target
        print(f"compiling {source}\n", end="", flush=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        files = ["-MMD", "-MF", rule, "-c", source, "-o", target]
        subprocess.run([*command, *files], cwd=stage, check=True)
        return target

    def link(self, library: Path, objects: list[Path], exports: str, flags: list[str]) -> None:
        # A process that has the old library loaded keeps it.
        linked = self.work / library.name
        subprocess.run(
            [
                *(*self.toolchain.compiler, "-shared", f"-Wl,--version-script=tools/{exports}"),
                *(*objects, *self.toolchain.link_flags, *flags, "-o", linked),
            ],
            check=True,
        )
        library.unlink(missing_ok=True)
        self.copy_file(str(linked), str(library))


setup(
    install_requires=requirements(),
    ext_modules=[Extension("carls_ops._kernels", [str(source) for source in SOURCES])],
    cmdclass={"build_ext": BuildKernels},
)

"""Generates the protos' code and compiles the kernels for the TensorFlow at hand."""

import importlib.metadata
import importlib.resources
import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PROTOS = sorted(Path("protos").rglob("*.proto"))
# A library of its own, loaded on first use: tensorflow-cpu has no gRPC to link to.
GRPC_SOURCES = sorted(Path("kernels/grpc").glob("*.cc"))
SOURCES = sorted(set(Path("kernels").rglob("*.cc")) - set(GRPC_SOURCES))
# A file that includes TensorFlow's op headers takes about this much to compile.
BYTES_PER_JOB = 1 << 30


def installed_tensorflow() -> tuple[str, str]:
    """Returns the name and version of the distribution that provides TensorFlow."""
    for name in ("tensorflow", "tensorflow-cpu"):
        try:
            return name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    sys.exit("carls-ops is compiled against TensorFlow, which is not installed.")


def requirements() -> list[str]:
    name, version = installed_tensorflow()
    major, minor = version.split(".")[:2]
    return [f"{name}=={major}.{minor}.*", "keras>=3.12", "numpy>=1.26", "protobuf>=6.31.1"]


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def tensorflow_flags() -> tuple[list[str], list[str]]:
    """Returns the flags to compile and to link with."""
    import pybind11
    import tensorflow as tf

    include = Path(tf.sysconfig.get_include())
    headers = [
        include,
        include / "external/highway",
        include / "external/farmhash_archive/src",
        include / "external/grpc/include",
        include / "external/boringssl/src/include",
        pybind11.get_include(),
        sysconfig.get_path("include"),
    ]
    flags = [flag for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")]
    # As system headers, they stay out of our warnings.
    return flags + [f"-isystem{path}" for path in headers], tf.sysconfig.get_link_flags()


def job_count() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(os.cpu_count() or 1, memory // BYTES_PER_JOB))


class BuildKernels(build_ext):
    """Builds in parallel, and again only what a changed file or flag affects."""

    def run(self) -> None:
        self.work = Path(self.build_temp)
        self.work.mkdir(parents=True, exist_ok=True)
        self.cxx = shlex.split(os.environ.get("CXX", "c++"))
        library = Path(self.get_ext_fullpath(self.extensions[0].name))
        package = library.parent
        package.mkdir(parents=True, exist_ok=True)

        version = installed_tensorflow()[1]
        write_if_changed(package / "_build.py", f'TENSORFLOW_VERSION = "{version}"\n')
        compile_flags, link_flags = tensorflow_flags()
        flags = [
            *("-std=c++17", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"),
            *("-Wall", "-Wextra", "-I.", *compile_flags),
            *shlex.split(os.environ.get("CXXFLAGS", "")),
        ]
        self.settings = self.work / "settings"
        write_if_changed(self.settings, shlex.join([version, *self.cxx, *flags]))

        sources = [*SOURCES, self.generate_protos(package.parent)]
        with ThreadPoolExecutor(job_count()) as pool:
            objects = list(pool.map(lambda path: self.compile(path, flags), sources + GRPC_SOURCES))
        link_flags += shlex.split(os.environ.get("LDFLAGS", ""))
        self.link(library, [*objects[: len(sources)], *link_flags, "-ldl"])
        # gRPC is spread over both of TensorFlow's libraries. The dot keeps Python from taking ours
        # for a module.
        arguments = [*objects[len(sources) :], *link_flags, "-l:libtensorflow_cc.so.2"]
        self.link(package / "libcarls.grpc.so", arguments)

    def link(self, library: Path, arguments: list[str | Path]) -> None:
        # A process that has the old library loaded keeps it.
        linked = self.work / library.name
        subprocess.run([*self.cxx, "-shared", *arguments, "-o", linked], check=True)
        library.unlink(missing_ok=True)
        self.copy_file(str(linked), str(library))

    def generate_protos(self, root: Path) -> Path:
        """Writes the Python modules under `root`, and returns C++ that holds the descriptors."""
        descriptors = self.work / "descriptors.pb"
        subprocess.run(
            [
                *(sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", "--include_imports"),
                f"-I{importlib.resources.files('grpc_tools') / '_proto'}",
                *(f"--python_out={root}", f"--pyi_out={root}"),
                *(f"--descriptor_set_out={descriptors}", *PROTOS),
            ],
            check=True,
        )
        data = descriptors.read_bytes()
        literal = "".join(f"\\{byte:03o}" for byte in data)
        source = self.work / "descriptors.cc"
        write_if_changed(
            source,
            '#include "kernels/config/proto.h"\n'
            f'const absl::string_view carls::kProtoDescriptors("{literal}", {len(data)});\n',
        )
        return source

    def compile(self, source: Path, flags: list[str]) -> Path:
        target = self.work / f"{source.parent.name}_{source.stem}.o"
        rule = target.with_suffix(".d")
        if target.exists() and rule.exists():
            inputs = [
                self.settings,
                *map(Path, shlex.split(rule.read_text().replace("\\\n", ""))[1:]),
            ]
            built = target.stat().st_mtime
            if all(path.exists() and path.stat().st_mtime < built for path in inputs):
                return target
        print(f"compiling {source}", flush=True)
        subprocess.run([*self.cxx, *flags, "-MMD", "-c", source, "-o", target], check=True)
        return target


setup(
    install_requires=requirements(),
    ext_modules=[Extension("carls_ops._kernels", [str(source) for source in SOURCES])],
    cmdclass={"build_ext": BuildKernels},
)

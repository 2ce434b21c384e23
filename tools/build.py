"""Compiles the kernels. Both wheels, Bazel, the unit tests and the sanitizers build through this.

`python -m tools.build FOLDER` writes the built parts of the packages under FOLDER.
"""

import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.generate import generate, write_if_changed
from tools.toolchain import Toolchain, tensorflows_toolchain

ROOT = Path(__file__).absolute().parent.parent
# Each includes only those before it.
FOLDERS = [
    *("simd", "base", "model", "rows", "writes", "sampling", "loss", "index", "scan", "search"),
    *("format", "platform", "store", "client", "config", "io", "service", "grpc", "remote"),
    *("table", "server", "shards", "ops", "python"),
]
FLAGS = ["-std=c++17", "-DNDEBUG", "-fvisibility=hidden", "-Wall", "-Wextra", "-I."]
# This one is about unnamed namespaces in what the compiler takes for headers.
FLAGS += ["-Wno-subobject-linkage", "-Wno-unknown-warning-option"]
RELEASE_FLAGS = ["-O3", "-fPIC", "-fno-math-errno"]
# A unit that includes TensorFlow's op headers takes about this much to compile.
BYTES_PER_JOB = 1 << 30

# The sources of each translation unit, by its name.
Units = Mapping[str, Sequence[str]]


def sources(folder: str, tests: bool = False) -> list[str]:
    found = sorted(path.name for path in (ROOT / folder).glob("*.cc"))
    return [f"{folder}/{name}" for name in found if name.endswith("_test.cc") == tests]


def units_of(folders: Sequence[str]) -> dict[str, Sequence[str]]:
    """A folder is one unit, since its headers cost more than its files do."""
    units: dict[str, Sequence[str]] = {}
    for folder in folders:
        found = sources(f"kernels/{folder}")
        if folder == "simd":  # Highway includes each file again for each instruction set.
            units |= {f"simd_{Path(source).stem}": [source] for source in found}
        else:
            units[folder] = found + ["generated/descriptors.cc"] * (folder == "config")
    return units


def job_count(groups: Path = Path("/sys/fs/cgroup")) -> int:
    """How many compilers the machine has cores and memory for, or the container that this is in."""

    def numbers(*names: str) -> list[int]:
        """A group without a limit has "max" or -1 for it."""
        texts = [(groups / name).read_text() for name in names if (groups / name).exists()]
        return [int(word) for word in " ".join(texts).split() if word.isdigit()]

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = min([memory, *numbers("memory.max", "memory/memory.limit_in_bytes")])
    limits = [len(os.sched_getaffinity(0)), memory // BYTES_PER_JOB]
    match numbers("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            limits.append(math.ceil(quota / period))
    return max(1, min(limits))


class Build:
    """Compiles in parallel, and again only what a changed file or flag affects."""

    def __init__(
        self,
        work: Path,
        flags: Sequence[str],
        toolchain: Toolchain | None = None,
        python_out: Path | None = None,
    ) -> None:
        self.work = work.absolute()
        self.toolchain = toolchain or tensorflows_toolchain()
        self._command = [*self.toolchain.compiler, *FLAGS, *flags, *self.toolchain.compile_flags]
        generate(ROOT / "protos", python_out or self.work, self.work / "generated")
        settings = [str(self.toolchain.tensorflow_version), *self.toolchain.header_links.values()]
        write_if_changed(self.work / "settings", shlex.join(settings + self._command))

    def compile(self, units: Units) -> dict[str, Path]:
        """Returns each unit's object. The later units are the slower, so they start first."""
        links = {name: ROOT / name for name in ("kernels", "sanitize", "tests")}
        links |= {"generated": self.work / "generated", **self.toolchain.header_links}
        with tempfile.TemporaryDirectory() as stage, ThreadPoolExecutor(job_count()) as pool:
            for name, folder in links.items():
                Path(stage, name).symlink_to(folder)
            started = {
                name: pool.submit(self._compile, name, units[name], Path(stage))
                for name in reversed(list(units))
            }
        return {name: started[name].result() for name in units}

    def _compile(self, name: str, files: Sequence[str], stage: Path) -> Path:
        unit = f"generated/{name}_unit.cc"
        write_if_changed(stage / unit, "".join(f'#include "{file}"\n' for file in files))
        target, rule = self.work / f"{name}.o", self.work / f"{name}.d"
        if rule.exists():
            inputs = shlex.split(rule.read_text().replace("\\\n", "").partition(": ")[2])
            if _is_newer(target, [self.work / "settings", *(stage / path for path in inputs)]):
                return target
        print(f"compiling {name}\n", end="", flush=True)
        command = [*self._command, "-MMD", "-MF", rule, "-c", unit, "-o", target]
        subprocess.run(command, cwd=stage, check=True)
        return target

    def link(self, name: str, objects: Sequence[Path], flags: Sequence[str]) -> Path:
        target = self.work / name
        if not _is_newer(target, objects):
            command = [*self.toolchain.compiler, *objects, *self.toolchain.link_flags, *flags]
            subprocess.run([*command, "-o", target], check=True)
        return target


def _is_newer(target: Path, inputs: Sequence[Path]) -> bool:
    return target.exists() and all(
        path.exists() and path.stat().st_mtime < target.stat().st_mtime for path in inputs
    )


def build_package(work: Path, library: Path) -> None:
    """Writes `library`, which is carls_lite._kernels, and all else that the packages need built."""
    root = library.parent.parent
    for proto in (ROOT / "protos").rglob("*.proto"):  # For clients in other languages.
        write_if_changed(root / proto.relative_to(ROOT / "protos"), proto.read_text())
    build_libraries(Build(work, RELEASE_FLAGS, python_out=root), library)


def build_libraries(build: Build, library: Path) -> None:
    """Writes the built parts of carls_lite. They have the ops if the toolchain has TensorFlow."""
    package, version = library.parent, build.toolchain.tensorflow_version
    write_if_changed(package / "_build.py", f"TENSORFLOW_VERSION = {version!r}\n")
    objects = build.compile(units_of([name for name in FOLDERS if version or name != "ops"]))
    # gRPC is a library of its own, loaded on first use: tensorflow-cpu has none to link to. The dot
    # keeps Python from taking it for a module.
    for target, name, parts, flags in (
        (
            package / "libcarls.grpc.so",
            "grpc",
            [objects.pop("grpc")],
            build.toolchain.grpc_link_flags,
        ),
        (library, "kernels", list(objects.values()), ["-ldl"]),
    ):
        exports = f"-Wl,--version-script={ROOT}/tools/{name}.map"
        linked = build.link(f"{name}.so", parts, ["-shared", exports, *flags])
        target.unlink(missing_ok=True)  # A process that has the old library loaded keeps it.
        shutil.copy(linked, target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        build_package(Path(scratch), Path(sys.argv[1], "carls_lite/_kernels.so"))

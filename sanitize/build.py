"""Compiles the kernels and a driver for each sanitizer, and again only what has changed."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import Executor, Future
from pathlib import Path

from sanitize import units
from tools.generate import compile_protos, descriptor_source, write_if_changed

WORK = Path("build/sanitize")
CXX = shlex.split(os.environ.get("CXX", "c++"))
# Importing it would take seconds.
TENSORFLOW = Path(importlib.util.find_spec("tensorflow").origin).parent
HEADERS = ("", "highway", "farmhash_archive/src", "grpc/include", "boringssl/src/include")
FLAGS = [
    *("-std=c++17", "-O0", "-g1", "-DNDEBUG", "-D_GLIBCXX_ASSERTIONS", "-fvisibility=hidden"),
    *("-Wall", "-Wextra", "-Werror", "-pipe", "-I.", "-include", "sanitize/prelude.h"),
    *(f"-isystem{TENSORFLOW / 'include' / (path and f'external/{path}')}" for path in HEADERS),
]
SANITIZERS = {
    "address": [
        *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
        # With these, g++ cannot compile the hash tables of Abseil. A null access still faults.
        "-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute",
    ],
    # Races do not depend on the instruction set, so one is enough.
    "thread": ["-fsanitize=thread", "-DHWY_COMPILE_ONLY_STATIC"],
}


def _sources(*folders: str) -> list[Path]:
    found = [path for folder in folders for path in sorted(Path(folder).glob("*.cc"))]
    # common/memory_transport.cc stands in for it.
    return [path for path in found if path != Path("kernels/service/transport.cc")]


def _is_newer(target: Path, inputs: list[Path]) -> bool:
    return target.exists() and all(
        path.exists() and path.stat().st_mtime < target.stat().st_mtime for path in inputs
    )


def _descriptors() -> Path:
    """Returns C++ that defines kProtoDescriptors."""
    WORK.mkdir(parents=True, exist_ok=True)
    descriptors = compile_protos(Path(), list(Path("protos").rglob("*.proto")), WORK)
    return write_if_changed(WORK / "descriptors.cc", descriptor_source(descriptors))


class Driver:
    """One sanitizer's program. Its parts start to compile on `pool` at once."""

    def __init__(self, sanitizer: str, pool: Executor) -> None:
        self._sanitizer = sanitizer
        self._folder = WORK / sanitizer
        self._has_grpc = sanitizer == "address"
        service = _sources("kernels/service", "kernels/config", "kernels/io")
        groups = [
            *units.group(_sources("sanitize/common", f"sanitize/{sanitizer}")),
            *units.group([*service, _descriptors()]),
            *units.group(_sources("kernels/table", "kernels/shards")),
            *units.group(_sources("kernels/grpc") if self._has_grpc else []),
            # Highway includes each of these again for each instruction set.
            *([source] for source in _sources("kernels/simd")),
        ]
        parts = [pool.submit(self._compile, group) for group in groups]
        self.program: Future[Path] = pool.submit(self._link, parts)

    def _compile(self, sources: list[Path]) -> list[Path]:
        flags = [*FLAGS, *SANITIZERS[self._sanitizer]]
        unit = write_if_changed(
            self._folder / f"{sources[0].parent.name}_{sources[0].stem}_{len(sources)}.cc",
            f"// {shlex.join([*CXX, *flags])}\n"
            + "".join(f'#include "{source}"\n' for source in sources),
        )
        target, rule = unit.with_suffix(".o"), unit.with_suffix(".d")
        if rule.exists():
            inputs = shlex.split(rule.read_text().replace("\\\n", ""))[1:]
            if _is_newer(target, [*map(Path, inputs), TENSORFLOW / "__init__.py"]):
                return [target]
        # The warning is about unnamed namespaces in what it takes for headers.
        command = [*CXX, *flags, "-Wno-subobject-linkage", "-MMD", "-c", unit, "-o", target]
        result = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if result.returncode == 0:
            return [target]
        if len(sources) == 1:
            sys.exit(result.stderr)
        objects = [path for source in sources for path in self._compile([source])]
        print(f"The files of {unit} compile only one by one, which is slow:\n{result.stderr}")
        return objects

    def _link(self, parts: list[Future[list[Path]]]) -> Path:
        objects = [path for part in parts for path in part.result()]
        program = self._folder / "driver"
        if _is_newer(program, objects):
            return program
        symbols = subprocess.check_output(["nm", "--defined-only", "-g", *objects], text=True)
        subprocess.run(
            [
                *(*CXX, *SANITIZERS[self._sanitizer], *objects, "-o", program),
                *(f"-Wl,--wrap={name}" for name in re.findall(r" __wrap_(\w+)", symbols)),
                *(f"-L{TENSORFLOW}", f"-Wl,-rpath,{TENSORFLOW}", "-l:libtensorflow_framework.so.2"),
                *(["-l:libtensorflow_cc.so.2"] if self._has_grpc else []),
            ],
            check=True,
        )
        return program

"""Builds the kernels into a program for each sanitizer. Clang also checks their locks."""

import dataclasses
import os
import platform
import re
import shlex
import subprocess
from pathlib import Path

from tools import build
from tools.toolchain import tensorflows_toolchain

CLANG = shlex.split(os.environ.get("CLANG", "clang++"))
FLAGS = ["-O0", "-g1", "-D_GLIBCXX_ASSERTIONS", "-include", "sanitize/prelude.h"]
# Clang 19 finds a deprecated call inside libstdc++ 12.
FLAGS += ["-Wthread-safety", "-Werror", "-Wno-deprecated-declarations"]
SANITIZERS = {
    "address": ["-fsanitize=address,undefined,fuzzer-no-link", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}
COMPILE_FLAGS = {
    "address": [
        "-fsanitize-coverage-ignorelist=sanitize/coverage.txt",
        # Most comparisons are the sanitizers' own, and tracing them would take half of the time.
        "-fno-sanitize-coverage=trace-cmp,stack-depth",
    ],
    # Races do not depend on the instruction set, so one is enough.
    "thread": ["-DHWY_COMPILE_ONLY_STATIC"],
}


def libfuzzer() -> str:
    """Returns the archive without a main function."""
    name = f"-print-file-name=libclang_rt.fuzzer_no_main-{platform.machine()}.a"
    return subprocess.check_output([*CLANG, name], text=True).strip()


def build_driver(sanitizer: str) -> Path:
    has_grpc = sanitizer == "address"
    left_out = ["ops", "python"] if has_grpc else ["ops", "python", "grpc"]
    units = build.units_of([folder for folder in build.FOLDERS if folder not in left_out])
    units |= {name: build.sources(f"sanitize/{name}") for name in ("common", sanitizer)}

    builder = build.Build(
        Path("build/sanitize", sanitizer),
        FLAGS + SANITIZERS[sanitizer] + COMPILE_FLAGS[sanitizer],
        dataclasses.replace(tensorflows_toolchain(), compiler=CLANG),
    )
    objects = list(builder.compile(units).values())
    symbols = subprocess.check_output(["nm", "--defined-only", "-g", *objects], text=True)
    flags = [f"-Wl,--wrap={name}" for name in re.findall(r" __wrap_(\w+)", symbols)]
    flags += [*SANITIZERS[sanitizer], builder.toolchain.rpath_flag]
    if has_grpc:
        flags += [libfuzzer(), *builder.toolchain.grpc_link_flags]
    return builder.link("driver", objects, flags)

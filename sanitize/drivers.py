"""Builds the kernels into a program for each sanitizer."""

import re
import subprocess
from pathlib import Path

from tools import build

FLAGS = ["-O0", "-g1", "-D_GLIBCXX_ASSERTIONS", "-Werror", "-include", "sanitize/prelude.h"]
SANITIZERS = {
    "address": [
        *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
        # With these, g++ cannot compile the hash tables of Abseil. A null access still faults.
        "-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute",
    ],
    # Races do not depend on the instruction set, so one is enough.
    "thread": ["-fsanitize=thread", "-DHWY_COMPILE_ONLY_STATIC"],
}


def build_driver(sanitizer: str) -> Path:
    has_grpc = sanitizer == "address"
    left_out = ["ops", "python"] if has_grpc else ["ops", "python", "grpc"]
    units = build.units_of([folder for folder in build.FOLDERS if folder not in left_out])
    # common/memory_transport.cc stands in for it.
    units["service"] = [file for file in units["service"] if not file.endswith("/transport.cc")]
    units |= {name: build.sources(f"sanitize/{name}") for name in ("common", sanitizer)}

    builder = build.Build(Path("build/sanitize", sanitizer), FLAGS + SANITIZERS[sanitizer])
    objects = list(builder.compile(units).values())
    symbols = subprocess.check_output(["nm", "--defined-only", "-g", *objects], text=True)
    flags = [f"-Wl,--wrap={name}" for name in re.findall(r" __wrap_(\w+)", symbols)]
    flags += [*SANITIZERS[sanitizer], builder.toolchain.rpath_flag]
    return builder.link("driver", objects, flags + builder.toolchain.grpc_link_flags * has_grpc)

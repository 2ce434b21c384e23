"""Builds and runs the `_test.cc` files beside the kernels. Its arguments are GoogleTest's."""

import os
import subprocess
import sys

from tools import build

# Those that need neither TensorFlow's ops, nor Python, nor a network.
FOLDERS = [name for name in build.FOLDERS if name not in ("grpc", "ops", "python")]

if __name__ == "__main__":
    # The objects of `make build` serve here too.
    builder = build.Build(build.ROOT / "build/kernels", build.RELEASE_FLAGS)
    tests = {f"{name}_test": build.sources(f"kernels/{name}", tests=True) for name in FOLDERS}
    units = build.units_of(FOLDERS) | {name: files for name, files in tests.items() if files}
    flags = ["-lgmock", "-lgtest_main", "-lgtest", "-ldl", builder.toolchain.rpath_flag]
    program = builder.link("unit_tests", list(builder.compile(units).values()), flags)
    shards = build.job_count()
    runs = [
        subprocess.Popen(
            [program, "--gtest_brief", *sys.argv[1:]],
            env=os.environ | {"GTEST_TOTAL_SHARDS": str(shards), "GTEST_SHARD_INDEX": str(shard)},
        )
        for shard in range(shards)
    ]
    codes = [run.wait() for run in runs]
    sys.exit(any(codes))

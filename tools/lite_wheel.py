"""Writes the wheel of carls-lite to dist/. `make lite-wheel` runs this on conda-forge's Python."""

import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from tools import build, floors
from tools.toolchain import condas_toolchain

PREFIX = Path(sys.prefix)
POLICY = f"manylinux_2_28_{platform.machine()}"
RUNTIME, COMPILER_SUPPORT = "libstdc++.so.6", "libgcc_s.so.1"
# auditwheel takes the symbols of these versions for the system's, whichever library has them.
VERSIONS = re.compile(rb"\0(GLIBCXX_3|CXXABI_|GCC_12\.)")
METADATA = {
    "name": "carls-lite",
    "version": runpy.run_path(str(build.ROOT / "carls_lite/_version.py"))["VERSION"],
    "description": "Fills, searches and serves the tables of carls-ops without TensorFlow",
    "license_expression": "Apache-2.0",
    "license_files": ["LICENSE", "bundled/*/*"],
    "python_requires": ">=3.10",
    "install_requires": floors.OF_LITE,
    "package_data": {"carls_lite": ["py.typed", "*.so"]},
    "entry_points": {"console_scripts": ["carls-ops = carls_lite._cli:main"]},
}
SETUP = f"""
from setuptools import Distribution, find_packages, setup
class Compiled(Distribution):
    def has_ext_modules(self): return True
setup(packages=find_packages(), distclass=Compiled, **{METADATA})
"""


def run(*command: object, **variables: str) -> str:
    """Runs a program of this environment."""
    path = f"{PREFIX}/bin{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, **variables}
    return subprocess.check_output(list(map(str, command)), env=environment, text=True)


def binutil(name: str, *arguments: object) -> str:
    return run(f"{platform.machine()}-conda-linux-gnu-{name}", *arguments)


def needed_by(libraries: Collection[Path]) -> dict[str, Path]:
    """Returns the environment's libraries that these load, by the names that they ask for."""
    listed = run("ldd", *libraries, LD_LIBRARY_PATH=f"{PREFIX}/lib")
    found = {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (/.+) \(", listed)}
    return {name: path for name, path in found.items() if path.is_relative_to(PREFIX.resolve())}


def copy_licences(libraries: Collection[Path], folder: Path) -> None:
    for record in PREFIX.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        if not {(PREFIX / name).resolve() for name in package["files"]}.isdisjoint(libraries):
            unpacked, own = Path(package["extracted_package_dir"]), folder / package["name"]
            own.mkdir(parents=True)
            (own / "LICENSE.spdx").write_text(f"{package['version']}: {package['license']}\n")
            for path in (
                *unpacked.glob("info/licenses/**/*"),
                *unpacked.glob("share/licenses/*/*"),
            ):
                if path.is_file():
                    shutil.copy(path, own / f"{path.parent.name}-{path.name}")


def make_runtime_private(folder: Path, others: Collection[Path]) -> None:
    """Gives the C++ runtime in `folder` a name and symbols that no other library has.

    conda-forge's libraries need a newer runtime than manylinux promises, and auditwheel bundles
    none under the usual name. Two copies with the same symbols would share their locales' state,
    and crash.
    """
    symbols = binutil("nm", "--dynamic", "--defined-only", "--portability", folder / RUNTIME)
    # Those of the kind A are the names of versions.
    names = set(re.findall(r"^([^@ ]+)\S* [^A]", symbols, re.MULTILINE))
    (renames := folder / "renames").write_text("".join(f"{n} carls_{n}\n" for n in sorted(names)))
    for library in (*folder.glob("*.so*"), *others):
        binutil("strip", "--strip-unneeded", library)
        run("patchelf", "--rename-dynamic-symbols", renames, library)
        # Highway alone needs a newer libgcc. All unwinding of the stack stays with the system's.
        for name in [RUNTIME, COMPILER_SUPPORT] if "hwy" in library.name else [RUNTIME]:
            run("patchelf", "--replace-needed", name, private(name), library)
        run("patchelf", "--remove-rpath", library)
        library.write_bytes(VERSIONS.sub(lambda found: found[0].lower(), library.read_bytes()))
    for name in (RUNTIME, COMPILER_SUPPORT):
        run(
            "patchelf",
            "--set-soname",
            private(name),
            (folder / name).rename(folder / private(name)),
        )


def private(name: str) -> str:
    return name.replace("lib", "libcarls_")


def make_wheel(stage: Path, dist: Path) -> None:
    package, libraries = stage / "carls_lite", stage / "libraries"
    built = shutil.ignore_patterns("*.so", "_build.py", "__pycache__")
    shutil.copytree(build.ROOT / "carls_lite", package, ignore=built)
    shutil.copy(build.ROOT / "LICENSE", stage)
    (stage / "setup.py").write_text(SETUP)
    build.build_libraries(
        build.Build(build.ROOT / "build/lite", build.RELEASE_FLAGS, condas_toolchain()),
        package / "_kernels.so",
    )
    ours = list(package.glob("*.so"))
    needed = needed_by(ours)
    libraries.mkdir()
    for name, path in needed.items():
        shutil.copy(path, libraries / name)
    copy_licences(set(needed.values()), stage / "bundled")
    make_runtime_private(libraries, ours)

    run("pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "-w", stage / "bare", stage)
    for earlier in dist.glob("carls_lite-*.whl"):
        earlier.unlink()
    repair = ["auditwheel", "repair", "--only-plat", "--plat", POLICY, "--wheel-dir", dist]
    run(*repair, *stage.glob("bare/*.whl"), LD_LIBRARY_PATH=str(libraries))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make_wheel(Path(scratch), build.ROOT / "dist")

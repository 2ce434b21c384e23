"""Checks a wheel's files, its pin on TensorFlow, and the symbols that its libraries export."""

import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = ("carls_lite", "carls_ops")
EXPORTS = {"_kernels.*.so": ["PyInit__kernels"], "libcarls.grpc.so": ["kCarlsTransport"]}


def exported_symbols(library: Path) -> list[str]:
    command = ["nm", "--dynamic", "--defined-only", "--portability", str(library)]
    return [line.split()[0] for line in subprocess.check_output(command, text=True).splitlines()]


def problems(unpacked: Path) -> Iterator[str]:
    package = unpacked / "carls_lite"
    (metadata,) = unpacked.glob("*.dist-info/METADATA")
    for stray in {path.name for path in unpacked.iterdir()} - {*PACKAGES, metadata.parent.name}:
        yield f"{stray} is outside the packages."

    names = [path.relative_to(ROOT / "protos") for path in (ROOT / "protos").rglob("*.proto")]
    for own in PACKAGES:
        names += [Path(own, "py.typed"), *(p.relative_to(ROOT) for p in (ROOT / own).rglob("*.py"))]
    for name in names:
        if not (unpacked / name).exists():
            yield f"{name} is missing."

    series = re.findall(r"(\d+\.\d+)\.", (package / "_build.py").read_text())[0]
    if not re.search(rf"Requires-Dist: tensorflow(-cpu)?=={series}\.\*", metadata.read_text()):
        yield f"TensorFlow is not pinned to {series}, which the kernels were compiled for."

    for pattern, expected in EXPORTS.items():
        (library,) = package.glob(pattern)
        if (found := exported_symbols(library)) != expected:
            yield f"{library.name} should export {expected}, but exports {found}."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[1]) as wheel:
        wheel.extractall(folder)
        sys.exit("\n".join(problems(Path(folder))) or None)

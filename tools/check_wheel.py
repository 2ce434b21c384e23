"""Checks a wheel's files, its pin on TensorFlow, and the symbols that its libraries export."""

import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

SOURCE_PACKAGE = Path(__file__).parent.parent / "carls_ops"
EXPORTS = {"_kernels.*.so": ["PyInit__kernels"], "libcarls.grpc.so": ["kCarlsTransport"]}


def exported_symbols(library: Path) -> list[str]:
    command = ["nm", "--dynamic", "--defined-only", "--portability", str(library)]
    return [line.split()[0] for line in subprocess.check_output(command, text=True).splitlines()]


def problems(unpacked: Path) -> Iterator[str]:
    package = unpacked / "carls_ops"
    (metadata,) = unpacked.glob("*.dist-info/METADATA")
    for stray in set(unpacked.iterdir()) - {package, metadata.parent}:
        yield f"{stray.name} is outside the package."

    modules = [path.relative_to(SOURCE_PACKAGE) for path in SOURCE_PACKAGE.rglob("*.py")]
    for name in [Path("py.typed"), *modules]:
        if not (package / name).exists():
            yield f"carls_ops/{name} is missing."

    series = re.findall(r'"(\d+\.\d+)\.', (package / "_build.py").read_text())[0]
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

"""Writes the sources that are not in the repository. setup.py imports it, and Bazel runs it."""

import argparse
import importlib.resources
import subprocess
import sys
import tempfile
from pathlib import Path


def write_if_changed(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def descriptor_source(descriptors: bytes) -> str:
    """Returns C++ that defines kProtoDescriptors."""
    literal = "".join(f"\\{byte:03o}" for byte in descriptors)
    return (
        '#include "kernels/config/proto.h"\n'
        f'const absl::string_view carls::kProtoDescriptors("{literal}", {len(descriptors)});\n'
    )


def compile_protos(root: Path, protos: list[Path], python_out: Path) -> bytes:
    """Writes the Python modules, and returns the descriptors."""
    with tempfile.NamedTemporaryFile() as descriptors:
        subprocess.run(
            [
                *(sys.executable, "-m", "grpc_tools.protoc", f"-I{root / 'protos'}"),
                f"-I{importlib.resources.files('grpc_tools') / '_proto'}",
                *(f"--python_out={python_out}", f"--pyi_out={python_out}"),
                *("--include_imports", f"--descriptor_set_out={descriptors.name}"),
                *(root / proto for proto in sorted(protos)),
            ],
            check=True,
        )
        return Path(descriptors.name).read_bytes()


def generate(
    *,
    root: Path,
    protos: list[Path],
    op_sources: list[Path],
    tensorflow_version: str,
    python_out: Path,
    cpp_out: Path,
) -> None:
    """Writes modules of carls_ops under `python_out`, and descriptors.cc and ops.cc in `cpp_out`.

    `protos` and `op_sources` are relative to `root`.
    """
    descriptors = compile_protos(root, protos, python_out)
    write_if_changed(
        python_out / "carls_ops/_build.py", f'TENSORFLOW_VERSION = "{tensorflow_version}"\n'
    )
    write_if_changed(cpp_out / "descriptors.cc", descriptor_source(descriptors))
    write_if_changed(
        cpp_out / "ops.cc", "".join(f'#include "{source}"\n' for source in sorted(op_sources))
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--root", "--python-out", "--cpp-out"):
        parser.add_argument(option, type=Path, required=True)
    for option in ("--protos", "--op-sources"):
        parser.add_argument(option, type=Path, nargs="+", required=True)
    parser.add_argument("--tensorflow-version", required=True)
    generate(**vars(parser.parse_args()))

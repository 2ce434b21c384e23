"""Makes Python modules and plain C++ structs of protos/."""

import importlib.resources
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import descriptor_pb2

Message = descriptor_pb2.DescriptorProto
Field = descriptor_pb2.FieldDescriptorProto

_CPP_TYPES = {
    Field.TYPE_BOOL: "bool",
    Field.TYPE_FLOAT: "float",
    **dict.fromkeys([Field.TYPE_INT32, Field.TYPE_INT64, Field.TYPE_ENUM], "int64_t"),
    **dict.fromkeys([Field.TYPE_STRING, Field.TYPE_BYTES], "std::string"),
}


def write_if_changed(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def generate(protos: Path, python_out: Path, cpp_out: Path) -> None:
    """Writes modules of carls_ops under `python_out`, and protos.h and descriptors.cc."""
    python_out.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile() as output:
        subprocess.run(
            [
                *(sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}"),
                f"-I{importlib.resources.files('grpc_tools') / '_proto'}",
                *(f"--python_out={python_out}", f"--pyi_out={python_out}"),
                *("--include_imports", f"--descriptor_set_out={output.name}"),
                *sorted(protos.rglob("*.proto")),
            ],
            check=True,
        )
        descriptors = Path(output.name).read_bytes()
    literal = "".join(f"\\{byte:03o}" for byte in descriptors)
    write_if_changed(
        cpp_out / "descriptors.cc",
        '#include "kernels/config/proto.h"\n'
        f'const absl::string_view carls::kProtoDescriptors("{literal}", {len(descriptors)});\n',
    )
    files = descriptor_pb2.FileDescriptorSet.FromString(descriptors)
    write_if_changed(cpp_out / "protos.h", "\n".join(_header(files)) + "\n")


def _header(files: descriptor_pb2.FileDescriptorSet) -> Iterator[str]:
    """Yields a struct for each message, and an `Rpc` for each method. See config/proto.h."""
    messages = {}

    def collect(scope: str, found: list[Message]) -> None:
        for message in found:
            messages[f"{scope}.{message.name}"] = message
            collect(f"{scope}.{message.name}", list(message.nested_type))

    def define(name: str) -> Iterator[str]:
        if message := messages.pop(name, None):
            for field in message.field:
                yield from define(field.type_name)
            yield from _struct(name, message)

    for file in files.file:
        collect(f".{file.package}", list(file.message_type))
    yield '#pragma once\n#include "kernels/config/proto.h"\nnamespace carls::pb {'
    for name in list(messages):
        yield from define(name)
    yield "}\nnamespace carls {"
    for method in (each for file in files.file for one in file.service for each in one.method):
        yield f"namespace calls {{ struct {method.name}; }}"
        yield f"template <> struct Rpc<calls::{method.name}> {{"
        yield f'  static constexpr char kName[] = "{method.name}";'
        yield f"  using Request = {_struct_name(method.input_type)};"
        yield f"  using Reply = {_struct_name(method.output_type)};\n}};"
    yield "}"


def _struct_name(full_name: str) -> str:
    return f"pb::{full_name.rpartition('.')[2]}"


def _struct(full_name: str, message: Message) -> Iterator[str]:
    yield f"struct {message.name} {{"
    yield f'  static constexpr char kType[] = "{full_name[1:]}";'
    for value in (value for enum in message.enum_type for value in enum.value):
        yield f"  static constexpr int64_t {value.name} = {value.number};"
    for field in message.field:
        kind, start = _CPP_TYPES.get(field.type) or _struct_name(field.type_name), ""
        if field.options.ctype == field.options.CORD:
            kind, start = "BytesField", f'"{field.name}"'
        elif field.label == Field.LABEL_REPEATED:
            kind = f"std::vector<{kind}>"
        elif field.HasField("oneof_index"):
            kind = f"std::optional<{kind}>"
        yield f"  {kind} {field.name} = {{{start}}};"
    visits = "".join(f" visit({field.number}, self.{field.name});" for field in message.field)
    yield "  template <class Self, class Visit>"
    yield "  static void ForFields([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {"
    yield f"   {visits}\n  }}\n}};"

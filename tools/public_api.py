"""Lists the public interface. Run as a program, it rewrites what is made from that list.

`docs/api.md` is the reference. `tests/public_api.txt` pins what later releases must keep: a change
may add lines to it, and arguments with defaults, but takes none away.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import Descriptor
from tensorflow.python.framework import op_def_registry

import carls_ops as carls
from carls_lite import _cli
from carls_ops import dynamic_embedding_config_pb2, service_pb2
from carls_ops._base.native import ops
from carls_ops.candidate_sampling import candidate_sampler_config_pb2

ROOT = Path(__file__).parent.parent
MODULES = [
    "carls_ops",
    "carls_lite",
    *(
        f"carls_ops.{name}"
        for name in (
            *("initializers", "optimizers", "samplers", "layers", "callbacks"),
            *("candidate_sampling_ops", "dynamic_embedding_ops", "io_ops", "context"),
            *("candidate_sampling.candidate_sampler_config_builder", "kbs_server_helper_pybind"),
        )
    ),
]
# Keras calls these; users do not.
HOOKS = re.compile(r"on_\w+|\w+_own_variables|compute_\w+|build|(get|from)_config")


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    signature: str
    doc: str
    level: int


def _signature(value: Any) -> str:
    """Without annotations, which differ between versions of Python and TensorFlow."""
    if getattr(value, "__module__", "").startswith("keras"):
        return "(...)"
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith(("carls_ops", "carls_lite"))


def _members(kind: type) -> Iterator[Entry]:
    seen = set()
    for base in filter(_is_ours, [kind, *reversed(kind.__mro__)]):
        for name in vars(base):
            member = getattr(kind, name, None)
            if name in seen or name.startswith("_") or HOOKS.fullmatch(name):
                continue
            seen.add(name)
            if isinstance(member, property) or inspect.isroutine(member):
                signature = "" if isinstance(member, property) else _signature(member)
                doc = inspect.cleandoc(member.__doc__ or "")
                yield Entry(f"{kind.__name__}.{name}", signature, doc, 4)


def entries() -> Iterator[Entry]:
    """Each function and class appears once, under the last module that exports it."""
    modules = [importlib.import_module(name) for name in MODULES]
    for number, module in enumerate(modules):
        yield Entry(module.__name__, "", inspect.getdoc(module) or "", 2)
        for name in module.__all__:
            value = getattr(module, name)
            elsewhere = any(
                getattr(later, name, None) is value and name in later.__all__
                for later in modules[number + 1 :]
                if later.__name__ != "carls_lite"
            )
            if inspect.ismodule(value) or hasattr(value, "DESCRIPTOR") or elsewhere:
                continue
            is_plain_class = inspect.isclass(value) and not issubclass(value, tuple)
            signature = _signature(value.__init__ if is_plain_class else value)
            if is_plain_class and issubclass(value, Exception):
                signature = ""  # Users do not make these.
            yield Entry(name, signature, inspect.getdoc(value) or "", 3)
            if inspect.isclass(value):
                yield from _members(value)


def _markdown(doc: str) -> str:
    doc = re.sub(r"(?m)^>>>.*(\n.+)*", lambda found: f"```pycon\n{found[0]}\n```", doc)
    text, _, arguments = doc.replace("Attributes:\n", "Args:\n").partition("Args:\n")
    arguments = arguments.replace("Args:\n", "")
    arguments = re.sub(r"(?m)^    ([*\w]+): ", r"- `\1`: ", arguments)
    return (text + re.sub(r"(?m)^ {8}", "  ", arguments)).strip()


def reference() -> str:
    parts = [
        "# API reference",
        "`python tools/public_api.py` makes this page from the docstrings. `carls_ops` also "
        "exports the\nfunctions and classes of the last six modules, and the message\n"
        "[`DynamicEmbeddingConfig`](../protos/carls_ops/dynamic_embedding_config.proto).",
    ]
    for entry in entries():
        parts.append(f"{'#' * entry.level} `{entry.name}`")
        parts += [f"`{entry.name.split('.')[-1]}{entry.signature}`"] * bool(entry.signature)
        parts += [_markdown(entry.doc)] * bool(entry.doc)
    return "\n\n".join(parts) + "\n"


def _python_lines() -> Iterator[str]:
    yield from (f"carls_ops exports {name}" for name in carls.__all__)
    for entry in entries():
        if entry.level == 2:
            module = entry.name
        else:
            yield f"{module}.{entry.name}{entry.signature}"


def _op_lines() -> Iterator[str]:
    """Saved graphs hold the ops."""
    for name in sorted(name for name in dir(ops) if name.startswith("Carls")):
        op = op_def_registry.get(name)
        inputs, outputs = (
            ", ".join(arg.name for arg in args) for args in (op.input_arg, op.output_arg)
        )
        required = ", ".join(attr.name for attr in op.attr if not attr.HasField("default_value"))
        yield f"op {name}({inputs}; {required}) -> ({outputs})"
        yield from (
            f"op {name} takes {attr.name}" for attr in op.attr if attr.HasField("default_value")
        )


def _fields(message: Descriptor) -> Iterator[str]:
    for field in message.fields:
        yield f"field {field.full_name} = {field.number}, type {field.type}"
    for enum in message.enum_types:
        yield from (
            f"value {enum.full_name}.{value.name} = {value.number}" for value in enum.values
        )
    for nested in message.nested_types:
        yield from _fields(nested)


def _proto_lines() -> Iterator[str]:
    for module in (dynamic_embedding_config_pb2, candidate_sampler_config_pb2, service_pb2):
        for message in module.DESCRIPTOR.message_types_by_name.values():
            yield from _fields(message)
        for enum in module.DESCRIPTOR.enum_types_by_name.values():
            yield from (
                f"value {enum.full_name}.{value.name} = {value.number}" for value in enum.values
            )
        for service in module.DESCRIPTOR.services_by_name.values():
            yield from (f"rpc {method.full_name}" for method in service.methods)


def _command_lines() -> Iterator[str]:
    commands = next(
        action
        for action in _cli._parser()._actions
        if isinstance(action, argparse._SubParsersAction)
    )
    for name, parser in commands.choices.items():
        for action in parser._actions:
            yield f"carls-ops {name} {' '.join(action.option_strings) or action.metavar}"


def pinned() -> str:
    return "\n".join([*_python_lines(), *_op_lines(), *_proto_lines(), *_command_lines(), ""])


OUTPUTS = {"docs/api.md": reference, "tests/public_api.txt": pinned}

if __name__ == "__main__":
    for path, make in OUTPUTS.items():
        (ROOT / path).write_text(make())

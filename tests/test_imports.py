"""The parts of carls_ops are layers, whose imports point one way."""

import ast
import graphlib

import pytest
from support import ROOT

pytestmark = pytest.mark.one_store

# From the lowest up. The names without an underscore are public modules.
PARTS = [
    *("dynamic_embedding_config_pb2", "_base", "candidate_sampling"),
    *("initializers", "optimizers", "samplers", "_arguments", "_backends", "_training", "_files"),
    *("_table", "_models", "callbacks", "_keras", "layers", "_publishing", "_archive"),
    "context",
    *("candidate_sampling_ops", "dynamic_embedding_ops", "io_ops", "kbs_server_helper_pybind"),
    *("_recommending", "_converting", "_moved", "_quick_command", "__main__"),
]
PACKAGE = ROOT / "carls_ops"
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if not path.stem.endswith("_pb2")
}


def imported_by(path):
    """Those inside functions and for types alone count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {
    module: {name for name in imported_by(path) if name.partition(".")[0] == "carls_ops"}
    for module, path in FILES.items()
}


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_a_part_imports_only_those_below_it():
    def height(module):
        return len(PARTS) if module == "carls_ops" else PARTS.index(module.split(".")[1])

    upward = [(own, name) for own in IMPORTS for name in IMPORTS[own] if height(name) > height(own)]
    assert upward == []


def test_no_folder_has_more_than_thirty_files():
    for folder in {path.parent for path in FILES.values()}:
        assert len(list(folder.glob("*.py"))) <= 30, folder

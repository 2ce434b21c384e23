"""The folders of kernels/ and carls_ops/ are layers, and their seams hold."""

import ast
import graphlib
import itertools
import re

import pytest
from support import ROOT, run_python

from tools.build import FOLDERS

pytestmark = pytest.mark.one_store

KERNELS = ROOT / "kernels"


def is_for_tests(path):
    return path.stem.endswith("_test")


def files_with(pattern):
    return {
        str(path.relative_to(KERNELS))
        for path in KERNELS.glob("*/*")
        if re.search(pattern, path.read_text()) and not is_for_tests(path)
    }


def documented_folders(parent):
    """From the bottom up."""
    page = (ROOT / "docs/architecture.md").read_text().split("\n## ")[1]
    return re.findall(rf"^\| `{parent}/(\w+)/` \|", page, re.MULTILINE)[::-1]


def python_imports():
    """Returns what each of our modules imports of ours, also in functions and for types."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in ("carls_lite", "carls_ops")
        for path in (ROOT / package).rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else node.module for name in inner)

    return {module: set(imported(path)) & paths.keys() for module, path in paths.items()}


def test_no_modules_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(python_imports()).static_order())
    assert order.index("carls_lite._native") < order.index("carls_ops")


def test_a_python_folder_imports_only_those_below_it():
    folders = documented_folders("carls_ops")
    assert {path.parent.name for path in ROOT.glob("carls_ops/_*/__init__.py")} == set(folders)
    layers = ["carls_lite", *(f"carls_ops.{folder}" for folder in folders)]

    def heights(*modules):
        return [i for i, layer in enumerate(layers) for name in modules if name.startswith(layer)]

    for module, imported in python_imports().items():
        for own in heights(module):
            assert all(height <= own for height in heights(*imported)), module
            assert own > 0 or not any(name.startswith("carls_ops") for name in imported), module


def test_the_build_and_the_docs_know_every_folder_in_one_order():
    assert sorted(FOLDERS) == sorted(path.name for path in KERNELS.iterdir())
    assert documented_folders("kernels") == FOLDERS


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_is_small_and_includes_only_those_before_it(folder):
    files = list((KERNELS / folder).iterdir())
    assert 0 < len(files) <= 30
    for path in itertools.filterfalse(is_for_tests, files):
        included = set(re.findall(r'#include "kernels/(\w+)/', path.read_text()))
        assert included <= set(FOLDERS[: FOLDERS.index(folder) + 1]), path.name


def test_only_the_ops_know_tensorflow():
    knowing = files_with(r'#include ["<](tensorflow|tsl|xla)/')
    assert {name.partition("/")[0] for name in knowing} == {"ops"}


def test_only_an_edit_writes_the_rows_of_a_table_in_use():
    """The compiler holds this, as long as nothing gets round const or private."""
    assert files_with(r"[.>](Observe|WillChange)\(") == {"rows/live_rows.cc"}
    assert not files_with(r"const_(pointer_)?cast<(Rows|RowStorage|TagIndex|Sketch)\b")
    for header in ("rows.h", "live_rows.h"):
        assert re.findall(r"friend .*", (KERNELS / "rows" / header).read_text()) == [
            "friend class Edit;"
        ]


def test_one_module_leans_on_the_internals_of_tensorflow_and_keras():
    leans = re.compile(r"tensorflow\.(python|core)|keras\.src|_getframe|f_back|f_locals")
    files = (ROOT / "carls_ops").rglob("*.py")
    assert [path.name for path in files if leans.search(path.read_text())] == ["internals.py"]


@pytest.mark.parametrize(
    "change",
    ["del tf.GradientTape._push_tape", "keras.Sequential.build = lambda self, shapes: None"],
)
def test_an_internal_that_has_moved_fails_the_import_by_name(change):
    code = f"import keras, tensorflow as tf; {change}; import carls_ops"
    result = run_python(code=code, check=False)
    assert re.search(r"ImportError: carls-ops relies on \S+(_push_tape|build)", result.stderr)

import itertools

import pytest
from servers import serve, tables_on  # noqa: F401 - serve is a fixture.

import carls_ops as carls
from carls_ops._native import kernels

INSTRUCTION_SETS = kernels.supported_instruction_sets()


def pytest_generate_tests(metafunc):
    """Every test runs on both stores, unless it is marked `one_store`."""
    if not metafunc.definition.get_closest_marker("one_store"):
        metafunc.parametrize("store", ["local", "remote"], indirect=True)


def pytest_collection_modifyitems(items):
    """A server runs the same kernels, so one instruction set is enough for it."""

    def is_redundant(item):
        values = item.callspec.params if hasattr(item, "callspec") else {}
        return (
            values.get("store") == "remote"
            and values.get("instruction_set") in INSTRUCTION_SETS[1:]
        )

    items[:] = itertools.filterfalse(is_redundant, items)


@pytest.fixture(autouse=True)
def store(request):
    kind = getattr(request, "param", "local")
    with tables_on(kind):
        yield kind
        carls.context.clear_all_collection()


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    """Runs the test on each instruction set that this CPU has."""
    before = kernels.instruction_set()
    assert kernels.use_instruction_set(request.param)
    assert carls.build_info()["instruction_set"] == request.param
    yield
    kernels.use_instruction_set(before)

import itertools

import pytest
from servers import serve  # noqa: F401 - a fixture.

import carls_ops as carls
from carls_ops._native import kernels
from carls_ops._remote import Place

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
def store(request, monkeypatch):
    """With "remote", each table that would be in this process is on a server, over gRPC."""
    kind = getattr(request, "param", "local")
    servers = []
    create = carls.Table._create

    def create_remotely(table, config, name, place, auto_apply):
        if not place.address:
            name = f"table_{next(carls._table.base._unnamed)}" if name is None else name
            # Local tables of one name are separate, so these go to separate servers.
            free = next((entry for entry in servers if name not in entry[1]), None)
            if free is None:
                servers.append(free := (carls.Server(), []))
            free[1].append(name)
            place = Place(free[0].address)
        create(table, config, name, place, auto_apply)

    if kind == "remote":
        monkeypatch.setattr(carls.Table, "_create", create_remotely)
    yield kind
    carls.context.clear_all_collection()
    for server, _ in servers:
        server.stop()


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    """Runs the test on each instruction set that this CPU has."""
    before = kernels.instruction_set()
    assert kernels.use_instruction_set(request.param)
    assert carls.build_info()["instruction_set"] == request.param
    yield
    kernels.use_instruction_set(before)

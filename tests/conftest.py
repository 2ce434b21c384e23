import collections
import gc
import random

import pytest
from resources import memory_limit, pytest_configure, pytest_runtest_protocol  # noqa: F401
from servers import SHARD_DEVICES, LocalCluster, ServerProcess, serve, tables_on  # noqa: F401

import carls_ops as carls
from carls_ops._base import strategies
from carls_ops._base.native import kernels
from carls_ops._training import steering

INSTRUCTION_SETS = kernels.supported_instruction_sets()
NO_GIGABYTES = pytest.mark.gigabytes(0).mark


def pytest_addoption(parser):
    parser.addoption("--ps-tasks", action="store_true", help="put the shards on real ps processes")
    parser.addoption("--every-case", action="store_true", help="repeat all cases on every store")
    parser.addoption("--kills", type=int, default=8, help="of servers; half as many of writers")
    parser.addoption("--publishes", type=int, default=14, help="that two replicas go through")
    parser.addoption("--server-command", help="another installation's carls-ops, to start servers")


def pytest_sessionstart(session):
    ServerProcess.command = session.config.getoption("--server-command")


@pytest.fixture
def kills(request):
    return request.config.getoption("--kills")


def pytest_generate_tests(metafunc):
    """Every test runs on all stores, unless it is marked."""
    marker = metafunc.definition.get_closest_marker
    if not marker("one_store"):
        left_out = {"remote": marker("in_process"), "sharded": marker("unsharded")}
        stores = [store for store in ("local", "remote", "sharded") if not left_out.get(store)]
        metafunc.parametrize("store", stores, indirect=True)


@pytest.fixture(autouse=True, scope="session")
def ps_tasks(request):
    """Without `--ps-tasks`, a sharded table has its shards in this process."""
    if not request.config.getoption("--ps-tasks"):
        yield
        return
    cluster = LocalCluster(ps=len(SHARD_DEVICES), workers=1)
    with cluster.strategy().scope():
        SHARD_DEVICES[:] = strategies.shard_devices()
    yield cluster


def pytest_collection_modifyitems(config, items):
    """A local table takes every case of a test. A server and shards take each value once.

    They run the same kernels, so what can differ there is how a value gets to those, and not how
    the values combine. For the same reason one instruction set is enough for them.
    """
    repeated = collections.defaultdict(list)
    for item in items:
        values = item.callspec.params if hasattr(item, "callspec") else {}
        if values.get("store") in ("remote", "sharded"):
            repeated[item.function, values["store"]].append(item)
    left_out = set()
    for cases in repeated.values():
        best = INSTRUCTION_SETS[0]
        kept = [case for case in cases if case.callspec.params.get("instruction_set", best) == best]
        left_out |= set(cases) - set(kept if config.getoption("--every-case") else covering(kept))
    items[:] = [item for item in items if item not in left_out]
    # The largest go first, while the workers are still small.
    items.sort(key=lambda item: -item.get_closest_marker("gigabytes", NO_GIGABYTES).args[0])


def pytest_collection_finish():
    """Each full collection of garbage would otherwise walk all of TensorFlow's modules."""
    gc.freeze()
    gc.set_threshold(20_000)  # Tracing makes objects by the million.


def covering(cases):
    """Yields few cases that between them have every value of every parameter."""
    values = {
        case: {(name, id(value)) for name, value in case.callspec.params.items()} for case in cases
    }
    missing = set().union(*values.values())
    while missing:
        case = max(cases, key=lambda case: len(values[case] & missing))
        missing -= values[case]
        yield case


@pytest.fixture(autouse=True)
def repeatable_seeds(request):
    """Tables and Keras layers without a seed draw one from here."""
    random.seed(request.node.name)


@pytest.fixture(autouse=True)
def no_stray_optimizers():
    """An earlier test's unbuilt optimizer might claim a layer's step, which would then wait."""
    for optimizer in list(steering._known):
        if not optimizer.built:
            del steering._known[optimizer]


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

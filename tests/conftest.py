import pytest

import carls_ops as carls
from carls_ops._native import kernels


@pytest.fixture(autouse=True)
def _forget_named_tables():
    yield
    carls.context.clear_all_collection()


@pytest.fixture(params=kernels.supported_instruction_sets())
def instruction_set(request):
    """Runs the test on each instruction set that this CPU has."""
    before = kernels.instruction_set()
    assert kernels.use_instruction_set(request.param)
    assert carls.build_info()["instruction_set"] == request.param
    yield
    kernels.use_instruction_set(before)

"""CARLS_NUM_THREADS bounds the threads."""

import os

import pytest

from .helpers import run_code

pytestmark = pytest.mark.one_store

STARTED = """
    import os, carls_lite
    before = len(os.listdir("/proc/self/task"))
    carls_lite.Table(1).assign(["tea"], [[1]])
    print(len(os.listdir("/proc/self/task")) - before)
"""


def test_it_sets_the_size_of_the_pool():
    assert run_code(STARTED, env=os.environ | {"CARLS_NUM_THREADS": "1"}) == "1\n"


@pytest.mark.parametrize("text", ["0", "two", "1.5"])
def test_a_bad_value_is_named(text):
    with pytest.raises(AssertionError, match=f"CARLS_NUM_THREADS is '{text}', but must be"):
        run_code(STARTED, env=os.environ | {"CARLS_NUM_THREADS": text})

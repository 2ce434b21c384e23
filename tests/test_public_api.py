"""The names and signatures that users rely on, and their reference."""

import runpy

import pytest
from support import ROOT

pytestmark = pytest.mark.one_store
OUTPUTS = runpy.run_path(str(ROOT / "tools/public_api.py"))["OUTPUTS"]


@pytest.mark.parametrize("path", OUTPUTS)
def test_the_public_interface_is_as_recorded(path):
    advice = "If this change breaks no program, record it with `python tools/public_api.py`."
    assert OUTPUTS[path]().splitlines() == (ROOT / path).read_text().splitlines(), advice

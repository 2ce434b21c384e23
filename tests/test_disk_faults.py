"""No failed write, sync or rename, and no crash of the machine, loses what was acknowledged."""

import os
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.one_store
def test_an_archive_survives_each_fault_of_its_disk(tmp_path, request):
    library, folder = tmp_path / "calls.so", ROOT / "tests/disk"
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["c++", *flags, folder / "calls.cc", "-o", library, "-ldl"], check=True)
    stride = 1 if request.config.getoption("--every-case") else 13
    result = subprocess.run(
        [sys.executable, folder / "faults.py", str(stride)],
        env=os.environ | {"LD_PRELOAD": str(library)},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr[-5000:]
    assert "crashes survived" in result.stdout
    print(result.stdout)

"""The main program of each Bazel test."""

import os
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    # Bazel sets this, and it would keep the examples from importing their neighbours.
    os.environ.pop("PYTHONSAFEPATH", None)
    scratch = Path(os.environ["TEST_TMPDIR"])
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(scratch / "hypothesis")
    options = ["-p", "no:cacheprovider", f"--junitxml={os.environ['XML_OUTPUT_FILE']}"]
    if selection := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        options += ["-k", selection]
    sys.exit(pytest.main([*options, *sys.argv[1:]]))

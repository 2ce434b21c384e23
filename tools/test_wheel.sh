#!/usr/bin/env bash
# Usage: tools/test_wheel.sh VENV
# Builds an sdist and from that a wheel, in dist/, and runs the demo and a server on it in a
# new environment.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
bin=$(realpath "$1")/bin

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# setuptools would add the files that an earlier run listed there, whatever MANIFEST.in says now.
rm -rf dist/carls_ops-* carls_ops.egg-info
"$bin/uv" build --quiet --python "$bin/python" --out-dir dist
wheel=$(realpath dist/carls_ops-*.whl)
"$bin/python" tools/check_wheel.py "$wheel"

cp examples/next_token.py "$scratch"
cd "$scratch"
unset PYTHONPATH
"$bin/uv" venv --quiet --python "$bin/python" environment
"$bin/uv" pip install --quiet --python environment "$wheel"
environment/bin/python next_token.py --files 120 | tee output
awk -F ': ' '
  /^recall@10 on held-out/ { learned = $2 }
  /^recall@10 of the most frequent/ { baseline = $2 }
  END { exit !(baseline > 0 && learned > baseline + 0.1) }' output ||
  { echo "The demo did not beat its baseline." >&2 && exit 1; }

# The demo needs neither the command nor the gRPC library.
environment/bin/python - <<'PYTHON'
import importlib.metadata

import carls_ops as carls

assert callable(importlib.metadata.distribution("carls-ops").entry_points["carls-ops"].load())
with carls.Server() as server:
    table = carls.Table(2, name="remote", service_address=server.address)
    table.add(["a"])
    assert len(table) == 1
    carls.Archive("archive").save(table)
PYTHON
environment/bin/python - <<'PYTHON'
import json
import subprocess
import sys
import urllib.request

import carls_lite

assert carls_lite.open("archive").top_k([1, 0], 1).keys == [b"a"]
assert "tensorflow" not in sys.modules
command = ["environment/bin/carls-ops", "serve", "--follow", "archive", "--http-port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        address, url = (server.stdout.readline().split()[-1] for _ in range(2))
        assert "a" in carls_lite.connect(address, "remote")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        reply = opener.open(f"{url}/v1/tables/remote/top_k", b'{"inputs": [[1, 0]], "k": 2}')
        assert json.load(reply)["keys"] == [["a"]]
    finally:
        server.terminate()
assert server.returncode == 0
PYTHON
echo "${wheel#"$checkout"/} works."

#!/usr/bin/env bash
# Usage: tools/test_lite_wheel.sh VENV [PYTEST_OPTION...]
# Installs the wheel of carls-lite from dist/ in a new environment without TensorFlow, and tests it
# there. Then a trainer on the checkout's carls-ops works against its server.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
bin=$(realpath "$1")/bin
shift
wheel=$(realpath dist/carls_lite-*.whl)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
"$bin/uv" venv --quiet --python "$bin/python" environment
"$bin/uv" pip install --quiet --compile-bytecode --python environment "$wheel"
environment/bin/python "$checkout/tools/check_lite_wheel.py" "$wheel"

"$bin/uv" pip install --quiet --python environment --group "$checkout/pyproject.toml:test-lite"
environment/bin/pytest --quiet --confcutdir "$checkout/tests/lite" "$@" "$checkout/tests/lite"

cd "$checkout"
"$bin/python" -m pytest --quiet --server-command="$scratch/environment/bin/carls-ops" "$@" \
  --numprocesses 2 -k 'remote or test_log' tests/test_{table,steps,hardest,saving,remote,log}.py
echo "${wheel#"$checkout"/} works."

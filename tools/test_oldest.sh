#!/usr/bin/env bash
# Usage: tools/test_oldest.sh VENV [PYTEST_OPTION...]
# Runs the tests that lean on our dependencies, on the oldest version of each that the wheel admits.
set -euo pipefail
cd "$(dirname "$0")/.."
bin=$(realpath "$1")/bin
shift

environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT

read -ra oldest <<<"$("$bin/python" tools/floors.py)"
# The one that the kernels were compiled for.
tensorflow=$("$bin/uv" pip freeze --quiet --python "$bin/python" | grep -E '^tensorflow(-cpu)?==')
echo "Testing on ${oldest[*]}"
"$bin/uv" venv --quiet --python "$bin/python" "$environment"
"$bin/uv" pip install --quiet --python "$environment" --group test "$tensorflow" "${oldest[@]}"
# TensorFlow imports it where it is installed, and it needs a newer protobuf than it declares.
"$bin/uv" pip uninstall --quiet --python "$environment" tensorboard

# Local tables are enough, since the stores differ only below Python.
left_out="remote or sharded or gigabytes or gensim or cannot_be_imported"
PYTHONPATH=$PWD "$environment/bin/python" -m pytest --quiet -k "not ($left_out)" "$@" \
  tests/test_{layers,features,export,named_tables,keys,vector_files,http,endpoints}.py \
  tests/lite/test_{http,buckets}.py

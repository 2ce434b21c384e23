#!/usr/bin/env bash
# Usage: tools/test_bazel.sh VENV TARGET...
# Runs the targets with Bazel, then a workspace outside the checkout that depends on it.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
venv=$(realpath "$1")
shift
version=$(<.bazelversion)

install_bazel() {
  if ! command -v micromamba >/dev/null; then
    echo "This needs Bazel $version. Put Bazelisk or that version on the PATH as 'bazel'," \
      "or install micromamba, with which this script installs Bazel by itself." >&2
    exit 1
  fi
  micromamba create --quiet --yes --prefix "$1" \
    --override-channels --channel conda-forge "bazel=$version"
}

if [[ $(bazel --version 2>/dev/null) == "bazel ${version%%.*}."* ]]; then
  bazel=(bazel)
else
  [[ -x $venv-bazel/bin/bazel ]] || install_bazel "$venv-bazel"
  bazel=("$venv-bazel/bin/bazel" --server_javabase="$venv-bazel/lib/jvm")
fi
# No server stays behind, and so short a run does not repay Java's optimizing compiler.
bazel+=(--batch --host_jvm_args=-XX:TieredStopAtLevel=1)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

options=(
  --noenable_bzlmod
  --test_output=errors
  --show_progress_rate_limit=10
  --repo_env=PYTHON_BIN_PATH="$venv/bin/python"
  # The environment or the cache may be under /tmp, which the sandbox would hide.
  --noincompatible_sandbox_hermetic_tmp
)
# Bazel would download these rule sets, though nothing here uses them.
for repository in rules_cc rules_java_builtin rules_python; do
  options+=(--override_repository="$repository=$checkout/tools/bazel_stubs")
done
if [[ ${CXX:-} == ccache* ]]; then
  cache=$(ccache --get-config cache_dir)
  mkdir -p "$cache"
  options+=(--action_env=CCACHE_DIR="$cache" --action_env=CCACHE_SLOPPINESS)
  options+=(--sandbox_writable_path="$cache")
fi

"${bazel[@]}" test "${options[@]}" "$@"

ln -s "$checkout" "$scratch/carls-ops"
cp -r tools/outside_workspace "$scratch"
cp .bazelversion "$scratch/outside_workspace"
cd "$scratch/outside_workspace"
"${bazel[@]}" --output_base="$scratch/output" test "${options[@]}" //:train

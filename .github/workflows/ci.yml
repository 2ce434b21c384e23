name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-unit, oldest-test, lint, sanitize, bazel-test, wheel-test]
    env:
      CXXFLAGS: -Werror
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The compiler that the project is tested with: -Werror makes a newer one's warnings fatal.
      - name: Install g++ 12, ccache and GoogleTest
        run: |
          sudo apt-get update
          sudo apt-get install --yes ccache g++-12 libgmock-dev
          echo "CXX=ccache g++-12" >> "$GITHUB_ENV"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/ccache
          key: ccache-${{ matrix.target }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.target }}-
      # The runner has Bazelisk, which fetches the Bazel in .bazelversion.
      - run: make ${{ matrix.target }}

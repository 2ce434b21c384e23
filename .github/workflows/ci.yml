name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    - cron: "17 3 * * 0"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-unit, oldest-test, lint, sanitize, bazel-test, wheel-test, lite-test]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
        with:
          cache: ${{ matrix.target }}
      # The runner has Bazelisk, which fetches the Bazel in .bazelversion.
      - run: make ${{ matrix.target }}

  long:
    name: make ${{ matrix.target }}, at length
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test, arguments: ARGS=--every-case }
          - { target: sanitize, arguments: "SANITIZE_LENGTH=30 ARGS=--seed=${{ github.run_number }}" }
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
        with:
          cache: ${{ matrix.target }}
      - run: make ${{ matrix.target }} ${{ matrix.arguments }}
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: inputs-of-${{ matrix.target }}
          path: build/sanitize/fuzzing/*-crash-*
          if-no-files-found: ignore

  wheels:
    name: wheels for Python ${{ matrix.python }}
    if: github.ref_type == 'tag'
    needs: make
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
        with:
          python: ${{ matrix.python }}
          cache: wheels-${{ matrix.python }}
      - run: make wheel-test lite-test
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.python }}
          path: dist/*.whl

  release:
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: wheels-*
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft ./*.whl
        env:
          GH_TOKEN: ${{ github.token }}

name: Set up
description: Installs what the make targets need.

inputs:
  python:
    description: The version of Python.
    default: "3.11"
  cache:
    description: Names the compiler's cache.
    required: true

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python }}
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    # The compilers that the project is tested with: -Werror makes a newer one's warnings fatal.
    - shell: bash
      run: |
        sudo apt-get update
        sudo apt-get install --yes ccache g++-12 clang-19 libclang-rt-19-dev libgmock-dev
        printf '%s\n' 'CXX=ccache g++-12' CLANG=clang++-19 CXXFLAGS=-Werror >> "$GITHUB_ENV"
    - uses: actions/cache@v4
      with:
        path: ~/.cache/ccache
        key: ccache-${{ inputs.cache }}-${{ github.sha }}
        restore-keys: ccache-${{ inputs.cache }}-

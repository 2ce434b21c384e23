"""Bazel 7 has these rules built in."""

py_binary = native.py_binary
py_test = native.py_test

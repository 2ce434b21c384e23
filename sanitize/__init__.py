"""Runs the kernels under sanitizers, and fuzzes the parsers. See `python -m sanitize --help`."""

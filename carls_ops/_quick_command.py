"""Runs `python -m carls_ops` at once, before the package goes on to import TensorFlow."""

from carls_lite._native import COMMAND, IMPORTS_TENSORFLOW

if COMMAND == "carls_ops" and not IMPORTS_TENSORFLOW:
    from carls_lite._cli import main

    raise SystemExit(main())

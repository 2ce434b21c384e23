"""Runs `python -m carls_ops` at once, before the package goes on to import TensorFlow."""

import sys

# While Python imports the package of the module that it is to run, the first argument is "-m".
_module = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else ""
if _module.removeprefix("-m") == "carls_ops":
    from carls_lite import _cli

    if sys.argv[1:2] not in (["convert"], ["fit"]):
        raise SystemExit(_cli.main())
    _cli.import_tensorflow_quietly()

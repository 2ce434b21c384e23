"""The command `carls-ops`."""

import argparse
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from google.protobuf import text_format

from carls_ops import _arguments, io_ops
from carls_ops._native import kernels, ops
from carls_ops._server import Server
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

_INSPECT_SECONDS = 10


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        return options.pop("command")(**options)
    except (tf.errors.OpError, ValueError, OSError) as error:
        _complain(error)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="carls-ops")
    commands = parser.add_subparsers(required=True, metavar="{serve,inspect}")

    # An option that is left out takes Server's default.
    serve = commands.add_parser(
        "serve", help="hold tables for several programs", argument_default=argparse.SUPPRESS
    )
    serve.set_defaults(command=_serve)
    serve.add_argument("--host", help="where to listen; by default 127.0.0.1")
    serve.add_argument("--port", type=int, help="by default any free one")
    serve.add_argument("--data-dir", metavar="DIR", help="where tables are loaded from and saved")
    serve.add_argument("--save-every", type=float, metavar="SECONDS", help="by default 60")
    serve.add_argument(
        "--sync-every",
        type=float,
        metavar="SECONDS",
        help="what a crash of the machine may lose; by default 1",
    )
    serve.add_argument("--tls-cert", metavar="FILE", help="the server's certificate, in PEM")
    serve.add_argument("--tls-key", metavar="FILE", help="its key, in PEM")
    serve.add_argument("--token-file", metavar="FILE", help="a line that clients must present")
    serve.add_argument("--insecure", action="store_true", help="any host without TLS and a token")
    serve.add_argument("--max-memory", metavar="SIZE", help="such as 8GB; past it no row is added")
    serve.add_argument(
        "--train-when-full",
        action="store_true",
        help="at --max-memory, train the rows that exist and leave new keys out",
    )

    inspect = commands.add_parser(
        "inspect",
        help="describe a server's tables, or saved ones and verify their checksums",
        epilog="A server's credentials come from CARLS_TOKEN and CARLS_ROOT_CERTIFICATES.",
    )
    inspect.set_defaults(command=_inspect)
    inspect.add_argument(
        "place", metavar="PATH_OR_ADDRESS", help="a saved table, a directory of them, or HOST:PORT"
    )
    return parser


def _complain(problem: object) -> None:
    if isinstance(problem, tf.errors.OpError):
        problem = problem.message.split("}} ")[-1].rsplit(" [Op:", 1)[0]
    print(f"carls-ops: {problem}", file=sys.stderr)


def _serve(**options: Any) -> int:
    # A signal during the start or the last save must not end the process either.
    signals: list[int] = []
    # Under nohup, the end of the terminal is to be ignored.
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    for number in (signal.SIGTERM, signal.SIGINT, *hangup):
        signal.signal(number, lambda received, _: signals.append(received))
    with Server(**options) as server:
        print(f"listening on {server.address}", flush=True)
        while not signals:
            time.sleep(0.05)
    return 0


def _inspect(place: str) -> int:
    if re.fullmatch(r"[^/]+:\d+", place) and not os.path.exists(place):
        tables = kernels.list_tables(place, _INSPECT_SECONDS)
        print(f"{place}: {len(tables)} {'table' if len(tables) == 1 else 'tables'}")
        for *table, _ in tables:
            print(_describe(*table))
        errors = {error.decode(errors="replace") for *_, error in tables if error}
        for problem in errors:
            _complain(problem)
        return 1 if errors else 0
    files = _files_under(place) if tf.io.gfile.isdir(place) else [place]
    failures: list[object] = [] if files else [f"{place} holds no file named *.carls."]
    for file in files:
        try:
            header = ops.carls_inspect(
                io_ops._data_path(_arguments.path("path", file)), verify=True
            )
        except tf.errors.OpError as error:
            failures.append(error)
        else:
            print(
                f"{file}: checksums verified\n{_describe(*(part.numpy() for part in header[:6]))}"
            )
    for failure in failures:
        _complain(failure)
    return 1 if failures else 0


def _files_under(directory: str) -> list[str]:
    return sorted(
        os.path.join(parent, name)
        for parent, _, names in tf.io.gfile.walk(directory)
        for name in names
        if name.endswith(".carls")
    )


def _describe(name: bytes, serialized: bytes, rows: int, size: int, step: int, seed: int) -> str:
    config = DynamicEmbeddingConfig.FromString(serialized)
    config.seed = seed
    return (
        f"table: {name.decode(errors='replace')!r}\n"
        f"rows: {rows}\nbytes: {size}\nstep: {step}\n"
        f"config:\n{text_format.MessageToString(config, indent=2)}"
    )

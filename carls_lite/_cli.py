"""The command `carls-ops`."""

import argparse
import importlib.util
import logging
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from carls_lite import _checks, _frames, _history, _inspecting, _opening, _paths
from carls_lite._archive.directory import Directory
from carls_lite._archive.light import Archive
from carls_lite._credentials import Credentials, Place
from carls_lite._following.endpoint import Endpoint, Run
from carls_lite._server import Server
from carls_lite._table import Table
from carls_lite._version import VERSION

_TIMEOUT_MS = 10_000
_LONGEST_STOP_SECONDS = 10
_CREDENTIALS = "A server's credentials come from CARLS_TOKEN and CARLS_ROOT_CERTIFICATES."


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        return options.pop("command")(**options) or 0
    except (ValueError, OSError, ImportError) as error:
        _complain(error)
        return 1


class _Once(argparse.Action):
    """Stores an option's value, and refuses another, which would silently take its place."""

    _given = False

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        first = getattr(namespace, self.dest, None)
        if self._given and first != value:
            raise argparse.ArgumentError(self, f"got {first!r} and {value!r}, but takes one value")
        self._given = True
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        return super().add_argument(*names, **{"action": _Once, **options})


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="carls-ops")
    parser.add_argument("--version", action="version", version=f"carls-ops {VERSION}")
    commands = parser.add_subparsers(
        required=True, metavar="{fit,recommend,serve,label,inspect,drop,neighbors,convert}"
    )

    fit = commands.add_parser(
        "fit",
        help="train a recommender on files of events, or update an archive's",
        argument_default=argparse.SUPPRESS,
    )
    fit.set_defaults(command=_fit)
    fit.add_argument("paths", metavar="EVENTS", nargs="+", help="CSV or Parquet files")
    fit.add_argument("--archive", metavar="DIR", required=True, help="where it is published")
    fit.add_argument("--user", metavar="COLUMN", help='by default "user"')
    fit.add_argument("--item", metavar="COLUMN", help='by default "item"')
    fit.add_argument("--time", metavar="COLUMN", help="dates, or numbers that rise with time")
    fit.add_argument("--session", metavar="COLUMN", help="a basket's or a visit's id")
    fit.add_argument("--text", metavar="COLUMN", help="describes the item")

    recommend = commands.add_parser("recommend", help="list a user's best items")
    recommend.set_defaults(command=_recommend)
    recommend.add_argument("archive", metavar="ARCHIVE")
    recommend.add_argument("user", metavar="USER")
    recommend.add_argument("-k", type=int, default=10, help="how many; by default 10")

    # An option that is left out takes Server's default.
    serve = commands.add_parser(
        "serve", help="hold tables for several programs", argument_default=argparse.SUPPRESS
    )
    serve.set_defaults(command=_serve)
    serve.add_argument("--host", help="where to listen; by default 127.0.0.1")
    serve.add_argument("--port", type=int, help="by default any free one")
    serve.add_argument("--data-dir", metavar="DIR", help="where tables are loaded from and saved")
    serve.add_argument(
        "--in-memory", action="store_true", help="keep nothing: the tables end with the server"
    )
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
        "--rows-dir", metavar="DIR", help="working space for the rows past --max-memory"
    )
    serve.add_argument(
        "--train-when-full",
        action="store_true",
        help="at --max-memory, train the rows that exist and leave new keys out",
    )
    serve.add_argument("--follow", metavar="ARCHIVE", help="serve its latest version, read-only")
    serve.add_argument(
        "--at", metavar="LABEL_OR_NUMBER", type=_version, help="in place of the latest"
    )
    serve.add_argument(
        "--follow-every", type=float, metavar="SECONDS", help="by default 0.2, or 2 for S3 and GCS"
    )
    serve.add_argument(
        "--tags",
        action="append",
        metavar="TABLE=FILE",
        help="a CSV or Parquet file with the columns key and tag; replace it at any time",
    )
    serve.add_argument("--threads", type=int, metavar="N", help="the most that one call may use")
    serve.add_argument(
        "--http-port", type=int, metavar="PORT", help="also serve JSON and /metrics; 0 for any port"
    )

    label = commands.add_parser("label", help="point a label at a version of an archive")
    label.set_defaults(command=_label)
    label.add_argument("archive", metavar="ARCHIVE")
    label.add_argument("name", metavar="NAME")
    label.add_argument(
        "version",
        metavar="VERSION",
        nargs="?",
        type=_version,
        help="or a label; by default the latest",
    )

    inspect = commands.add_parser(
        "inspect",
        help="describe a server's tables, or verify saved ones or an archive's versions",
        epilog=_CREDENTIALS,
    )
    inspect.set_defaults(command=_inspect)
    inspect.add_argument(
        "place", metavar="PATH_OR_ADDRESS", help="a save, a folder, an archive, or HOST:PORT"
    )

    drop = commands.add_parser("drop", help="remove a server's table for good", epilog=_CREDENTIALS)
    drop.set_defaults(command=_drop)
    drop.add_argument("address", metavar="ADDRESS", help="HOST:PORT")
    drop.add_argument("name", metavar="NAME")

    near = commands.add_parser(
        "neighbors", help="list the keys nearest to one, by cosine", epilog=_CREDENTIALS
    )
    near.set_defaults(command=_neighbors)
    near.add_argument("place", metavar="PATH_OR_ADDRESS", help="a save, an archive, or HOST:PORT")
    near.add_argument("key", metavar="KEY")
    near.add_argument("--table", metavar="NAME", help="needed if there are several")
    near.add_argument("-k", type=int, default=10, help="how many; by default 10")

    convert = commands.add_parser(
        "convert",
        help="write a table's file in another format",
        epilog="A suffix names the format: .carls for a save, .parquet, and for word2vec .bin, or "
        ".txt, .vec or .w2v for its text. A compression's suffix may follow word2vec's.",
    )
    convert.set_defaults(command=_convert)
    convert.add_argument("source", metavar="SOURCE", help="a file, or an archive")
    convert.add_argument("target", metavar="TARGET")
    convert.add_argument("--key-dtype", choices=["string", "int64"], help="of a word2vec SOURCE")
    convert.add_argument("--table", metavar="NAME", help="needed if an archive has several")
    return parser


def _complain(problem: object) -> None:
    print(f"carls-ops: {problem}", file=sys.stderr)


def _version(text: str) -> int | str:
    return int(text) if re.fullmatch(r"[-+]?[0-9]{1,18}", text) else text


def _label(archive: str, name: str, version: int | str | None) -> None:
    print(f"{name} is at version {Archive(archive).label(name, version)}")


def _tag_files(pairs: list[str]) -> dict[str, str]:
    files: dict[str, str] = {}
    for table, _, file in (pair.partition("=") for pair in pairs):
        if not (table and file) or table in files:
            raise ValueError(f"--tags got {pairs}, but takes TABLE=FILE, once for each table.")
        files[table] = file
    return files


def _serve(in_memory: bool = False, threads: int | None = None, **options: Any) -> None:
    if in_memory == ("data_dir" in options or "follow" in options):
        raise ValueError(
            "serve needs exactly one of --data-dir DIR, which keeps the tables on disk; --follow "
            "ARCHIVE, which serves an archive's; and --in-memory, which loses them when it stops."
        )
    if threads is not None:
        os.environ["CARLS_NUM_THREADS"] = str(_checks.integer("--threads", threads, 1, 1 << 16))
    if "tags" in options:
        options["tags"] = _tag_files(options["tags"])
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("carls_ops").setLevel(logging.INFO)
    sys.setswitchinterval(0.0005)  # How long a request may keep the GIL from the others.
    signalled = _await_signals(_LONGEST_STOP_SECONDS if "follow" in options else None)
    with Server(**options) as server:
        http = f"HTTP on {server.http_url}\n" * bool(server.http_url)
        print(f"listening on {server.address}\n{http}", end="", flush=True)
        while not signalled:
            time.sleep(0.05)
        server._drain()


def _await_signals(patience: float | None) -> list[int]:
    """Returns a list that takes them, so that none ends the start or the last save.

    A follower has nothing to save, so a slow archive may not keep it for longer than `patience`.
    """
    signals: list[int] = []

    def take(number: int, _: object) -> None:
        signals.append(number)
        if patience:
            timer = threading.Timer(patience, os._exit, [0])
            timer.daemon = True
            timer.start()

    # Under nohup, the end of the terminal is to be ignored.
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    for number in (signal.SIGTERM, signal.SIGINT, *hangup):
        signal.signal(number, take)
    return signals


def _client(address: str) -> Any:
    return Place(address, _TIMEOUT_MS, Credentials._from_environment()).client()


def _is_address(place: str) -> bool:
    return bool(re.fullmatch(r"[^/]+:\d+", place)) and not os.path.exists(place)


def _inspect(place: str) -> int:
    if _is_address(place):
        problems = _inspecting.print_tables(place, _client(place))
    else:
        problems = _inspecting.print_files(_paths.checked("path", place))
    for problem in problems:
        _complain(problem)
    return 1 if problems else 0


def _drop(address: str, name: str) -> None:
    _client(address).drop(name.encode())
    print(f"dropped {name!r}")


def _neighbors(place: str, key: str, table: str | None, k: int) -> None:
    rows = _connect(place, table) if _is_address(place) else _opening.open(place, table)
    if rows.key_dtype == "int64" and not re.fullmatch(r"[-+]?[0-9]{1,20}", key):
        raise ValueError(f"KEY is {key!r}, but table {rows.name!r} has int64 keys.")
    wanted = int(key) if rows.key_dtype == "int64" else os.fsencode(key)
    if wanted not in rows:
        raise ValueError(f"Table {rows.name!r} has no key {key!r}.")
    _print_best(*rows.neighbors([wanted], k))


def _print_best(keys: Any, scores: Any) -> None:
    for key, score in zip(keys[0].tolist(), scores[0], strict=True):
        if score > -math.inf:
            print(f"{_frames.one_line(key)}\t{score:.6f}")


def _connect(address: str, name: str | None) -> Table:
    names = [name] if name else [table[0].decode() for table in _client(address).list()]
    if len(names) != 1:
        raise ValueError(f"Name a table with --table. {address} has {names or 'none'}.")
    return _opening.connect(address, names[0], credentials=Credentials._from_environment())


def _with_tensorflow(command: str, module: str) -> Any:
    if not all(map(importlib.util.find_spec, ("tensorflow", "carls_ops"))):
        raise ImportError(
            f"{command} needs TensorFlow. Install carls-ops, which brings it, in place of "
            "carls-lite."
        )
    return importlib.import_module(f"carls_ops.{module}")


def _convert(source: str, target: str, key_dtype: str | None, table: str | None) -> None:
    print(_with_tensorflow("convert", "_converting").convert(source, target, key_dtype, table))


def _fit(paths: list[str], archive: str, **columns: str) -> None:
    _with_tensorflow("fit", "_recommending.command").fit(paths, archive, columns)


def _recommend(archive: str, user: str, k: int) -> None:
    number, data = _history.published(Directory(_paths.checked("ARCHIVE", archive)), None)
    endpoint, items = Endpoint(data), _opening.open(archive, _history.TABLE, number)
    if endpoint.history and not endpoint.history.past(endpoint.history.events_of(user)).keys:
        _complain(f"The model has no events of user {user!r}. These items are popular lately.")
    run = Run(endpoint, lambda _: items, lambda _: None)
    _print_best(*run.outputs({"user": [user]}, k, {}))

"""A step that waits in a client reaches its server, whatever ends and whatever comes between."""

import gc
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import tensorflow as tf
from servers import (
    PlainClient,
    Proxy,
    ServerProcess,
    add_one,
    counter,
    value_of,
    wait_until,
)
from support import plain_table, rows_of, run_python, table_of

import carls_ops as carls

pytestmark = pytest.mark.one_store


@pytest.mark.parametrize(
    ("host", "spelling"),
    [("localhost", "127.0.0.1"), ("127.0.0.1", "LOCALHOST"), ("127.0.0.1", "proxy")],
)
def test_stop_keeps_the_step_under_every_spelling_of_the_address(host, spelling, tmp_path):
    with carls.Server(host=host, data_dir=tmp_path) as server:
        address = f"{spelling}:{server.port}"
        if spelling == "proxy":
            address = Proxy(server.port).address
        table = plain_table(1, name="t", service_address=address)
        add_one(table, flush=False)
    assert rows_of(carls.Table.load(tmp_path / "t.carls")) == {b"a": [1]}


def test_a_hangup_saves_as_sigterm_does_unless_it_is_ignored(tmp_path):
    for handler in (signal.SIG_DFL, signal.SIG_IGN):
        before = signal.signal(signal.SIGHUP, handler)
        try:
            server = ServerProcess("--data-dir", tmp_path, fresh=True).start()
        finally:
            signal.signal(signal.SIGHUP, before)
        add_one(counter(server))
        if handler is signal.SIG_IGN:
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            assert int(status.split("SigIgn:")[1].split()[0], 16) & 1 << signal.SIGHUP - 1
        assert server.end(signal.SIGTERM if handler is signal.SIG_IGN else signal.SIGHUP) == 0
    assert rows_of(carls.Table.load(tmp_path / "t.carls")) == {b"a": [2]}


class Doorman(grpc.GenericRpcHandler):
    """Passes calls on to a server, but first turns `refusals` of its steps away."""

    def __init__(self, server, refusals, code, message):
        self.refusals, self._status = refusals, (code, message)
        self._client = PlainClient(server.address)
        self._server = grpc.server(ThreadPoolExecutor(4), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def service(self, details):
        def answer(requests, context):
            method = details.method.split("/")[-1]
            if method == "Apply" and self.refusals:
                self.refusals -= 1
                context.abort(*self._status)
            yield from (reply.SerializeToString() for reply in self._client(method, *requests))

        return grpc.stream_stream_rpc_method_handler(answer)


def test_a_server_that_is_out_of_threads_is_tried_again():
    with carls.Server() as server:
        busy = Doorman(server, 3, grpc.StatusCode.RESOURCE_EXHAUSTED, "Server Threadpool Exhausted")
        add_one(table := counter(busy))
        assert (value_of(table), busy.refusals) == (1, 0)


def away_at_first(server):
    return Doorman(server, 4, grpc.StatusCode.UNAVAILABLE, "away")


def test_a_dropped_tables_last_step_outlasts_a_passing_fault():
    with carls.Server() as server:
        away, reader = away_at_first(server), counter(server)
        add_one(counter(away), flush=False)
        gc.collect()
        wait_until(lambda: len(reader))
        assert (value_of(reader), away.refusals) == (1, 0)


# /etc/hosts and the network are this process's own.
FOLLOW_A_NAME = """
import pathlib, sys, threading
from carls_lite import _server, connect

hosts = pathlib.Path("/etc/hosts")
hosts.write_text("127.0.0.2 tables.test\\n")
with _server.Server(host="127.0.0.2", port=7000, data_dir=sys.argv[1]):
    table = connect("tables.test:7000", "t", timeout_ms=15_000)
    assert len(table) == 1
threading.Timer(1, hosts.write_text, ["127.0.0.3 tables.test\\n"]).start()
with _server.Server(host="127.0.0.3", port=7000, data_dir=sys.argv[1]):
    assert table["k0"] == [1]
"""


def test_a_client_follows_its_servers_name_to_another_address(tmp_path):
    tools = shutil.which("unshare") and shutil.which("ip")
    if not tools or subprocess.run(["unshare", "-rmn", "true"]).returncode:
        pytest.skip("this user cannot make a network namespace")
    (tmp_path / "hosts").touch()
    mocks = 'ip link set lo up && mount --bind "$0" /etc/hosts && exec "$@"'
    table_of([[1]], name="t").save(tmp_path / "data/t.carls")
    python = [sys.executable, "-c", FOLLOW_A_NAME, tmp_path / "data"]
    command = ["unshare", "-rmn", "sh", "-c", mocks, tmp_path / "hosts", *python]
    subprocess.run(command, check=True, timeout=600)


def fork_with_a_waiting_step(directory):
    with carls.Server(data_dir=directory) as server:
        table = counter(server)
        add_one(table, flush=False)
        if (child := os.fork()) == 0:
            for call in (table.size, lambda: counter(server), carls.Server):
                with pytest.raises(tf.errors.FailedPreconditionError, match=r"fork.*spawn"):
                    call()
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert not list(Path(directory).glob("*.carls"))
        assert (value_of(table), table.step) == (1, 1)


def test_an_exit_sends_the_waiting_steps_but_a_forked_childs_leaves_all_alone(tmp_path):
    """These need a new interpreter, which takes seconds, so they share one."""
    code = """
        import ctypes, sys
        from servers import add_one, plain_table
        from test_last_steps import fork_with_a_waiting_step

        fork_with_a_waiting_step(sys.argv[1])
        add_one(usual := plain_table(1, name="usual", service_address=sys.argv[2]), flush=False)
        add_one(leaked := plain_table(1, name="leaked", service_address=sys.argv[3]), flush=False)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))  # It is never destroyed.
        """
    with carls.Server() as server:
        away = away_at_first(server)
        run_python(tmp_path, away.address, server.address, code=code, fresh=True)
        assert [value_of(counter(server, name)) for name in ("usual", "leaked")] == [1, 1]
        assert away.refusals == 0

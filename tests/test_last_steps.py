"""A step that waits in a client reaches its server, whatever ends and whatever comes between."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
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
    free_port,
    value_of,
    wait_until,
)
from support import ROOT, plain_table, rows_of, run_python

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


@pytest.mark.parametrize("end", ["dropped", "exit"])
def test_the_last_step_outlasts_a_passing_fault(end):
    with carls.Server() as server:
        away = Doorman(server, 4, grpc.StatusCode.UNAVAILABLE, "away")
        reader = counter(server)
        if end == "dropped":
            add_one(counter(away), flush=False)
            gc.collect()
            wait_until(lambda: len(reader))
        else:
            code = """
                import sys
                from servers import add_one, plain_table
                add_one(table := plain_table(1, name="t", service_address=sys.argv[1]), flush=False)
                """
            run_python(away.address, code=code, fresh=True)
        assert (value_of(reader), away.refusals) == (1, 0)


def follow_a_name(directory):
    """/etc/hosts and the network are this process's own."""
    port, hosts = free_port(), Path("/etc/hosts")
    hosts.write_text("127.0.0.2 tables.test\n")
    with carls.Server(host="127.0.0.2", port=port, data_dir=directory):
        table = plain_table(1, name="t", service_address=f"tables.test:{port}", timeout_ms=15_000)
        add_one(table)
    threading.Timer(1, hosts.write_text, ["127.0.0.3 tables.test\n"]).start()
    with carls.Server(host="127.0.0.3", port=port, data_dir=directory):
        assert value_of(table) == 1


def test_a_client_follows_its_servers_name_to_another_address(tmp_path):
    tools = shutil.which("unshare") and shutil.which("ip")
    if not tools or subprocess.run(["unshare", "-rmn", "true"]).returncode:
        pytest.skip("this user cannot make a network namespace")
    (tmp_path / "hosts").touch()
    mocks = 'ip link set lo up && mount --bind "$0" /etc/hosts && exec "$@"'
    code = f"import test_last_steps; test_last_steps.follow_a_name({str(tmp_path / 'data')!r})"
    command = ["unshare", "-rmn", "sh", "-c", mocks, tmp_path / "hosts", sys.executable, "-c", code]
    subprocess.run(command, cwd=ROOT / "tests", check=True, timeout=600)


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


def test_a_forked_child_gets_an_error_and_leaves_its_parents_step_and_files_alone(tmp_path):
    code = "import sys, test_last_steps as t; t.fork_with_a_waiting_step(sys.argv[1])"
    run_python(tmp_path, code=code, fresh=True)

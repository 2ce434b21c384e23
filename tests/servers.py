"""Real servers on loopback, and ways to come between them and their clients."""

import contextlib
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time

import grpc
import numpy as np
import pytest
import tensorflow as tf
from forks import Fork
from support import ROOT, plain_table, train

import carls_ops as carls
from carls_lite._credentials import Place
from carls_ops import service_pb2
from carls_ops._base import strategies
from carls_ops._base.native import ops

_local_cluster = runpy.run_path(str(ROOT / "examples/local_cluster.py"))
LocalCluster, free_address = _local_cluster["LocalCluster"], _local_cluster["free_address"]
serve_task = _local_cluster["serve"]
SHARD_DEVICES = ["/CPU:0"] * 3


def free_port():
    """No other test's server will take it, even while its own is down."""
    return int(free_address().split(":")[1])


class ServerProcess:
    """`carls-ops serve`. It can be started again on the same port. See `run_python` for `fresh`."""

    command = None  # Of another installation, from `--server-command`.

    def __init__(self, *options, fresh=False):
        self.options = [str(option) for option in options]
        if not {"--data-dir", "--follow"} & set(self.options):
            self.options.append("--in-memory")
        self.port = 0
        self.process = None
        self._fresh = fresh
        self._errors = tempfile.NamedTemporaryFile("a")  # noqa: SIM115 - it outlives this call.

    def launch(self):
        port = [] if "--port" in self.options else ["--port", str(self.port)]
        arguments = ["-m", "carls_ops", "serve", *port, *self.options]
        self._output = tempfile.NamedTemporaryFile("a")  # noqa: SIM115 - so does this.
        files = {"stdout": self._output, "stderr": self._errors}
        if self.command:
            self.process = subprocess.Popen([self.command, *arguments[2:]], **files)
        elif self._fresh:
            self.process = subprocess.Popen([sys.executable, *arguments], **files)
        else:
            self.process = Fork(arguments, **files)
        return self

    def start(self):
        output = self.launch()._output.name
        wait_until(lambda: "\n" in read(output) or self.process.poll() is not None, 300)
        line = read(output).partition("\n")[0]
        assert line.startswith("listening on 127.0.0.1:"), self.log()
        self.address = line.split()[-1]
        self.port = int(self.address.split(":")[1])
        self.http_url = read(output).split()[-1]
        return self

    def log(self):
        return read(self._errors.name)

    def end(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        return self.process.wait(60)

    stop = end

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: "stopped" in read(f"/proc/{self.process.pid}/status"))
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def read(path):
    with open(path) as file:
        return file.read()


@pytest.fixture
def serve():
    """Starts server processes, and kills those that are left."""
    started = []

    def start(*options, fresh=False):
        started.append(ServerProcess(*options, fresh=fresh))
        return started[-1].start()

    yield start
    for server in started:
        server.end()


@contextlib.contextmanager
def tables_on(store):
    """With "remote", each table that would be in this process is on a server, over gRPC."""
    servers = []
    create = carls.Table._create

    @tf.autograph.experimental.do_not_convert
    def create_remotely(table, config, name, place, auto_apply):
        if not place.address:
            name = f"table_{next(carls._backends.core._unnamed)}" if name is None else name
            # Local tables of one name are separate, so these go to separate servers.
            free = next((entry for entry in servers if name not in entry[1]), None)
            if free is None:
                server = ServerProcess().start() if ServerProcess.command else carls.Server()
                servers.append(free := (server, []))
            free[1].append(name)
            place = Place(free[0].address)
        create(table, config, name, place, auto_apply)

    with pytest.MonkeyPatch.context() as patch:
        if store == "remote":
            patch.setattr(carls.Table, "_create", create_remotely)
        elif store == "sharded":
            patch.setattr(strategies, "shard_devices", lambda: SHARD_DEVICES)
        yield
    for server, _ in servers:
        server.stop()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def counter(server, name="t", **options):
    """Returns a remote table of one column, for `add_one`."""
    return plain_table(1, name=name, service_address=server.address, **options)


def add_one(table, key="a", flush=True):
    """Without `flush` the step waits, as that of a layer or of an older stored graph may."""
    if flush:
        train(table, lambda: -table.lookup([key]))
        return
    (handle,) = table._backend.handles
    rows, memo, _ = ops.carls_lookup(handle, 0.0, [key], [], [], table.dim, "mean", True, "")
    ops.carls_lookup_gradient(handle, handle, memo, -tf.ones_like(rows), 1.0, [], [])


def value_of(table, key="a"):
    return float(table.lookup(key, False)[0])


class Proxy:
    """Passes TCP on to a server. While `deaf`, what the server says is lost."""

    def __init__(self, port):
        self.deaf = False
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                try:
                    server = socket.create_connection(("127.0.0.1", port))
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, server]
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_reply):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not (is_reply and self.deaf):
                    target.sendall(data)

    def cut(self):
        """Ends the connections so far, and lets later ones work."""
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.deaf = False

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()


class PlainClient:
    """Calls the service with nothing but grpcio and the generated messages."""

    def __init__(self, address):
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_send_message_length", -1)]
        self.channel = grpc.insecure_channel(address, options)

    def __call__(self, method, *requests, **options):
        reply = (
            service_pb2.DESCRIPTOR.services_by_name["Tables"].methods_by_name[method].output_type
        )
        call = self.channel.stream_stream(
            f"/carls.service.Tables/{method}",
            lambda request: request if isinstance(request, bytes) else request.SerializeToString(),
            getattr(service_pb2, reply.name).FromString,
        )
        return list(call(iter(requests), timeout=60, **options))


def keys_message(keys, starts=()):
    return service_pb2.Keys(
        data=b"".join(keys),
        lengths=np.array([len(key) for key in keys], np.uint32).tobytes(),
        starts=np.array(starts, np.int64).tobytes(),
    )

"""SeaweedFS as an S3 server on loopback, and a way to come between it and its clients."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import uuid

import pytest

from .helpers import wait_until

KEYS = {"accessKey": "tests", "secretKey": "not-a-secret"}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [own.getsockname()[1] for own in held]


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    """Gives the port of its S3."""
    if not (weed := shutil.which(os.environ.get("WEED", "weed")) or shutil.which("weed")):
        pytest.skip("It needs SeaweedFS's `weed`, which `make test` installs with micromamba.")
    folder, ports = tmp_path_factory.mktemp("seaweed"), iter(free_ports(8))
    identity = {"name": "tests", "credentials": [KEYS], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = {
        f"{part}.port{kind}": next(ports)
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    options |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "master.peers": "none"}
    options |= {"master.telemetry": "false", "s3": "true", "s3.port.iceberg": 0}
    options |= {"s3.config": folder / "s3.json", "volume.max": 64, "volume.minFreeSpace": "1MiB"}
    options |= {"master.volumeSizeLimitMB": 512, "master.defaultReplication": "000"}
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", options["s3.port"])) == 0

    try:
        wait_until(is_up, 120)
        yield options["s3.port"]
    finally:
        process.kill()
        process.wait()


class Gateway(http.server.ThreadingHTTPServer):
    """Passes requests on. `before(method, path)` may wait, or return a status to fail with."""

    def __init__(self, port):
        self.port, self.before, self.after = port, lambda *_: None, lambda *_: None
        super().__init__(("127.0.0.1", 0), _Handler)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Handler(http.server.BaseHTTPRequestHandler):
    def pass_on(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := self.server.before(self.command, self.path):
            return self.send_error(status)
        store = http.client.HTTPConnection("127.0.0.1", self.server.port)
        with contextlib.closing(store):
            store.request(self.command, self.path, body, self.headers)
            data = (reply := store.getresponse()).read()
        if status := self.server.after(self.command, self.path):
            return self.send_error(status)
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = pass_on

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(seaweed, monkeypatch):
    """A gateway with the `url` of an empty folder. No client looks for other credentials."""
    gateway = Gateway(seaweed)
    endpoint = f"http://127.0.0.1:{gateway.server_port}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEYS["accessKey"],
        "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"],
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    from obstore import store

    # SeaweedFS makes a bucket for an administrator's first object. One with bytes also needs a
    # volume, which comes some time after the port does, and this client retries until then.
    store.from_url("s3://shop").put("made", bytes(1 << 20))
    gateway.url = f"s3://shop/{uuid.uuid4().hex}/archive"
    gateway.files = store.from_url(gateway.url)
    yield gateway
    gateway.shutdown()
    gateway.server_close()

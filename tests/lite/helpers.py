"""What several test files need, here and in the folder above."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import textwrap
import time
import urllib.parse

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import carls_lite


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def names(count):
    return [f"k{i}".encode() for i in range(count)]


def table_of(values, keys=None, **options):
    """Returns a light table with these rows, by default under the keys k0, k1 and so on."""
    values = np.asarray(values, np.float32)
    table = carls_lite.Table(values.shape[1], **options)
    table.assign(names(len(values)) if keys is None else keys, values)
    return table


def opened(table, tmp_path):
    table.save(tmp_path / "table.carls")
    return carls_lite.open(tmp_path / "table.carls")


def rows_in(lite):
    keys = lite.most_common(len(lite) + 1).keys
    return dict(zip(keys.tolist(), lite.lookup(keys).tolist(), strict=True))


def state_in(lite):
    """Returns each key's row, count and tags, in the order of the rows."""
    keys, values = lite.to_numpy()
    tags = [list(own) for own in lite.tags(keys)]
    return list(zip(keys.tolist(), values.tolist(), lite.counts(keys).tolist(), tags, strict=True))


def refused(match):
    return pytest.raises(
        carls_lite.Error, match=match, check=lambda error: error.code == "FAILED_PRECONDITION"
    )


def flip_a_bit(path):
    """As a disk does, which leaves the file's times."""
    data, status = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def ask(server, path, body=None, context=None, **headers):
    """Returns the status and the reply."""
    host = urllib.parse.urlsplit(server.http_url).netloc
    if context:
        connection = http.client.HTTPSConnection(host, timeout=60, context=context)
    else:
        connection = http.client.HTTPConnection(host, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    with contextlib.closing(connection):
        connection.request("GET" if body is None else "POST", path, data, headers)
        reply = connection.getresponse()
        is_json = reply.headers.get_content_type() == "application/json"
        return reply.status, json.load(reply) if is_json else reply.read().decode()


def version_of(server, path="/healthz", body=None):
    """Returns the reply's header Carls-Version."""
    connection = http.client.HTTPConnection(server.http_url.partition("//")[2], timeout=60)
    with contextlib.closing(connection):
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
        return int(connection.getresponse().headers["Carls-Version"])


def replace_file(path, text):
    (new := path.with_name("new")).write_text(text)
    new.replace(path)


def metrics(server):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(ask(server, "/metrics")[1])
        for sample in family.samples
    }


def run_code(code, *arguments, **options):
    """Runs it in a new interpreter, and returns what it has printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout

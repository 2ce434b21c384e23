"""Lets this folder run by itself: `pytest tests/lite --confcutdir tests/lite`."""

import subprocess
import sys
import types

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "one_store: is not repeated on a server or in shards")


@pytest.fixture
def command_server():
    """Starts `carls-ops serve` with HTTP, and ends it. It must end well."""
    processes = []

    def start(*options):
        command = [sys.executable, "-m", "carls_lite", "serve", "--http-port", "0", *options]
        processes.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        address, http_url = (process.stdout.readline().split()[-1] for _ in range(2))
        return types.SimpleNamespace(address=address, http_url=http_url, process=process)

    yield start
    for process in processes:
        process.terminate()
        process.communicate(timeout=60)
    assert not any(process.returncode for process in processes)

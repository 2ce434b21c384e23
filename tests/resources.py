"""Hooks and a fixture that keep a whole run within a small machine's memory."""

import contextlib
import ctypes
import fcntl
import os
import tempfile
import threading
import time

import psutil
import pytest

WORKER_LIMIT = 3 * 2**30
_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def pytest_configure():
    threading.Thread(target=end_a_swollen_worker, daemon=True).start()
    # By itself, malloc comes to keep up to 64 MB of freed memory for each of many threads.
    _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


def end_a_swollen_worker():
    """It aborts, so that pytest prints where it was, and xdist names the test and goes on."""
    worker = psutil.Process()
    while own_bytes(worker) < WORKER_LIMIT:
        time.sleep(0.2)
    os.abort()


def own_bytes(process):
    """Leaves out TensorFlow's libraries, which all processes share."""
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - memory.shared


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """The wait for another large test comes before the time limit starts."""
    before = own_bytes(psutil.Process())
    with contextlib.ExitStack() as held:
        if item.get_closest_marker("gigabytes"):
            path = os.path.join(tempfile.gettempdir(), f"carls-ops-tests-{os.getuid()}.lock")
            fcntl.lockf(held.enter_context(open(path, "w")), fcntl.LOCK_EX)
        result = yield
    if own_bytes(psutil.Process()) > before + (16 << 20):
        _LIBC.malloc_trim(0)
    return result


@pytest.fixture(autouse=True)
def memory_limit(request):
    """Kills the largest child of a `gigabytes` test if together they pass its limit.

    An rlimit would hold for each alone, and would count the stacks of a large machine's threads.
    """
    if not (marker := request.node.get_closest_marker("gigabytes")):
        yield
        return
    limit, done, sums = marker.args[0] * 2**30, threading.Event(), [0]

    def watch():
        while not done.wait(0.1):
            sizes = {child: own_bytes(child) for child in psutil.Process().children(recursive=True)}
            sums.append(sum(sizes.values()))
            if sums[-1] > limit:
                with contextlib.suppress(psutil.NoSuchProcess):
                    max(sizes, key=sizes.get).kill()

    (watcher := threading.Thread(target=watch)).start()
    yield
    done.set()
    watcher.join()
    assert max(sums) <= limit, f"Its processes took {max(sums) / 2**30:.1f} GB, over its limit."

"""A trainer's tables take each version all at once. tests/lite has the other followers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from servers import wait_until

import carls_ops as carls

pytestmark = pytest.mark.one_store
KEYS = np.arange(2000)


@pytest.fixture
def publish(tmp_path, store):
    """In version n, users hold (n, 1) and items (1, -n). So only one version's rows score 0."""
    archive = carls.Archive(tmp_path)
    tables = {name: carls.Table(2, key_dtype="int64") for name in ("users", "items")}

    def publish(number):
        keys = KEYS if number % 5 == 1 else KEYS[:300]  # Some versions are whole ones.
        tables["users"].assign(keys, np.tile([number, 1.0], [len(keys), 1]))
        tables["items"].assign(keys, np.tile([1.0, -number], [len(keys), 1]))
        assert archive.save(tables) == number

    publish(1)
    return publish


@pytest.mark.parametrize("store", ["local", "sharded"], indirect=True)
def test_the_tables_of_a_process_change_together(tmp_path, publish):
    tables = {name: carls.Table(2, key_dtype="int64") for name in ("users", "items")}
    done, seen = threading.Event(), [0]

    def read():
        while not done.is_set():
            users, items = (table.lookup(0, False).numpy() for table in tables.values())
            seen.extend([users[0], -items[1]])

    with carls.Archive(tmp_path).follow(tables, 0.002), ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            for number in range(2, 16):
                publish(number)
                wait_until(lambda number=number: seen[-1] == number)
        finally:
            done.set()
        reader.result()
    assert seen == sorted(seen)

"""A follower notices every new version, and takes it all at once."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import carls_lite
from carls_lite import Archive, Table, _server
from carls_lite._http import calls
from carls_lite._server import Server

from .helpers import ask, table_of, wait_until

pytestmark = pytest.mark.one_store
KEYS = np.arange(2000)
REQUEST = {"inputs": {"table": "users", "keys": [0]}, "keys": [0]}


@pytest.fixture(autouse=True)
def eager_followers(monkeypatch):
    monkeypatch.setattr(_server, "_FOLLOW_EVERY_SECONDS", 0.002)


@pytest.mark.parametrize("how", ["made anew", "link moved"])
def test_followers_notice_another_archive_with_the_same_number(tmp_path, how):
    for name in ("old", "new"):
        Archive(tmp_path / name).save(table_of([[1, 0]], [name], name="t"))
    (path := tmp_path / "current").symlink_to("old")
    lite = carls_lite.open(path)
    with (
        Archive(path).follow(own := Table(2), 0.002),
        Server(follow=path) as server,
    ):
        served = carls_lite.connect(server.address, "t")
        if how == "made anew":
            shutil.rmtree(tmp_path / "old")
            (tmp_path / "new").rename(tmp_path / "old")
        else:
            (tmp_path / "next").symlink_to("new")
            (tmp_path / "next").replace(path)
        assert lite.refresh() == 1
        wait_until(lambda: all("new" in table for table in (lite, own, served)))
        assert not any("old" in table for table in (lite, own, served))


@pytest.fixture
def publish(tmp_path):
    """In version n, users hold (n, 1) and items (1, -n). So only one version's rows score 0."""
    archive = Archive(tmp_path)
    tables = {name: Table(2, key_dtype="int64") for name in ("users", "items")}

    def publish(number):
        keys = KEYS if number % 5 == 1 else KEYS[:300]  # Some versions are whole ones.
        tables["users"].assign(keys, np.tile([number, 1.0], [len(keys), 1]))
        tables["items"].assign(keys, np.tile([1.0, -number], [len(keys), 1]))
        assert archive.save(tables) == number

    publish(1)
    return publish


def test_a_request_that_spans_a_switch_is_answered_from_one_version(tmp_path, publish, monkeypatch):
    looked_up, tries = calls.Call._looked_up, []
    with Server(follow=tmp_path, http_port=0) as server:
        users = carls_lite.connect(server.address, "users")

        def and_then_switch(*arguments):
            tries.append(rows := looked_up(*arguments))
            if len(tries) == 1:
                publish(2)
                wait_until(lambda: users[0][0] == 2)
            return rows

        monkeypatch.setattr(calls.Call, "_looked_up", and_then_switch)
        assert ask(server, "/v1/tables/items/score", REQUEST)[1]["scores"] == [0]
        assert len(tries) == 2


def test_the_tables_of_a_process_change_together(tmp_path, publish):
    tables = {name: Table(2, key_dtype="int64") for name in ("users", "items")}
    done, seen = threading.Event(), [0]

    def read():
        while not done.is_set():
            users, items = (table.lookup(0) for table in tables.values())
            seen.extend([users[0], -items[1]])

    with Archive(tmp_path).follow(tables, 0.002), ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            for number in range(2, 16):
                publish(number)
                wait_until(lambda number=number: seen[-1] == number)
        finally:
            done.set()
        reader.result()
    assert seen == sorted(seen)


def test_a_servers_tables_change_together(tmp_path, publish):
    done = threading.Event()
    with Server(follow=tmp_path, http_port=0) as server, ThreadPoolExecutor(2) as pool:
        users, items = (carls_lite.connect(server.address, name) for name in ("users", "items"))

        def over_http():
            while not done.is_set():
                assert ask(server, "/v1/tables/items/score", REQUEST)[1]["scores"] == [0]

        def over_grpc():
            seen = []
            while not done.is_set():
                seen += [users[0][0], -items[0][1]]
            assert seen == sorted(seen)

        readers = [pool.submit(read) for read in (over_http, over_grpc)]
        try:
            for number in range(2, 26):
                publish(number)
                wait_until(lambda number=number: users[0][0] == number)
        finally:
            done.set()
        for reader in readers:
            reader.result()


def test_the_command_follows_what_a_light_table_publishes(tmp_path, publish, command_server):
    server = command_server("--follow", tmp_path)
    publish(2)
    wait_until(lambda: carls_lite.connect(server.address, "users")[0][0] == 2)
    assert ask(server, "/v1/tables/items/lookup", {"keys": [0]})[1]["vectors"] == [[1, -2]]


def test_a_follower_without_a_name_keeps_to_its_table_or_else_takes_the_only_one(tmp_path):
    archive = Archive(tmp_path)
    archive.save(items := table_of([[1, 0]]))
    opened = carls_lite.open(tmp_path)
    with archive.follow(own := Table(2), 0.002):
        items.assign(["new"], [[2, 0]])
        archive.save({"users": table_of([[3, 0]], ["user"]), items.name: items})
        opened.refresh()
        wait_until(lambda: "new" in own and "new" in opened)
        archive.save(table_of([[4, 0]], ["again"]), replace=True)
        opened.refresh()
        wait_until(lambda: "again" in own and "again" in opened)

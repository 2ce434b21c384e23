"""Labels, compacting, and what an operator sees of a follower."""

import http.client
import json
import logging
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import carls_lite
from carls_lite import Archive, NotFoundError, Table, _cli
from carls_lite._archive.directory import Directory
from carls_lite._following import mirror
from carls_lite._http import calls
from carls_lite._server import Server

from .helpers import ask, flip_a_bit, gaussian, metrics, state_in, table_of, version_of, wait_until

pytestmark = pytest.mark.one_store
LOOKUP = "/v1/tables/t/lookup", {"keys": ["now"]}


class Writer:
    """In version n, the key "now" has the row (n, 0)."""

    def __init__(self, path, **options):
        self.archive, self.table = Archive(path, **options), table_of(gaussian(500, 2), name="t")
        self.number = 0

    def save(self, times=1):
        for _ in range(times):
            self.number += 1
            self.table.assign(["now"], [[self.number, 0]])
            assert self.archive.save(self.table) == self.number
        return self


def following(path, **options):
    return Server(follow=path, http_port=0, follow_every=0.005, **options)


def test_a_labelled_version_is_kept_until_its_label_moves(tmp_path):
    writer, other = Writer(tmp_path, keep=2).save(2), Archive(tmp_path)
    assert (other.label("stable", 1), other.label("canary")) == (1, 2)
    writer.save(5)
    assert (other.versions(), other.labels()) == ([1, 2, 6, 7], {"canary": 2, "stable": 1})
    copy = Table(2)
    assert other.restore(copy, "stable") == copy["now"][0] == 1
    opened = carls_lite.open(tmp_path, version="stable")
    assert other.label("stable", "canary") == opened.refresh() == opened["now"][0] == 2
    assert writer.save().archive.versions() == [2, 7, 8]
    for call, error, match in [
        (lambda: other.label("stable", 1), NotFoundError, r"no version 1. It has \[2, 7, 8\]"),
        (lambda: other.restore(copy, "stabel"), NotFoundError, "no label 'stabel'.*'stable'"),
        (lambda: other.label("7"), ValueError, "name is '7', but a label is a letter"),
        (lambda: other.label("../x"), ValueError, "a label is a letter"),
        (lambda: Archive(tmp_path / "none").label("a"), NotFoundError, "has no version"),
    ]:
        with pytest.raises(error, match=match):
            call()


@pytest.mark.parametrize("first", ["label", "writer"])
def test_a_label_and_a_save_at_once_leave_no_label_without_its_version(tmp_path, first):
    writer, other = Writer(tmp_path, keep=1).save(), Archive(tmp_path)
    folder = (other if first == "label" else writer.archive)._directory.folder
    act = getattr(folder, method := "write" if first == "label" else "remove")

    def after_the_other(*arguments):
        setattr(folder, method, act)
        writer.save() if first == "label" else other.label("stable", 1)
        act(*arguments)

    setattr(folder, method, after_the_other)
    if first == "label":
        with pytest.raises(NotFoundError, match="just dropped version 1"):
            other.label("stable", 1)
        assert other.labels() == {}
    else:
        assert writer.save().archive.versions() == [1, 2]
        assert carls_lite.open(tmp_path, version="stable")["now"][0] == 1


def test_a_damaged_label_drops_no_version(tmp_path, caplog):
    writer = Writer(tmp_path, keep=1).save()
    writer.archive.label("stable")
    (tmp_path / "labels/stable").write_text("")
    assert writer.save().archive.versions() == [1, 2]
    assert "labels/stable holds no number" in caplog.text
    assert writer.archive.label("stable") == 2


def test_after_compact_no_file_holds_a_key_of_no_version(tmp_path):
    writer, states = Writer(tmp_path, keep=3), {}
    writer.table.assign(["erased-early", "erased-late"], [[1, 1], [2, 2]])
    writer.save().table.remove(["erased-early"])
    writer.save().archive.label("stable")
    writer.table.assign(["erased-between"], [[3, 3]])
    writer.save().table.remove(["erased-between", "erased-late"])
    writer.table.tag(["k1"], "new")
    archive = writer.save(3).archive
    for number in archive.versions():
        states[number] = state_in(carls_lite.open(tmp_path, version=number))

    def erased():
        data = b"".join(path.read_bytes() for path in tmp_path.glob("*.carls"))
        return [word for word in ("early", "between", "late") if f"erased-{word}".encode() in data]

    assert erased() == ["early", "between", "late"]
    with following(tmp_path) as server:
        Archive(tmp_path).compact()
        assert (erased(), archive.versions()) == (["late"], [2, 4, 5, 6])
        for number, state in states.items():
            assert state_in(carls_lite.open(tmp_path, version=number)) == state
        files = set(tmp_path.iterdir())
        archive.compact()
        assert set(tmp_path.iterdir()) == files
        archive.label("stable")
        writer.save().archive.compact()
        assert erased() == []
        assert next(tmp_path.glob("7-*")).stat().st_size < 1000  # It still holds only changes.
        wait_until(lambda: ask(server, *LOOKUP)[1]["vectors"] == [[7, 0]])


def test_a_read_goes_on_if_its_files_are_compacted_meanwhile(tmp_path, monkeypatch):
    writer, check = Writer(tmp_path, keep=1).save(3), Directory.check

    def after_compacting(*arguments, **keywords):
        monkeypatch.setattr(Directory, "check", check)
        writer.archive.compact()
        check(*arguments, **keywords)

    monkeypatch.setattr(Directory, "check", after_compacting)
    assert carls_lite.open(tmp_path, version=3)["now"][0] == 3


@pytest.mark.parametrize("damage", ["flipped", "missing", "half copied", "list cut"])
def test_a_follower_starts_from_the_newest_whole_version(tmp_path, caplog, damage):
    Writer(tmp_path).save(3)
    path = tmp_path / "version-3.json" if damage == "list cut" else next(tmp_path.glob("3-*"))
    data = path.read_bytes()
    if damage == "flipped":
        flip_a_bit(path)
    else:
        path.unlink() if damage == "missing" else path.write_bytes(data[: len(data) // 2])
    with following(tmp_path) as server:
        assert (ask(server, "/readyz")[0], version_of(server, *LOOKUP)) == (200, 2)
        assert "It is at version 2." in caplog.text
        assert metrics(server)["carls_follow_failures_total",] >= 1
        path.write_bytes(data)
        wait_until(lambda: version_of(server) == 3)


def test_at_follows_a_label_or_holds_a_number(tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO, "carls_ops")
    writer = Writer(tmp_path, keep=2).save(2)
    with following(tmp_path, at="stable") as stable, following(tmp_path, at=1) as held:
        assert [ask(stable, path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
        assert ask(stable, *LOOKUP)[0] == 503
        writer.archive.label("before", 2)
        writer.save(3)
        for arguments, number in ([], 5), (["before"], 2), (["4"], 4):
            assert _cli.main(["label", str(tmp_path), "stable", *arguments]) == 0
            assert capsys.readouterr().out == f"stable is at version {number}\n"
            wait_until(lambda number=number: version_of(stable) == number)
            assert ask(stable, *LOOKUP)[1]["vectors"] == [[number, 0]]
            assert caplog.text.count(f"Serving version {number} of") == 1
        assert ask(held, *LOOKUP)[1]["vectors"] == [[1, 0]]
        assert metrics(held)["carls_follow_failures_total",] == 0
        with writer.archive.follow(own := Table(2), 0.005, "stable"):
            assert own["now"][0] == 4
            writer.archive.label("stable", 2)
            wait_until(lambda: own["now"][0] == 2)
    for options, match in [({"at": 0}, "at is 0"), ({"follow_every": 0}, "must be above 0")]:
        with pytest.raises(ValueError, match=match):
            Server(follow=tmp_path, **options)
    with pytest.raises(ValueError, match="no archive to follow"):
        Server(at="stable")


def test_probes_need_no_token_and_ready_means_indexed(tmp_path, monkeypatch):
    Archive(tmp_path / "a").save(table_of(gaussian(20_000, 8), name="t"))
    (tmp_path / "token").write_text("sesame")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    early, build, seen = (
        type("Early", (), {"http_url": f"http://127.0.0.1:{port}"}),
        mirror._build_index,
        [],
    )

    def asking_first(*arguments):
        seen.extend(ask(early, path)[0] for path in ("/healthz", "/readyz", "/metrics"))
        build(*arguments)

    monkeypatch.setattr(mirror, "_build_index", asking_first)
    with Server(follow=tmp_path / "a", http_port=port, token_file=tmp_path / "token") as server:
        assert (seen, ask(server, "/readyz")[0]) == ([200, 503, 401], 200)
        (table,) = ask(server, "/v1/tables", Authorization="Bearer sesame")[1]["tables"]
        assert table["index_bytes"] > 20_000 * 8


def test_a_whole_version_or_a_large_change_is_indexed_before_the_switch(tmp_path, caplog):
    caplog.set_level(logging.INFO, "carls_ops")
    archive, table = Archive(tmp_path), table_of(gaussian(40_000, 64), name="t")
    archive.save(table)
    with following(tmp_path) as server:
        for count, whole in (10, "none"), (20_000, "'t'"), (40_000, "'t'"):
            table.assign([f"k{i}" for i in range(count)], gaussian(count, 64, seed=count))
            number = archive.save(table)
            wait_until(lambda number=number: f"Serving version {number} " in caplog.text)
            assert caplog.text.endswith(f"Tables loaded whole: {whole}.\n")
            assert metrics(server)["carls_table_index_bytes", "t"] > 40_000 * 64


def test_metrics_count_what_was_not_found_across_versions(tmp_path):
    start, writer = time.time(), Writer(tmp_path).save()
    with following(tmp_path) as server:
        for _ in range(2):
            search = {"inputs": {"table": "t", "keys": ["new", "", "k1"]}, "k": 1}
            assert ask(server, "/v1/tables/t/top_k", search | {"with_tags": "none"})[0] == 200
            number = writer.archive.save(table_of(gaussian(9, 2), name="t"), replace=True)
            wait_until(lambda number=number: version_of(server) == number)
        names = [
            f"carls_table_{own}_total" for own in ("unknown_keys", "fallbacks", "empty_results")
        ]
        wait_until(lambda: [metrics(server)[name, "t"] for name in names] == [2, 4, 6])
        assert start < metrics(server)["carls_followed_version_timestamp_seconds",] < time.time()


def test_a_request_whose_client_gives_up_is_counted(tmp_path, monkeypatch):
    Writer(tmp_path).save()
    begun = threading.Event()
    monkeypatch.setattr(
        calls.Call, "answer", lambda call, *_: begun.set() or wait_until(lambda: call._cancelled)
    )
    with following(tmp_path) as server:
        connection = http.client.HTTPConnection(server.http_url.partition("//")[2])
        connection.request("POST", LOOKUP[0], json.dumps(LOOKUP[1]))
        assert begun.wait(60)
        connection.close()
        wait_until(lambda: ("carls_http_requests_total", "lookup", "499") in metrics(server))


def test_floats_have_the_digits_of_a_float32_also_in_a_large_reply(tmp_path):
    Archive(tmp_path).save(table_of(values := gaussian(3000, 3), name="t"))
    with following(tmp_path) as server:
        keys = [f"k{i}" for i in range(3000)]
        found = ask(server, LOOKUP[0], {"keys": [keys, keys[::-1]]})[1]["vectors"]
        np.testing.assert_array_equal(np.float32(found), [values, values[::-1]])
        assert found[0][0] == [float(str(value)) for value in values[0]]
        search = {"inputs": values.tolist(), "k": 3, "allow": keys[:2]}
        found = ask(server, "/v1/tables/t/top_k", search)[1]
        assert [sorted(own) for own in found["keys"]] == [keys[:2]] * 3000


def test_sigterm_drains(tmp_path, command_server):
    Writer(tmp_path).save()
    server = command_server("--follow", tmp_path, "--threads", "1")
    answered = threading.Semaphore(0)

    def until_told_to_go():
        connection = http.client.HTTPConnection(server.http_url.partition("//")[2], timeout=60)
        while True:
            connection.request("POST", LOOKUP[0], json.dumps(LOOKUP[1]))
            reply = connection.getresponse()
            assert json.load(reply)["vectors"] == [[1, 0]]
            answered.release()
            if reply.headers["Connection"] == "close":
                return

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(until_told_to_go) for _ in range(4)]
        assert all(answered.acquire(timeout=60) for _ in range(100))
        server.process.send_signal(signal.SIGTERM)
        for client in clients:
            client.result()
    assert ask(server, *LOOKUP)[0] == 200
    assert [ask(server, path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
    assert server.process.wait(60) == 0

"""JSON and metrics over HTTP."""

import http.client
import json
import re
import socket
import ssl
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

import carls_lite
from carls_lite import Archive, Table
from carls_lite._http import calls, limits
from carls_lite._server import Server

from .helpers import ask, metrics, table_of, wait_until

pytestmark = pytest.mark.one_store
KEYS = ["tea", "007", "café\n", b"\xff"]
IDS = [2**53 - 1, 2**53 + 1, -(2**53) - 1, -2]
NAME = 'it"ems/é\n'
ITEMS = f"/v1/tables/{urllib.parse.quote(NAME, safe='')}"
SEARCH = {"inputs": [[1, 0]], "k": 1}


def send(server, data):
    connection = socket.create_connection(("127.0.0.1", int(server.http_url.split(":")[-1])), 60)
    connection.sendall(data)
    return connection


def head(length):
    lines = f"POST {ITEMS}/top_k HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}"
    return f"{lines}\r\n\r\n".encode()


def put(data_dir, table):
    table.save(data_dir / f"{urllib.parse.quote(table.name, safe='')}.carls")


@pytest.fixture
def server(tmp_path):
    items = table_of([[4, 0], [3, 1], [2, 2], [1, 3]], KEYS, name=NAME)
    items.tag(KEYS[1:], "new")
    put(tmp_path / "data", items)
    put(tmp_path / "data", table_of([[1, 0], [0, 1]], [7, 2**62], name="users", key_dtype="int64"))
    with Server(http_port=0, data_dir=tmp_path / "data") as server:
        yield server


@pytest.fixture
def server_of_ids(tmp_path):
    put(tmp_path, table_of([[4], [3], [2], [1]], IDS, name="ids", key_dtype="int64"))
    with Server(http_port=0, data_dir=tmp_path) as server:
        yield server


def test_the_calls(server):
    tables = ask(server, "/v1/tables")[1]["tables"]
    assert [(own["name"], own["rows"], own["dim"]) for own in tables] == [
        (NAME, 4, 2),
        ("users", 2, 2),
    ]
    users = {"table": "users", "keys": [7, 2**62]}
    pooled = {"table": "users", "keys": [[7, 2**62]], "combiner": "mean", "weights": [[3, 1]]}
    for path, body, expected in [
        ("lookup", {"keys": ["007", "\udcff", "none"]}, {"vectors": [[3, 1], [1, 3], [0, 0]]}),
        (
            "top_k",
            {"inputs": users, "k": 9, "with_tags": "new", "exclude": [["007"], []]},
            {
                "keys": [["café\n", "\udcff"], ["\udcff", "café\n", "007"]],
                "scores": [[2, 1], [3, 2, 1]],
            },
        ),
        ("top_k", {"inputs": pooled, "k": 1}, {"keys": [["tea"]], "scores": [[3]]}),
        ("top_k", {"inputs": [0, 1], "k": 1, "deny": None}, {"keys": ["\udcff"], "scores": [3]}),
        (
            "neighbors",
            {"keys": ["tea", "none"], "k": 1, "similarity": "dot"},
            {"keys": [["007"], []], "scores": [[12], []]},
        ),
        ("score", {"inputs": users, "keys": [["tea", "none"], []]}, {"scores": [[4, None], []]}),
    ]:
        assert ask(server, f"{ITEMS}/{path}", body) == (200, {"keys": body.get("keys"), **expected})
    assert ask(server, "/v1/tables/users/top_k", {"inputs": [[0, 1]], "k": 1})[1]["keys"] == [
        [str(2**62)]
    ]


def test_int64_keys_that_a_double_would_round_travel_as_strings(server_of_ids):
    server, keys, sent = server_of_ids, IDS, [IDS[0], str(IDS[1]), str(IDS[2]), -2]
    search = {"inputs": [1], "k": 4}
    for path, body, expected in [
        ("top_k", search, sent),
        ("top_k", {**search, "deny": sent[1:2]}, [sent[0], *sent[2:]]),
        ("top_k", {**search, "allow": list(map(str, keys[:2]))}, sent[:2]),
        ("top_k", {**search, "exclude": sent[:3]}, sent[3:]),
        ("top_k", {**search, "among": sent[2:]}, sent[2:]),
        ("top_k", {"inputs": {"table": "ids", "keys": [[sent[1]]]}, "k": 1}, [[sent[:1]]]),
        ("neighbors", {"keys": sent[1], "k": 2, "similarity": "dot"}, [sent[0], sent[2]]),
        ("score", {"inputs": [1], "keys": keys}, sent),
    ]:
        assert ask(server, f"/v1/tables/ids/{path}", body)[1].get("keys") == expected, body
    unsigned = {"keys": [[str(2**64 - 2), sent[1]], []]}
    found = ask(server, "/v1/tables/ids/lookup", unsigned)[1]
    assert found == {**unsigned, "vectors": [[[1], [3]], []]}
    for key in ("1.5", "1_0", " 1", "", "tea", str(2**64)):
        assert ask(server, "/v1/tables/ids/lookup", {"keys": [key]})[0] == 400


def test_nan_among_keys_is_a_missing_key(server):
    for table, key, row in [(ITEMS, "tea", [4, 0]), ("/v1/tables/users", 7, [1, 0])]:
        found = ask(server, f"{table}/lookup", {"keys": [key, np.nan]})
        assert found == (200, {"keys": [key, None], "vectors": [row, [0, 0]]})


def test_head_is_get_without_the_body(server):
    for path in ("/metrics", "/v1/tables"):
        request = f"HEAD {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
        with send(server, request.encode()) as connection, connection.makefile("rb") as reply:
            lines, _, body = reply.read().partition(b"\r\n\r\n")
        assert (lines.split()[1], body) == (b"200", b"")


def test_loopback_without_a_token_answers_no_other_site(server, tmp_path):
    for host in ("localhost:8080", "LOCALHOST", "127.0.0.1", "[::1]:80"):
        assert ask(server, "/v1/tables", Host=host, Origin=f"http://{host}")[0] == 200
    foreign = [{"Origin": "null"}]
    for host in ("site.example", "localhost.site.example:80", "127.0.0.1.site.example", "[", ""):
        foreign += [{"Host": host}, {"Origin": f"https://{host}"}]
    for headers in foreign:
        for path, body in [("/metrics", None), ("/v2", None), (f"{ITEMS}/top_k", SEARCH)]:
            assert ask(server, path, body, **headers)[0] == 403, headers
    (tmp_path / "token").write_text("sesame")
    with Server(http_port=0, token_file=tmp_path / "token") as guarded:
        assert (
            ask(guarded, "/metrics", Host="site.example", Authorization="bearer sesame")[0] == 200
        )


def test_a_bad_request_gets_a_clear_refusal(server):
    top_k = f"{ITEMS}/top_k"
    for path, body, status, text in [
        ("/v2", None, 404, "The routes are"),
        ("/v1/tables/item/top_k", SEARCH, 404, 'no table "item". It has'),
        ("/v1/tables/%ff/top_k", SEARCH, 404, "no table"),
        (top_k, None, 405, "takes POST"),
        (f"{top_k}?k=3", SEARCH, 400, "the query 'k=3'"),
        (top_k, b"{", 400, "not JSON"),
        (top_k, b"\xff\xfe\xfd", 400, "not JSON"),
        (top_k, b"[" * 100_000, 400, "not JSON"),
        (top_k, b"[]", 400, "a JSON object"),
        (top_k, {"k": 1}, 400, "lacks the field 'inputs'"),
        (top_k, {**SEARCH, "tags": "new"}, 400, "the field 'tags'"),
        (top_k, {**SEARCH, "k": "1"}, 400, "k is '1'"),
        (top_k, {**SEARCH, "k": 2**21}, 400, "1048576"),
        (top_k, {"inputs": [[1, 0]] * 2, "k": 2**20}, 413, "2097152 keys"),
        (top_k, {**SEARCH, "recall": 10**400}, 400, "recall is"),
        (top_k, {**SEARCH, "inputs": [[np.nan, 0]]}, 400, "inputs"),
        (top_k, {**SEARCH, "inputs": [[1, 0], [1]]}, 400, "array of numbers"),
        (top_k, {**SEARCH, "inputs": {"keys": [7]}}, 400, "inputs.table is None"),
        (top_k, {**SEARCH, "inputs": {"table": "user", "keys": [7]}}, 404, 'no table "user"'),
        (top_k, {**SEARCH, "deny": [7]}, 400, "must be a string"),
        (top_k, {**SEARCH, "deny": ["\ud800"]}, 400, "surrogates"),
        (top_k, iter([b" " * 2**20] * 9), 413, "may have 8388608"),
    ]:
        found, reply = ask(server, path, body)
        assert (found, text in reply["error"]) == (status, True), reply
    for data, status in [(head(2**40), b"413"), (b"\x16\x03 no HTTP\r\n\r\n", b"400")]:
        with send(server, data) as connection:
            assert connection.recv(99).split()[1] == status
    assert ask(server, top_k, SEARCH)[0] == 200


def test_the_ways_in_which_clients_send(server):
    body = json.dumps(SEARCH).encode()
    plain, start = head(len(body)) + body, head(0).partition(b"Content")[0]
    chunks = b"Transfer-Encoding: chunked\r\n\r\n3\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n"
    chunks %= body[:3], len(body) - 3, body[3:]
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
    requests = [
        (plain, 200),
        (start + chunks, 200),
        (start + offer + plain.removeprefix(start), 200),
        (start + offer + chunks, 200),
        (plain.replace(b"top_k", b"top_j"), 404),
        (plain.replace(b"POST ", b"POST http://localhost"), 200),
        (plain.replace(b"HTTP/1.1", b"HTTP/1.0"), 200),
    ]
    everything = b"".join(request for request, _ in requests)
    for size in (len(everything), 7):
        with send(server, b"") as connection, connection.makefile("rb") as replies:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for at in range(0, len(everything), size):
                connection.sendall(everything[at : at + size])
                time.sleep(0.0005)
            found = re.findall(rb"HTTP/1.1 (\d+)", text := replies.read())
        assert list(map(int, found)) == [status for _, status in requests]
        assert text.count(b'{"keys":[["tea"]],"scores":[[4.0]]}') == 6
    with send(
        server, start + b"Expect: 100-continue\r\n" + head(len(body))[len(start) :]
    ) as waiting:
        assert waiting.recv(99).split()[1] == b"100"
        waiting.sendall(body)
        assert waiting.recv(99).split()[1] == b"200"
    with send(server, start + chunks.replace(b"3\r", b"z\r", 1)) as garbled:
        assert b"Connection: close" in garbled.recv(999)
    with send(server, start + b"Cookie: " + b"a" * 200_000) as endless:
        assert endless.recv(99).split()[1] == b"431"


def test_slow_clients_are_cut_off_and_harm_no_other(server, monkeypatch):
    monkeypatch.setattr(limits, "SLOW_SECONDS", 1)
    monkeypatch.setattr(limits, "IDLE_SECONDS", 1)
    with send(server, b"POST /v1") as in_head, send(server, head(99) + b"{") as in_body:
        assert ask(server, f"{ITEMS}/top_k", SEARCH)[0] == 200
        assert in_head.recv(99) == b""
        assert in_body.recv(99).split()[1] == b"408"


def test_the_longest_idle_connection_makes_room(monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    monkeypatch.setattr(limits, "IDLE_SECONDS", 600)
    with Server(http_port=0) as server, send(server, b"") as first, send(server, b""):
        assert ask(server, "/v1/tables") == (200, {"tables": []})
        assert first.recv(1) == b""


def test_under_overload_it_sheds_calls_and_still_reports(server, monkeypatch):
    monkeypatch.setattr(limits, "SHARED_BYTES", 1)
    assert ask(server, f"{ITEMS}/top_k", {**SEARCH, "k": 10_000})[0] == 503
    assert ask(server, f"{ITEMS}/top_k", SEARCH)[0] == 200

    monkeypatch.setattr(limits, "CALLS", 2)
    begun, go, answer = threading.Semaphore(0), threading.Event(), calls.Call.answer
    monkeypatch.setattr(
        calls.Call, "answer", lambda *all: begun.release() or (go.wait(60) and answer(*all))
    )
    with ThreadPoolExecutor(2) as pool:
        held = [pool.submit(ask, server, f"{ITEMS}/top_k", SEARCH) for _ in range(2)]
        assert all(begun.acquire(timeout=60) for _ in held)
        assert ask(server, f"{ITEMS}/top_k", SEARCH)[0] == 503
        assert metrics(server)["carls_http_requests_total", "top_k", "503"] == 2
        go.set()
        assert [call.result()[0] for call in held] == [200, 200]


def test_metrics(server):
    table = carls_lite.connect(server.address, NAME)
    table.top_k([1, 0], 1)
    ask(server, f"{ITEMS}/top_k", SEARCH)
    found = metrics(server)
    assert (found["carls_table_rows", NAME], found["carls_table_search_recall", NAME]) == (4, 1)
    assert found["carls_table_bytes", NAME] == table.stats()["bytes"]
    assert found["carls_grpc_calls_total", "OK", "Search"] == 1
    assert found["carls_grpc_call_seconds_bucket", "+Inf", "Search"] == 1
    assert found["carls_http_request_seconds_count", "top_k"] == 1


def test_tls_and_the_token_cover_http(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "pem"
    )
    (tmp_path / "token").write_text("sesame\n")
    with Server(http_port=0, tls_cert=pem, tls_key=pem, token_file=tmp_path / "token") as server:
        assert server.http_url.startswith("https://127.0.0.1:")
        for path in ("/metrics", "/v1/tables"):
            tokens = {"": 401, "Bearer sesam": 401, "Bearer s\xe9same": 401, "Bearer sesame": 200}
            tokens |= {"BEARER  sesame": 200, "Basic sesame": 401, "bearer SESAME": 401}
            for token, status in tokens.items():
                assert ask(server, path, context=context, Authorization=token)[0] == status
        with pytest.raises((OSError, http.client.HTTPException)):
            ask(server, "/metrics", Authorization="Bearer sesame")
    with pytest.raises(ValueError, match="or --insecure"):
        Server(host="0.0.0.0", http_port=0)


def test_a_taken_port_is_named_and_frees_the_data_directory(server, tmp_path):
    port = int(server.http_url.split(":")[-1])
    with pytest.raises(carls_lite.Error, match=f"HTTP on port {port}") as caught:
        Server(http_port=port, data_dir=tmp_path / "other")
    assert caught.value.code == "UNAVAILABLE"
    Server(data_dir=tmp_path / "other").stop()


def test_a_follower_mirrors_its_archive_and_takes_no_writes(tmp_path, caplog):
    archive, table = Archive(tmp_path / "archive"), table_of([[1, 0]], ["tea"], name="t")

    def publish(tables, **options):
        version = archive.save(tables, **options)
        wait_until(lambda: metrics(server)["carls_followed_version",] == version)

    with Server(follow=tmp_path / "archive", http_port=0) as server:
        assert "has no version to serve yet" in caplog.text
        publish({"t": table, "old": Table(3)})
        lite = carls_lite.connect(server.address, "t")
        table.assign(["jam"], [[2, 0]])
        publish({"t": table}, replace=True)
        assert ask(server, "/v1/tables/t/top_k", SEARCH)[1]["keys"] == [["jam"]]
        assert [own["name"] for own in ask(server, "/v1/tables")[1]["tables"]] == ["t"]
        publish({"t": table_of([[2, 0]], ["jam"])}, replace=True)  # A whole version.
        assert len(lite) == 1

        (tmp_path / "archive/version-9.json").write_text("{")
        wait_until(lambda: "version-9.json is damaged" in caplog.text)
        assert "jam" in lite
    with Server(follow=tmp_path / "archive") as server:
        assert "jam" in carls_lite.connect(server.address, "t")
    with pytest.raises(ValueError, match="takes no writes"):
        Server(follow=tmp_path / "archive", data_dir=tmp_path)

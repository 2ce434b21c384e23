"""Archives and tag files on a real S3 server."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import carls_lite
from carls_lite import Archive, DataLossError, Table, _cli, _folders
from carls_lite._server import Server

from .helpers import ask, gaussian, metrics, refused, state_in, table_of, version_of, wait_until
from .object_store import bucket, seaweed  # noqa: F401

pytestmark = pytest.mark.one_store


@pytest.fixture(autouse=True)
def few_retries(monkeypatch):
    monkeypatch.setitem(_folders.RETRIES, "max_retries", 1)


def names_in(bucket):
    return [own["path"] for own in bucket.files.list().collect()]


def test_an_archive_works_as_on_a_disk(bucket, capsys):
    archive, table = Archive(bucket.url, keep=2), table_of(gaussian(80_000, 64), name="t")
    table.assign(["erased"], gaussian(1, 64))
    archive.save(table)  # It is uploaded in several parts.
    table.remove(["erased"])
    archive.label("stable", archive.save(table))
    stable, opened = state_in(table), carls_lite.open(bucket.url)
    requests = []
    bucket.before = lambda method, path: requests.append((method, path))
    for number in range(3, 6):
        table.assign(["now"], gaussian(1, 64, seed=number))
        requests.clear()
        assert archive.save(table) == opened.refresh() == number
        # Only a save that verifies reads the first file again.
        assert any(own[0] == "GET" and "/1-" in own[1] for own in requests) == (number == 4)
    assert (archive.versions(), state_in(opened)) == ([2, 4, 5], state_in(table))
    archive.compact()
    assert not any(b"erased" in bytes(bucket.files.get(own).bytes()) for own in names_in(bucket))
    assert archive.save(table) == 7
    assert pickle.loads(pickle.dumps(archive)).restore(copy := Table(64), "stable") == 2
    assert state_in(copy) == stable
    assert _cli.main(["inspect", bucket.url]) == 0
    assert "label stable: version 2" in capsys.readouterr().out


@pytest.mark.parametrize("second", ["saves", "compacts"])
def test_two_writers_do_not_both_win(bucket, second):
    slow, table = Archive(bucket.url, keep=1), table_of(gaussian(300, 2), name="t")
    for key in "ab":
        table.assign([key], [[1, 1]])
        slow.save(table)
    # Another spelling, as from another machine, gets past the lock of this process.
    (quick := Archive(bucket.url.replace("/archive", "/%61rchive"))).restore(other := Table(2))
    arrived, go = threading.Event(), threading.Event()

    def hold_the_first_commit(method, path):
        if method == "PUT" and "version-3" in path and not arrived.is_set():
            arrived.set()
            go.wait(60)

    bucket.before = hold_the_first_commit
    table.assign(["slow"], [[1, 1]])
    with ThreadPoolExecutor(1) as pool:
        loser = pool.submit(slow.save, table)
        assert arrived.wait(60)
        other.assign(["quick"], [[1, 1]])
        quick.save(other) if second == "saves" else quick.compact()
        go.set()
        with refused("Another writer has saved version 3"):
            loser.result()
    found = carls_lite.open(bucket.url).contains(["slow", "quick", "b"])
    assert found.tolist() == [False, second == "saves", True]


def test_a_commit_whose_answer_is_lost_counts_once(bucket):
    lost = []
    bucket.after = lambda method, path: (
        (method, "version-1" in path, lost) == ("PUT", True, []) and (lost.append(1) or 503)
    )
    assert (Archive(bucket.url).save(Table(2)), lost) == (1, [1])


def test_a_follower_outlasts_a_store_that_is_down_slow_or_half_written(bucket, caplog):
    archive, table = Archive(bucket.url), table_of([[2], [1]], ["tea", "jam"], name="t")
    archive.save(table)
    bucket.files.put("stock.csv", b"key,tag\njam,stocked\n")
    options = {"follow_every": 0.02, "tags": {"t": f"{bucket.url}/stock.csv"}}
    with Server(follow=bucket.url, http_port=0, **options) as server:

        def stocked():
            search = {"inputs": [1], "k": 9, "with_tags": "stocked"}
            return ask(server, "/v1/tables/t/top_k", search)[1]["keys"]

        bucket.before = lambda *_: 503
        wait_until(lambda: metrics(server)["carls_follow_failures_total",] > 0)
        with pytest.raises(carls_lite.Error, match=bucket.url) as caught:
            archive.save(table)
        assert (caught.value.code, ask(server, "/readyz")[0]) == ("UNAVAILABLE", 200)

        table.assign(["jam"], [[3]])
        bucket.before = lambda method, path: method == "PUT" and "version-2" in path and 500
        with pytest.raises(carls_lite.Error, match="version-2"):
            archive.save(table)
        assert (archive.versions(), version_of(server), stocked()) == ([1], 1, ["jam"])

        reading, go = threading.Event(), threading.Event()

        def stall(method, path):
            if method == "GET" and "/2-" in path:
                reading.set()
                go.wait(60)

        bucket.before = stall
        assert (archive.save(table), reading.wait(60)) == (2, True)
        bucket.files.put("stock.csv", b"key,tag\njam,stocked\ntea,stocked\n")
        wait_until(lambda: stocked() == ["tea", "jam"])
        go.set()
        wait_until(lambda: stocked() == ["jam", "tea"])
    assert "Could not follow the archive s3://" in caplog.text


def test_errors_name_the_url(bucket, monkeypatch):
    Archive(bucket.url).save(table_of(gaussian(50, 2)))
    (name,) = (own for own in names_in(bucket) if own.endswith(".carls"))
    data = bytearray(bucket.files.get(name).bytes())
    data[-30] ^= 1
    bucket.files.put(name, bytes(data))
    with pytest.raises(DataLossError, match=f"{bucket.url}/{name}"):
        Archive(bucket.url).restore(Table(2))
    with pytest.raises(carls_lite.NotFoundError, match="has no version"):
        carls_lite.open(f"{bucket.url}/other")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(carls_lite.Error, match="403") as caught:
        Archive(bucket.url).versions()
    assert "wrong-secret" not in str(caught.value)

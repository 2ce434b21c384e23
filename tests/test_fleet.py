"""Two replicas behind a load balancer, through publishes, damage, releases, kills and restarts.

`--publishes 100` makes the long run.
"""

import collections
import http.client
import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from lite.helpers import ask, replace_file, version_of, wait_until
from servers import ServerProcess, free_port
from support import gaussian, table_of

import carls_ops as carls

pytestmark = [pytest.mark.one_store, pytest.mark.timeout(1800)]
ITEMS = [f"item {number}" for number in range(20)]
BANNED, SEEN = ITEMS[0], ITEMS[1]
# A tag file has one of these halves in stock.
HALVES = ITEMS[::2], ITEMS[1::2]
FILTERS = {"with_tags": "stocked", "without_tags": "banned", "exclude": [[SEEN]]}
REQUEST = json.dumps({"inputs": {"user": ["ann"]}, "k": 20, **FILTERS})


def score_of(number):
    """The user's row, the dense layer and the items' rows each have their own digits in it."""
    return number + 128 * number + number / 128


class Trainer:
    """Writes to an archive of its own, and copies its files to the replicas' by hand."""

    def __init__(self, folder):
        self.own, self.copy = folder / "own", folder / "copy"
        self.copy.mkdir()
        self.archive, self.copied = carls.Archive(self.own, keep=None), set()
        self.users = carls.Table(2, name="users")
        self.items = table_of(gaussian(20_000, 2), name="items")
        user, self.dense = keras.Input([], dtype="string", name="user"), keras.layers.Dense(2)
        query = self.dense(carls.layers.DynamicEmbedding(self.users)(user))
        self.model = keras.Model(user, carls.layers.TopK(self.items, 5)(query))
        self.number = 0

    def save(self, is_whole):
        self.number = n = self.number + 1
        self.users.assign(["ann"], [[n, 1]])
        self.dense.set_weights([np.eye(2), np.array([128 * n, 0])])
        self.items.assign(ITEMS, [[1, n / 128]] * len(ITEMS))
        self.items.tag([BANNED], "banned")
        if is_whole:
            self.items.assign([f"k{i}" for i in range(20_000)], gaussian(20_000, 2, seed=n))
        assert self.archive.save(self.model, endpoints={"best": self.model}) == n

    def upload(self, fault=None):
        """A file that it spoils is copied again next time."""
        new = sorted(path for path in self.own.iterdir() if path.name not in self.copied)
        spoiled = fault and random.choice([own for own in new if own.name != "LOCK"])
        for path in new if fault else sorted(new, key=lambda path: path.suffix == ".json"):
            data = bytearray(path.read_bytes())
            if path != spoiled:
                self.copied.add(path.name)
            elif fault == "half":
                del data[len(data) // 2 :]
            else:
                data[-9] ^= 1
            (self.copy / path.name).write_bytes(data)


class Replica:
    def __init__(self, *options):
        self.server = ServerProcess(*options, "--follow-every", 0.05, "--http-port", free_port())
        self.server.start()
        self.is_ready, self.kills = True, 0

    def probe(self):
        kills = self.kills
        try:
            is_ready = ask(self.server, "/readyz")[0] == 200
        except (OSError, http.client.HTTPException):
            is_ready = False
        self.is_ready = is_ready and kills == self.kills

    def restart(self, how):
        self.kills += how == signal.SIGKILL  # Only then may a request be lost.
        assert self.server.end(how) == (0 if how == signal.SIGTERM else -how)
        self.is_ready = False
        self.server.start()
        wait_until(lambda: self.is_ready)
        self.kills += how == signal.SIGKILL


def keep_asking(replicas, done):
    """Returns how many answers each version gave."""
    versions, connections = collections.Counter(), {}
    while not done.wait(0.002):
        for replica in (own for own in replicas if own.is_ready and own.kills % 2 == 0):
            place = replica, (kills := replica.kills), replica.server.process.pid
            address = replica.server.http_url.partition("//")[2]
            connection = connections.setdefault(place, http.client.HTTPConnection(address))
            try:
                connection.request("POST", "/v1/endpoints/best", REQUEST)
                found = json.load(reply := connection.getresponse())
            except (OSError, http.client.HTTPException):
                if replica.kills == kills and kills % 2 == 0:
                    raise
                continue
            assert reply.status == 200, found
            number = int(reply.headers["Carls-Version"])
            assert np.float32(found["scores"]).tolist() == [[score_of(number)] * 9]
            assert set(found["keys"][0]) in [set(half) - {BANNED, SEEN} for half in HALVES]
            versions[number] += 1
    for connection in connections.values():
        connection.close()
    return versions


def test_no_request_fails_mixes_versions_or_passes_its_filters(tmp_path, request):
    publishes, trainer = request.config.getoption("--publishes"), Trainer(tmp_path)
    tags, releases, done = tmp_path / "stock.csv", carls.Archive(trainer.copy), threading.Event()

    def stock(half):
        replace_file(tags, "key,tag\n" + "".join(f"{key},stocked\n" for key in HALVES[half]))

    def keep_probing():
        while not done.wait(0.05):
            for replica in replicas:
                replica.probe()

    trainer.save(True), trainer.upload(), releases.label("stable"), stock(0)
    options = "--follow", trainer.copy, "--tags", f"items={tags}"
    replicas, whole = [Replica(*options), Replica(*options, "--at", "stable")], [1]
    with ThreadPoolExecutor(3) as pool:
        jobs = [
            pool.submit(keep_probing),
            *(pool.submit(keep_asking, replicas, done) for _ in "ab"),
        ]
        try:
            for turn in range(publishes - 1):
                trainer.save(is_whole=random.random() < 0.25)
                trainer.upload(fault := [None, "half", None, None, "flipped"][turn % 5])
                whole += [] if fault else [trainer.number]
                if turn % 7 in (1, 4):
                    how = signal.SIGTERM if turn % 7 == 1 else signal.SIGKILL
                    random.choice(replicas).restart(how)
                releases.label("stable", random.choice(whole[-4:]))
                if turn % 2:
                    stock(random.randrange(2))
                time.sleep(0.1)
            trainer.upload(), releases.label("stable"), stock(1)
            for server in (own.server for own in replicas):
                wait_until(lambda server=server: version_of(server) == publishes)
                wait_until(lambda s=server: ITEMS[3] in str(ask(s, "/v1/endpoints/best", REQUEST)))
        finally:
            done.set()
            failures = [job.exception() for job in jobs]
            for replica in replicas:
                replica.server.end()
    assert failures == [None] * 3
    versions = jobs[1].result() + jobs[2].result()
    print(f"{versions.total():,} answers from {len(versions)} versions")
    assert len(versions) > publishes / 3

"""A server with a data directory keeps every write that it has acknowledged."""

import resource
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from changes import DIM, OPTIONS, change, fill
from released_files import new_table
from servers import PlainClient, add_one, counter, value_of, wait_until
from support import ROOT, gaussian, saved_bytes
from test_saving import join_records, split_records

import carls_ops as carls
from carls_lite import _cli
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

pytestmark = pytest.mark.one_store


def crashed(directory, copy):
    """Returns what a server that is killed now would leave."""
    return shutil.copytree(directory, copy)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_log_brings_every_kind_of_write_back_bit_for_bit(tmp_path, options):
    random, live = np.random.default_rng(0), tmp_path / "0"
    expected = None
    for life in range(1, 7):
        with carls.Server(data_dir=live) as server:
            table = carls.Table(DIM, name="t", seed=1, service_address=server.address, **options)
            assert saved_bytes(table) == expected if expected else len(fill(table))
            if life == 3:
                table.restore(fill(carls.Table(DIM, **options)).snapshot())
                table.restore(fill(carls.Table(DIM, seed=1, **options)).snapshot())
            for _ in range(25):
                change(table, random)
            table.flush() if table.auto_apply else table.apply_gradients()
            table.add(["a write, which logs the draws so far"])
            expected, copy = saved_bytes(table), crashed(live, tmp_path / str(life))
        assert not list(live.glob("*.log"))
        live = copy if life % 3 else live


@pytest.mark.parametrize("sync_every", [0, 1])
def test_kills_at_random_moments_lose_no_write_and_repeat_none(serve, tmp_path, kills, sync_every):
    server = serve("--data-dir", tmp_path, "--save-every", 0.03, "--sync-every", sync_every)
    random, stop = np.random.default_rng(0), threading.Event()
    clients = [counter(server, name) for name in ("shared", "shared", "alone")]
    done = [0] * len(clients)

    def work(index):
        while not stop.is_set():
            add_one(clients[index])
            clients[index].add([f"{index} {done[index] + 1}"])
            clients[index].remove([f"{index} {done[index]}"])
            done[index] += 1

    with ThreadPoolExecutor(len(clients)) as pool:
        workers = [pool.submit(work, index) for index in range(len(clients))]
        try:
            for _ in range(kills // 2):
                before = sum(done)
                wait_until(
                    lambda before=before: sum(done) > before or any(w.done() for w in workers)
                )
                time.sleep(random.uniform(0, 0.1))
                server.end()
                server.start()
        finally:
            stop.set()
        for worker in workers:
            worker.result()
    server.end()
    server.start()
    for table, own in ((clients[0], [0, 1]), (clients[2], [2])):
        assert value_of(table) == int(table.step) == sum(done[index] for index in own)
        last = [f"{index} {done[index]}".encode() for index in own if done[index]]
        assert sorted(table.to_tensors()[0].numpy()) == [*last, b"a"]


def test_a_float16_table_that_an_older_server_kept_as_float32_is_served(tmp_path):
    """It kept the config as it came, with a field that it did not know."""
    data = shutil.copytree(
        ROOT / "tests/fixtures/releases/dc93fce/data_directory", tmp_path / "data"
    )
    keys = carls.Table.load(path := data / "drinks.carls").to_tensors()[0]
    records = split_records(path.read_bytes())
    records[1] += DynamicEmbeddingConfig(value_type="FLOAT16").SerializeToString()
    path.write_bytes(join_records(records))
    for more in range(2):
        with carls.Server(data_dir=data) as server:
            table = new_table(dtype="float16", service_address=server.address)
            assert len(table) == len(keys) + more
            table.add(["new"])


def is_healthy(server):
    check = PlainClient(server.address).channel.unary_unary("/grpc.health.v1.Health/Check")
    return {b"\x08\x01": True, b"\x08\x02": False}[check(b"", timeout=60)]


def test_a_full_disk_fails_writes_and_shows_until_there_is_room(serve, tmp_path, capsys):
    server = serve("--data-dir", tmp_path)
    table = carls.Table(64, name="t", key_dtype="int64", service_address=server.address)
    table.add([-5])
    assert is_healthy(server)

    def limit_files(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    limit_files(100_000)
    with pytest.raises(tf.errors.ResourceExhaustedError, match=r"\.log.*has changed the table"):
        table.assign(np.arange(1000), gaussian(1000, 64))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="takes no writes"):
        table.remove([-5])
    assert table.contains(-5)
    assert not is_healthy(server)
    assert "File too large" in table.stats()["disk_error"]
    assert _cli.main(["inspect", server.address]) == 1
    assert "File too large" in capsys.readouterr().err

    limit_files(resource.RLIM_INFINITY)
    wait_until(lambda: is_healthy(server))
    assert "disk_error" not in table.stats()
    table.remove([3])
    expected = saved_bytes(table)
    server.end(signal.SIGKILL)
    server.start()
    assert saved_bytes(table) == expected

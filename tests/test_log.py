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
from servers import PlainClient, add_one, counter, free_port, value_of, wait_until
from support import gaussian, saved_bytes, train

import carls_ops as carls
from carls_lite import _cli

pytestmark = pytest.mark.one_store


def log_of(directory):
    (path,) = directory.glob("*.log")
    return path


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


def test_a_replayed_step_leaves_out_what_the_first_one_did(tmp_path):
    with carls.Server(
        data_dir=tmp_path / "live", max_memory="40kB", train_when_full=True
    ) as server:
        table, other = counter(server), counter(server)
        table.add(["a", "removed"])
        train(table, lambda: -table.lookup(["a", "removed"]))
        other.remove(["removed"])
        table.flush()
        train(table, lambda: -table.lookup(["a", *map(str, range(1000))]))
        assert (len(table), value_of(table)) == (1, 2)
        expected, copy = saved_bytes(table), crashed(tmp_path / "live", tmp_path / "crashed")
    with carls.Server(data_dir=copy) as server:
        assert saved_bytes(counter(server)) == expected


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


@pytest.fixture
def two_tables(tmp_path):
    """A killed server's directory, whose tables took turns; and its log's size after each turn."""
    with carls.Server(data_dir=tmp_path / "live") as server:
        tables, sizes = [counter(server, name) for name in "ab"], []
        for turn in range(6):
            add_one(tables[turn % 2])
            sizes.append(log_of(tmp_path / "live").stat().st_size)
        return crashed(tmp_path / "live", tmp_path / "crashed"), sizes


@pytest.mark.parametrize(
    "tail", [b"", bytes(5000), b"CARLS write\n" * 9], ids=["cut", "zeros", "noise"]
)
def test_a_torn_end_is_dropped_and_all_tables_are_at_one_instant(two_tables, tmp_path, tail):
    directory, sizes = two_tables
    whole = log_of(directory).read_bytes()
    for end in [*range(sizes[1], sizes[-1], 149), sizes[-1] - 1, sizes[-1]]:
        copy = crashed(directory, tmp_path / str(end))
        log_of(copy).write_bytes(whole[:end] + tail)
        # The tail may happen to complete a record.
        turns = sum((whole[:end] + tail).startswith(whole[:size]) for size in sizes)
        with carls.Server(data_dir=copy) as server:
            tables = [counter(server, name) for name in "ab"]
            assert [value_of(table) for table in tables] == [(turns + 1) // 2, turns // 2]
            add_one(tables[1])
            again = crashed(copy, tmp_path / f"{end} again")
        with carls.Server(data_dir=again) as server:
            assert value_of(counter(server, "b")) == turns // 2 + 1


def test_damage_before_the_end_is_refused_by_name(two_tables):
    directory, sizes = two_tables
    whole = (log := log_of(directory)).read_bytes()
    for place in range(0, sizes[-2], 37):
        damaged = whole[:place] + bytes([whole[place] ^ 0x40]) + whole[place + 1 :]
        log.write_bytes(damaged)
        with pytest.raises(tf.errors.DataLossError, match=f"{log} is damaged in the entry at byte"):
            carls.Server(data_dir=directory)
        assert log.read_bytes() == damaged


@pytest.mark.parametrize("sync_every", [0, 1000])
def test_a_page_of_zeros_is_a_torn_end_unless_it_had_been_synced(tmp_path, sync_every):
    with carls.Server(data_dir=tmp_path / "live", sync_every=sync_every) as server:
        table, sizes = counter(server), []
        while not sizes or sizes[-1] < 16_000:
            add_one(table)
            sizes.append(log_of(tmp_path / "live").stat().st_size)
        whole = log_of(tmp_path / "live").read_bytes()
        # The disk may also have a page as it was before its last entries.
        for begin in (4096, min(size for size in sizes if size > 4096)):
            copy = crashed(tmp_path / "live", tmp_path / str(begin))
            log_of(copy).write_bytes(whole[:begin] + bytes(8192 - begin) + whole[8192:])
            if sync_every == 0:
                with pytest.raises(tf.errors.DataLossError, match="is damaged in the entry"):
                    carls.Server(data_dir=copy)
                continue
            with carls.Server(data_dir=copy) as again:
                assert value_of(counter(again)) == sum(size <= begin for size in sizes)


def test_a_log_does_not_go_onto_another_file_of_its_table(tmp_path):
    live = tmp_path / "live"
    for _ in range(2):
        with carls.Server(data_dir=live) as server:
            table = carls.Table(DIM, name="t", service_address=server.address)
            table.add(["a"]) if len(table) else fill(table)
            shutil.rmtree(tmp_path / "crashed", ignore_errors=True)
            directory = crashed(live, tmp_path / "crashed")
    fill(carls.Table(DIM, name="t")).save(directory / "t.carls")
    with pytest.raises(
        tf.errors.DataLossError, match='does not follow from the files of table "t"'
    ):
        carls.Server(data_dir=directory)
    (directory / "t.carls").unlink()
    with pytest.raises(tf.errors.DataLossError, match=r"t\.carls is missing"):
        carls.Server(data_dir=directory)


def test_a_client_whose_writes_were_lost_is_told_once(tmp_path):
    port = free_port()
    with carls.Server(data_dir=tmp_path / "live", port=port) as server:
        lucky, unlucky = counter(server), counter(server)
        add_one(lucky)
        synced = crashed(tmp_path / "live", tmp_path / "synced")
        add_one(unlucky)
    with carls.Server(data_dir=synced, port=port):
        assert value_of(lucky) == 1
        with pytest.raises(tf.errors.DataLossError, match="has lost this client's last writes"):
            value_of(unlucky)
        add_one(unlucky)
        assert value_of(unlucky) == 2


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

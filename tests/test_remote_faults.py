"""Servers that stall, die and restart, and replies that are lost."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from servers import Proxy, ServerProcess, add_one, counter, free_port, value_of, wait_until
from support import gaussian, names, plain_table, rows_of, run_python, state_of, train

import carls_ops as carls

pytestmark = pytest.mark.one_store


def test_a_stalled_server_gives_a_deadline_error_and_then_recovers(serve):
    server = serve()
    table = counter(server, timeout_ms=3000)
    config = carls.DynamicEmbeddingConfig(embedding_dimension=1)
    carls.get_table("named", config, server.address)
    add_one(table, flush=False)
    with server.paused():
        for call in (
            table.flush,
            tf.function(lambda: table.lookup(["a"])),
            lambda: counter(server, timeout_ms=100),
            tf.function(lambda: carls.top_k([1], 1, config, "named", server.address, 100)),
        ):
            with pytest.raises(tf.errors.DeadlineExceededError, match=server.address):
                call()
    assert (value_of(table), int(table.step)) == (1, 1)  # Sent three times.


def test_calls_to_a_stalled_server_hold_no_thread_and_can_be_cancelled(serve):
    server = serve()
    code = """
        import os, signal, sys, threading, tensorflow as tf, carls_ops as carls
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tables = [carls.Table(1, name=name, service_address=sys.argv[1]) for name in "abc"]
        os.kill(int(sys.argv[2]), signal.SIGSTOP)

        def fail():
            threading.Event().wait(1)
            raise ValueError("on purpose")

        @tf.function
        def step():
            rows = [table.lookup(["a"]) for table in tables]
            return rows, tf.numpy_function(fail, [], tf.float32)

        try:
            step()
        except tf.errors.InvalidArgumentError as error:
            print("on purpose" in error.message)
        """
    assert run_python(server.address, server.process.pid, code=code).stdout == "True\n"


def test_a_server_that_is_away_for_30_seconds_is_unavailable(serve):
    silent, gone = serve(), carls.Server(port=free_port())
    tables = [counter(silent), counter(gone)]
    gone.stop()

    def seconds_to_fail(table, server):
        start = time.monotonic()
        with pytest.raises(tf.errors.UnavailableError, match=server.address):
            len(table)
        return time.monotonic() - start

    with silent.paused(), ThreadPoolExecutor(2) as pool:
        with pytest.raises(tf.errors.UnavailableError, match=gone.address):
            counter(gone, timeout_ms=2000)
        assert all(
            20 < seconds < 60 for seconds in pool.map(seconds_to_fail, tables, [silent, gone])
        )
    assert len(tables[0]) == 0


@pytest.mark.parametrize("restart", [False, True])
def test_a_step_whose_reply_is_lost_is_applied_once(serve, tmp_path, restart):
    server = serve("--port", free_port(), "--data-dir", tmp_path)
    proxy = Proxy(server.port)
    table, witness = counter(proxy), counter(server)
    add_one(table, flush=False)
    proxy.deaf = True
    with ThreadPoolExecutor(1) as pool:
        flushed = pool.submit(table.flush)
        wait_until(lambda: value_of(witness) == 1)
        if restart:
            assert server.end(signal.SIGTERM) == 0
            server.start()
        assert not flushed.done()
        proxy.cut()
        flushed.result()
    add_one(table)
    assert (value_of(witness), int(witness.step)) == (2, 2)
    proxy.close()


def test_a_repeated_write_does_not_undo_a_later_one():
    with carls.Server() as server, ThreadPoolExecutor(1) as pool:
        proxy = Proxy(server.port)
        table, other = counter(proxy), counter(server)
        proxy.deaf = True
        assigned = pool.submit(table.assign, ["a"], [[1]])
        wait_until(lambda: value_of(other) == 1)
        other.assign(["a"], [[2]])
        proxy.cut()
        assigned.result()
        assert value_of(table) == 2
        proxy.close()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_training_through_an_orderly_restart_loses_nothing(serve, tmp_path, how):
    server = serve("--port", free_port(), "--data-dir", tmp_path)
    table, witness = counter(server), counter(server)
    steps, done = 0, False

    def keep_training():
        nonlocal steps
        while not done and steps < 100_000:
            add_one(table)
            steps += 1

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(keep_training)
        try:
            wait_until(lambda: steps > 20)
            assert server.end(how) == 0
            before = steps
            server.start()
            wait_until(lambda: steps > before + 20)
        finally:
            done = True
        training.result()
    assert value_of(witness) == steps


def test_after_a_kill_during_training_and_saving_every_step_is_back(serve, tmp_path):
    server = serve("--port", free_port(), "--data-dir", tmp_path, "--save-every", 0.05)
    table = plain_table(256, name="t", key_dtype="int64", service_address=server.address)
    table.add(np.arange(100_000))
    touched = np.arange(0, 100_000, 1000)

    def step():
        train(table, lambda: -table.lookup(touched))
        table.flush()

    def is_saving():
        return any(
            file.stat().st_size > 1 << 20 for file in tmp_path.glob("*.tmp") if file.exists()
        )

    step()
    wait_until(
        lambda: (
            (tmp_path / "t.carls").exists()
            and int(carls.Table.load(tmp_path / "t.carls").step) == 1
        )
    )
    steps = 1
    with ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            training = pool.submit(lambda: [step() for _ in range(3)])
            steps += 3
            wait_until(lambda: any(tmp_path.glob("*.tmp")) or training.done())  # noqa: B023
            time.sleep(0.02)
            with server.paused():
                if caught := is_saving():
                    server.end()
                    break
            training.result()
        assert caught
        assert 1 <= int(carls.Table.load(tmp_path / "t.carls").step) < steps
        server.options[-1] = "1000"
        server.start()
        assert not list(tmp_path.glob("*.tmp"))
        training.result()
    assert int(table.step) == steps
    assert len(table) == 100_000
    np.testing.assert_array_equal(table.lookup(touched), np.full((100, 256), steps))


def test_after_a_restart_without_data_no_old_client_goes_on():
    with carls.Server() as server:
        table = counter(server)
        add_one(table)
    with carls.Server(port=server.port):
        for _ in range(2):
            for call in (table.size, lambda: table.add(["a"]), lambda: add_one(table)):
                with pytest.raises(
                    tf.errors.FailedPreconditionError, match=rf'{server.address}.*lost table "t"'
                ):
                    call()
            assert len(counter(server)) == 0  # Nor does a new table of that name help.


def test_a_restart_keeps_the_whole_state_and_the_last_waiting_step(tmp_path):
    def run(steps, table):
        for step in steps:
            keys = names(20 + step)[step:]
            train(table, lambda keys=keys: table.sampled_softmax_loss(keys, gaussian(20, 4), 8))
        return table

    with carls.Server(data_dir=tmp_path) as server:
        table = run(range(5), carls.Table(4, name="t", seed=1, service_address=server.address))
    with carls.Server(data_dir=tmp_path, port=server.port, max_memory=10**6):
        assert state_of(run(range(5, 10), table)) == state_of(
            run(range(10), carls.Table(4, seed=1))
        )


def test_only_changed_tables_are_saved_again(tmp_path):
    with carls.Server(data_dir=tmp_path, save_every=0.01) as server:
        still, busy = counter(server, "still"), counter(server, "busy")
        wait_until((tmp_path / "still.carls").exists)
        first = (tmp_path / "still.carls").stat()
        still.lookup(["a"]), add_one(busy)
        wait_until(
            lambda: (
                (tmp_path / "busy.carls").exists()
                and len(carls.Table.load(tmp_path / "busy.carls"))
            )
        )
    assert (tmp_path / "still.carls").stat().st_mtime_ns == first.st_mtime_ns


def test_a_name_never_escapes_the_data_directory(tmp_path):
    hard = [
        "../up",
        "/abs",
        ".",
        "..",
        "a/b",
        "a%2Fb",
        "LOCK",
        "t.carls",
        "é\x00\n",
        "n" * 1000,
        "n" * 1001,
    ]
    with carls.Server(data_dir=tmp_path / "data") as server:
        for number, name in enumerate(hard):
            counter(server, name).assign(["a"], [[number]])
    assert {file.parent for file in tmp_path.rglob("*") if file.is_file()} == {tmp_path / "data"}
    with carls.Server(data_dir=tmp_path / "data") as server:
        assert [value_of(counter(server, name)) for name in hard] == list(range(len(hard)))


@pytest.fixture
def data_dir(tmp_path):
    with carls.Server(data_dir=tmp_path) as server:
        add_one(counter(server))
    return tmp_path


@pytest.mark.parametrize("file", ["t.carls", "t.ledger"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-9] + b"?" + data[-8:],
        lambda data: data + b"\n",
    ],
    ids=["empty", "short", "changed", "long"],
)
def test_a_damaged_file_stops_the_start_and_stays(data_dir, file, damage):
    damaged = damage((data_dir / file).read_bytes())
    (data_dir / file).write_bytes(damaged)
    with pytest.raises(tf.errors.DataLossError, match=str(data_dir / file)):
        carls.Server(data_dir=data_dir)
    assert (data_dir / file).read_bytes() == damaged


def test_the_command_names_a_damaged_file_and_fails(data_dir):
    (data_dir / "t.carls").write_bytes(b"nothing")
    server = ServerProcess("--data-dir", data_dir).launch()
    assert server.process.wait(120) == 1
    assert server.log().splitlines()[-1].startswith(f"carls-ops: {data_dir / 't.carls'}")


def test_a_saved_table_can_be_put_in_the_directory_under_its_name(tmp_path):
    table = plain_table(1, name="t")
    add_one(table)
    table.save(tmp_path / "other.carls")
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"must be named .*/t\.carls"):
        carls.Server(data_dir=tmp_path)
    os.rename(tmp_path / "other.carls", tmp_path / "t.carls")
    with carls.Server(data_dir=tmp_path, max_memory=1) as server:
        assert rows_of(counter(server)) == {b"a": [1]}


def test_two_servers_share_neither_a_directory_nor_a_port(serve, tmp_path):
    server = serve("--data-dir", tmp_path)
    with pytest.raises(tf.errors.FailedPreconditionError, match=f"Another server .* {tmp_path}"):
        carls.Server(data_dir=tmp_path)
    with pytest.raises(tf.errors.UnavailableError, match=f"Cannot listen on {server.address}"):
        carls.Server(port=server.port)


def test_a_last_save_that_fails_can_be_repeated(tmp_path):
    server = carls.Server(data_dir=tmp_path)
    add_one(counter(server))
    (tmp_path / "t.carls" / "in the way").mkdir(parents=True)
    with pytest.raises(tf.errors.OpError, match=r"Could not write .*t\.carls"):
        server.stop()
    shutil.rmtree(tmp_path / "t.carls")
    server.stop()
    assert rows_of(carls.Table.load(tmp_path / "t.carls")) == {b"a": [1]}

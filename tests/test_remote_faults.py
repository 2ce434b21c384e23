"""Servers that stall, die and restart, and replies that are lost."""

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


def test_a_server_that_has_gone_is_unavailable():
    (gone := carls.Server(port=free_port())).stop()
    with pytest.raises(tf.errors.UnavailableError, match=gone.address):
        counter(gone, timeout_ms=1000)


def test_grpcs_pings_find_a_silent_server_out(serve, request):
    if not request.config.getoption("--every-case"):
        pytest.skip("It waits for half a minute, so it needs --every-case.")
    table = counter(server := serve())
    with server.paused():
        start = time.monotonic()
        with pytest.raises(tf.errors.UnavailableError, match=server.address):
            len(table)
        assert 20 < time.monotonic() - start < 60
    assert len(table) == 0


def test_a_step_whose_connection_is_cut_is_applied_once(serve):
    server = serve()
    proxy = Proxy(server.port)
    table, witness = counter(proxy), counter(server)
    add_one(table, flush=False)
    proxy.deaf = True
    with ThreadPoolExecutor(1) as pool:
        flushed = pool.submit(table.flush)
        wait_until(lambda: value_of(witness) == 1)
        assert not flushed.done()
        proxy.cut()
        flushed.result()
    add_one(table)
    assert (value_of(witness), int(witness.step)) == (2, 2)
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


def test_the_command_names_a_damaged_file_and_fails(tmp_path):
    (tmp_path / "t.carls").write_bytes(b"nothing")
    server = ServerProcess("--data-dir", tmp_path).launch()
    assert server.process.wait(120) == 1
    assert server.log().splitlines()[-1].startswith(f"carls-ops: {tmp_path / 't.carls'}")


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

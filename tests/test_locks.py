"""The lock of an archive or a data directory ends with its owner, whatever that has forked."""

import contextlib
import os
import signal

import pytest
import tensorflow as tf
from servers import free_port
from support import run_python

import carls_ops as carls

pytestmark = [pytest.mark.one_store, pytest.mark.filterwarnings("ignore:.*fork")]


@contextlib.contextmanager
def idle_child():
    if (child := os.fork()) == 0:
        signal.pause()
        os._exit(0)
    try:
        yield
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_a_child_forked_during_a_save_holds_no_later_one_up(tmp_path):
    archive, table = carls.Archive(tmp_path), carls.Table(2)
    with contextlib.ExitStack() as children:
        with archive._directory.writing():
            children.enter_context(idle_child())
            with pytest.raises(tf.errors.FailedPreconditionError, match="is saving"):
                archive.save(table)
        assert archive.save(table) == 1


def test_a_child_of_a_server_keeps_neither_its_directory_nor_its_ports(tmp_path):
    options = {"data_dir": tmp_path, "port": free_port(), "http_port": free_port()}
    with carls.Server(**options) as server, idle_child():
        with pytest.raises(tf.errors.FailedPreconditionError, match="Another server"):
            carls.Server(data_dir=tmp_path)
        server.stop()
        carls.Server(**options).stop()


def test_the_lock_of_a_killed_server_ends_though_its_child_lives(tmp_path):
    code = """
        import os, signal, sys
        from carls_lite._server import Server

        server, (begun, begin) = Server(data_dir=sys.argv[1]), os.pipe()
        if (child := os.fork()) == 0:
            os.write(begin, b".")
            signal.alarm(60)
            signal.pause()
        os.read(begun, 1)
        print(child, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    child = int(run_python(tmp_path, code=code, check=False, fresh=True).stdout)
    try:
        carls.Server(data_dir=tmp_path).stop()
    finally:
        os.kill(child, signal.SIGKILL)

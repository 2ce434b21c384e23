"""Ctrl-C ends a call that would otherwise go on for long, and nothing else."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from servers import add_one, counter, free_port, value_of, wait_until
from support import gaussian, run_python, state_of, table_of

import carls_ops as carls

pytestmark = pytest.mark.one_store


def press_soon():
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()


def interrupt(function, *arguments):
    # A notebook does this before each cell.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    press_soon()
    with pytest.raises(KeyboardInterrupt):
        function(*arguments)
    assert tf.errors.CancelledError.__name__ == "CancelledError"


def is_idle():
    """A search takes a good share of a core, however busy the machine is."""
    before = time.process_time()
    time.sleep(0.25)
    return time.process_time() - before < 0.01


def long_reads():
    """Each would take over a minute. The server is in this process, so its work counts as ours."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    queries = tf.constant(gaussian(size := 2**20, 32))
    options = {"key_dtype": "int64", "optimizer": carls.optimizers.sgd()}
    with carls.Server() as server:
        for place in ({}, {"service_address": server.address, "name": "t"}):
            table = table_of(queries, np.arange(size), **options, **place)
            calls = [
                lambda inputs, table=table: table.top_k(inputs, 1),
                lambda inputs, table=table: table.sample(inputs, 1),
                lambda inputs, table=table: table.softmax_loss(np.zeros(size, int), inputs),
            ]
            traced = tf.function(calls[0]).get_concrete_function(queries)
            for call in (*calls, traced):
                interrupt(call, queries)
                wait_until(is_idle, 10)
            table.add([-2])
            assert len(table) == size + 1


def dead_server(directory):
    options = {"port": free_port(), "data_dir": directory}
    with carls.Server(**options) as server:
        table = counter(server)
        traced = tf.function(table.size).get_concrete_function()
    for call in (table.size, traced, lambda: counter(server)):
        interrupt(call)

    # Neither another thread's call, nor one of a program that handles the signal, is cut short.
    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(table.size), pool.submit(traced)]
        interrupt(time.sleep, 60)
        pressed = []
        signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
        press_soon()
        servers = []
        threading.Timer(2, lambda: servers.append(carls.Server(**options))).start()
        before = state_of(table)
        assert (pressed, [call.result() for call in others]) == ([True], [0, 0])
    assert before == state_of(table)
    add_one(table)
    assert value_of(table) == 1


@pytest.mark.gigabytes(3.5)
def test_ctrl_c_ends_a_long_read_on_a_server_too():
    run_python(code="import test_interrupts; test_interrupts.long_reads()")


def test_ctrl_c_ends_the_wait_for_a_dead_server(tmp_path):
    run_python(tmp_path, code="import sys, test_interrupts as t; t.dead_server(sys.argv[1])")

"""A read that tells several things of a table tells them of one instant."""

import contextlib
import threading

import numpy as np
import pytest
import tensorflow as tf
from support import gaussian, names, table_of

import carls_lite
import carls_ops as carls
from carls_ops._backends import stock


@contextlib.contextmanager
def beside(*writes):
    """Runs the writes in turn, again and again."""
    stop = threading.Event()

    def work():
        while not stop.is_set():
            for write in writes:
                write()

    writer = threading.Thread(target=work)
    writer.start()
    try:
        yield
    finally:
        stop.set()
        writer.join()


def readers(table):
    return [table, carls_lite.connect(table._address, table.name)] if table._address else [table]


def coming_and_going(table):
    return beside(lambda: table.assign(["a"], [[1]], counts=5), lambda: table.remove(["a"]))


def test_a_key_that_comes_and_goes_has_its_row_or_none():
    table = table_of([[1]])
    with coming_and_going(table):
        for reader in readers(table) * 150:
            with contextlib.suppress(KeyError):
                assert reader["a"] == [1]


@pytest.mark.unsharded
def test_neighbors_are_those_of_the_row_as_it_is():
    table, keys = table_of([[1], [1]]), names(2)
    with beside(lambda: table.assign(keys, [[-1], [-1]]), lambda: table.assign(keys, [[1], [1]])):
        for reader in readers(table) * 150:
            assert reader.neighbors("k0", 1).scores == [1]


def test_an_exports_copy_has_each_rows_count():
    table = table_of([[1]])
    table.assign(["k0"], [[1]], counts=5)
    with coming_and_going(table):
        for _ in range(15):
            token = stock.copies.set({})
            try:
                assert set(table.most_common(2).counts.numpy()) == {5}
            finally:
                stock.copies.reset(token)


def test_contents_that_span_many_messages_stay_in_step():
    keys, counts = np.array(names(3000), object), np.random.default_rng(0).integers(50, size=3000)
    table = carls.Table(256)
    table.assign(keys, gaussian(3000, 256), counts=counts)
    table.tag(keys[::2], tf.stack([keys[::2], ["even"] * 1500], 1))
    for most, expected in ((0, table.to_tensors()[0]), (2000, table.most_common(2000).keys)):
        found = table._backend.contents(most, with_tags=True)
        assert np.array_equal(found.keys, expected)
        assert np.array_equal(found.values, table[expected])
        assert np.array_equal(found.counts, table.counts(expected))
        assert found.tags.to_list() == table.tags(expected).to_list()

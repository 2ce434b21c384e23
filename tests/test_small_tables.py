"""A table costs what it holds, however many there are."""

import gc
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support import count, names, plain_table, run_python, train, unsharded
from test_memory import MB, resident

import carls_ops as carls


def used_once(**options):
    table = carls.Table(8, **options)
    train(table, lambda: table.lookup([["a"]], combiner="sum") + table.lookup(["b"]))
    train(table, lambda: table.sampled_softmax_loss(["a"], tf.ones([1, 8]), 2))
    table.top_k(tf.ones(8), 1)
    return table


def many_small_tables():
    def maps():
        return len(Path("/proc/self/maps").read_text().splitlines())

    for _ in range(100):
        used_once(min_count=2)
    before, maps_before = resident(), maps()
    kept = [used_once(min_count=2, max_size=10) for _ in range(300)]
    assert maps() - maps_before < 30
    assert resident() - before < 300 * 48 * 1024
    del kept
    gc.collect()
    before = resident()
    for _ in range(20):
        for _ in range(30):
            used_once()
        gc.collect()
    assert resident() - before < MB


@pytest.mark.one_store
def test_tables_take_kilobytes_and_no_maps_and_leave_nothing_behind():
    run_python(code="import test_small_tables; test_small_tables.many_small_tables()")


@unsharded("each shard has a sketch")
def test_a_sketch_costs_what_it_counts_up_to_its_size():
    table = plain_table(min_count=100, sketch_bytes=2**16)
    empty = table.stats()["bytes"]
    assert empty == plain_table().stats()["bytes"]
    count(table, names(10))
    assert 640 <= table.stats()["bytes"] - empty <= 2000
    count(table, names(1500))
    assert table.stats()["bytes"] - empty == 2**16
    table.scale_counts(0)
    assert table.stats()["bytes"] == empty


@pytest.mark.parametrize("sketch_bytes", [2**14, 2**17, 2**20, None])
def test_early_counts_survive_a_restore_into_a_sketch_of_any_size(sketch_bytes, tmp_path):
    source = plain_table(min_count=3, sketch_bytes=2**17)
    source.add([f"filler {n}" for n in range(5000)])
    archive, keys = carls.Archive(tmp_path), names(100)
    for part in (keys, keys[:50], keys[50:]):
        count(source, part)
        archive.save(source)
    for restore in (archive.restore, lambda table: table.restore(source.snapshot())):
        restore(table := plain_table(min_count=3, sketch_bytes=sketch_bytes))
        count(table, [*keys, b"new"])
        assert np.array_equal(table.contains([*keys, b"new"]), [True] * 100 + [False])


@pytest.mark.one_store
def test_a_sketch_counts_towards_a_servers_memory():
    with carls.Server(max_memory=100_000) as server:
        table = plain_table(min_count=5, name="t", service_address=server.address)
        with pytest.raises(tf.errors.ResourceExhaustedError, match="max-memory"):
            count(table, names(5000))
        count(table, names(100) * 5)
        assert len(table) == 100


@pytest.mark.one_store
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_count": 2, "sketch_bytes": 5000}, "5000, but must be a power of two"),
        ({"min_count": 2, "sketch_bytes": 2**33}, "8589934592"),
        ({"sketch_bytes": 4096}, "only min_count"),
    ],
)
def test_a_bad_size_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        carls.Table(1, **options)

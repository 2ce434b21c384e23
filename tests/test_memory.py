"""Memory follows the rows that a table keeps, and a container's limit is an error, not a kill."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, count, gaussian, names, plain_table, rows_of, run_python, train, unsharded

import carls_ops as carls

MB = 2**20


def resident(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_of(call, *arguments):
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    call(*arguments)
    return resident("VmHWM") - before


def bounded_and_shrinking():
    keys = tf.range(3_000_000, dtype=tf.int64)
    bounded = carls.Table(64, key_dtype="int64", max_size=1000)
    assert peak_of(bounded.add, keys) < 64 * len(keys)
    assert bounded.stats()["evictions"] == len(keys) - 1000
    assert sorted(rows_of(bounded)) == list(range(len(keys) - 1000, len(keys)))

    words = "a key that is too long to lie inline " + tf.strings.as_string(keys[:1_000_000])
    kept, removed = words[:1000], words[1000:]
    ctypes.CDLL(None).malloc_trim(0)
    before = resident()
    table = carls.Table(64)
    table.add(words)
    table.sample_negatives(1)
    table.top_k(tf.ones(64), 1)
    rows = table.lookup(kept)
    assert resident() - before > 500 * MB
    table.remove(removed)
    assert resident() - before < 16 * MB
    assert np.array_equal(table.lookup(kept), rows)
    assert np.all(table.top_k(rows, 1, similarity="cosine").keys[:, 0] == kept)
    assert np.all(table.contains(table.sample_negatives(100).keys))


@pytest.mark.one_store
@pytest.mark.gigabytes(2.5)
def test_memory_follows_the_rows_that_are_kept():
    run_python(code="import test_memory; test_memory.bounded_and_shrinking()")


@unsharded("each shard has a share of max_size")
@pytest.mark.parametrize("seed", range(3))
def test_a_write_larger_than_max_size_equals_one_of_a_key_at_a_time(seed):
    random = np.random.default_rng(seed)
    keys = random.choice([b"", *names(12)], 40).tolist()
    values, counts = gaussian(40, 2), random.integers(9, size=40)
    whole, single = (plain_table(max_size=5) for _ in range(2))
    for table in (whole, single):
        table.add(names(4))
    whole.assign(keys, values, counts=counts)
    for key, row, number in zip(keys, values, counts, strict=True):
        single.assign([key], [row], counts=[number])
    assert whole.stats()["evictions"] == len({*keys, *names(4)} - {b""}) - 5
    for table in (whole, single):
        count(table, ["one", "more"])
    assert rows_of(whole) == rows_of(single)
    assert np.all(whole.counts(names(12)) == single.counts(names(12)))


def grow_in_a_mock_container(version):
    """/sys/fs/cgroup and /proc/self/cgroup are this process's own, and `stat` follows its use."""
    folder, limit, used = {
        "1": (Path("/sys/fs/cgroup/memory/pod"), "memory.limit_in_bytes", "total_rss"),
        "2": (Path("/sys/fs/cgroup/pod"), "memory.max", "anon"),
    }[version]
    (folder / "task").mkdir(parents=True)
    most = resident() + 300 * MB
    (folder / limit).write_text(f"{most}\n")
    table = carls.Table(256, key_dtype="int64")

    def grow():
        for start in range(0, 10**6, 1000):
            (folder / "memory.stat").write_text(f"file 7\n{used} {resident()}\n")
            table.add(np.arange(start, start + 1000))
            assert resident() < most

    with pytest.raises(tf.errors.ResourceExhaustedError, match="MB are available"):
        grow()
    assert len(table) % 1000 == 0
    assert table.stats()["bytes"] > 150 * MB
    assert table.lookup(np.arange(1000)).shape == (1000, 256)


@pytest.mark.one_store
@pytest.mark.parametrize(("version", "line"), [("1", "4:memory:/pod/task"), ("2", "0::/pod/task")])
def test_small_allocations_stop_at_a_containers_limit(version, line, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    (tmp_path / "cgroup").write_text(line + "\n")
    mocks = 'mount -t tmpfs none /sys/fs/cgroup && mount --bind "$0" /proc/$$/cgroup && exec "$@"'
    code = f"import test_memory; test_memory.grow_in_a_mock_container('{version}')"
    command = ["unshare", "-rm", "sh", "-c", mocks, tmp_path / "cgroup", sys.executable, "-c", code]
    subprocess.run(command, cwd=ROOT / "tests", check=True, timeout=600)


@pytest.mark.one_store
@pytest.mark.parametrize("min_count", [1, 2])
def test_a_full_server_may_train_the_rows_that_it_has(min_count):
    options = {"key_dtype": "int64", "min_count": min_count, "optimizer": carls.optimizers.sgd()}
    full = carls.Table(64, initializer=carls.initializers.zeros(), name="t", **options)
    full.add(np.arange(100))
    with carls.Server(max_memory=full.stats()["bytes"], train_when_full=True) as server:
        table = carls.Table.from_proto(full.config, name="t", service_address=server.address)
        table.add(np.arange(100))
        assert "turned_away" not in table.stats()
        for step in range(40):
            train(table, lambda step=step: -table.lookup([7, 100 + step, 100 + step]))
        assert (len(table), table.step, table.counts(7)) == (100, 40, 40)
        assert table.lookup(7).numpy().tolist() == [40] * 64
        assert table.stats()["turned_away"] == 80
        with pytest.raises(tf.errors.ResourceExhaustedError, match="--max-memory"):
            table.add([100])

        table.remove(np.arange(10, 100))
        train(table, lambda: table.lookup([100]))
        assert table.counts(100) == (3 if min_count > 1 else 1)
    with pytest.raises(ValueError, match="there is no max_memory"):
        carls.Server(train_when_full=True)

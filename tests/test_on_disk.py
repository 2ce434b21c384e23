"""Tables with `max_memory`. kernels/store/on_disk_test.cc has every write, and a disk's faults."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from servers import wait_until
from support import every_way_to_draw, gaussian, run_python, saved_bytes, train

import carls_lite
import carls_ops as carls

pytestmark = pytest.mark.in_process
one_store = pytest.mark.one_store

KEYS, ROWS = np.arange(20_000) * 7, gaussian(20_000, 128)
# The rows take 10 MB, and their keys 0.8.
LIMIT = "2MiB"


def filled(**options):
    table = carls.Table(128, name="items", key_dtype="int64", seed=1, **options)
    table.assign(KEYS, ROWS)
    return table


@pytest.fixture
def disk(tmp_path):
    return {"directory": tmp_path / "rows", "max_memory": LIMIT}


def prepared(disk):
    return {path.name: path.stat().st_ino for path in disk["directory"].glob("prepared-*")}


@every_way_to_draw
def test_training_gives_the_bits_that_it_gives_in_memory(disk, sampler):
    tables, losses = (filled(), filled(**disk)), ([], [])
    for step in range(4):
        bags = 7 * np.random.default_rng(step).integers(0, 22_000, (200, 10))
        for table, own in zip(tables, losses, strict=True):

            def loss(table=table, bags=bags):
                inputs = table.lookup(bags[:, 1:], combiner="sum")
                return table.sampled_softmax_loss(bags[:, 0], inputs, 20, sampler=sampler)

            own.append(float(train(table, loss)))
    assert losses[0] == losses[1]
    assert saved_bytes(tables[0]) == saved_bytes(tables[1])
    assert tables[1].stats()["bytes"] <= 2**21 < tables[0].stats()["bytes"] / 8


@one_store
@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_a_search_is_exact_or_keeps_its_recall_while_rows_change(disk, similarity):
    centres = gaussian(100, 128, seed=1)
    rows = centres[np.arange(len(KEYS)) % 100] + 0.5 * ROWS
    queries = centres + 0.5 * gaussian(100, 128, seed=2)
    expected, table = filled(), filled(**disk)
    for changed in (slice(None), slice(None, None, 50)):
        for own in (expected, table):
            own.assign(KEYS[changed], rows[changed])
            own.remove(KEYS[3::40])
        best, exact = (own.top_k(queries, 10, similarity=similarity) for own in (expected, table))
        assert np.array_equal(exact.keys, best.keys)
        assert np.array_equal(exact.scores, best.scores)
        found = table.top_k(queries, 10, similarity=similarity, recall=0.9).keys.numpy()
        assert (found[:, :, None] == best.keys.numpy()[:, None]).any(-1).mean() >= 0.88
        rows = np.roll(rows, 1, axis=0)


@one_store
def test_threads_read_right_rows_while_others_write(disk):
    table = filled(**disk)

    def work(seed):
        for places in np.random.default_rng(seed).integers(0, len(KEYS), (30, 500)):
            if seed % 2:
                table.assign(KEYS[places], ROWS[places])
            assert np.array_equal(table.lookup(KEYS[places]), ROWS[places])

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, range(4)))


def test_saves_and_archives_go_in_and_out(disk, tmp_path):
    table, expected = filled(**disk), filled()
    table.save(tmp_path / "saved")
    archive = carls.Archive(tmp_path / "archive")
    for own in (table, expected):
        own.remove(KEYS[:5])
    archive.save(table)
    loaded = carls.Table.load(tmp_path / "saved", **disk)
    assert np.array_equal(loaded.lookup(KEYS), ROWS)
    archive.restore(loaded)
    assert saved_bytes(loaded) == saved_bytes(expected)


def test_a_reader_follows_versions_and_starts_again_from_its_copy(disk, tmp_path):
    table, archive = filled(), carls.Archive(tmp_path / "archive")
    archive.save(table)
    reader = carls_lite.open(tmp_path / "archive", **disk)
    first = prepared(disk)
    table.assign(KEYS[:4000], -ROWS[:4000])
    table.remove(KEYS[5000:5100])
    archive.save(table)
    reader.refresh()
    for own in (reader, carls_lite.open(tmp_path / "archive", **disk)):
        assert np.array_equal(own.lookup(KEYS), table.lookup(KEYS))
        assert np.array_equal(own.top_k(ROWS[:3], 5).keys, table.top_k(ROWS[:3], 5).keys)
    assert first
    assert prepared(disk) == first

    for factor in (2, 3):  # Until a version is whole.
        table.assign(KEYS, factor * ROWS)
        archive.save(table)
        reader.refresh()
        assert np.array_equal(reader.lookup(KEYS), factor * ROWS)
    assert len(prepared(disk)) == len(first)
    assert not prepared(disk).keys() & first.keys()


@one_store
def test_a_damaged_copy_is_an_error_and_is_made_anew(disk, tmp_path):
    filled().save(path := tmp_path / "saved")
    carls_lite.open(path, **disk)
    (name,) = prepared(disk)
    with open(disk["directory"] / name, "r+b") as file:
        file.write(b"damage")
    with pytest.raises(carls_lite.DataLossError, match=f"{name} is damaged"):
        carls_lite.open(path, **disk).lookup(KEYS)
    assert np.array_equal(carls_lite.open(path, **disk).lookup(KEYS), ROWS)


@one_store
def test_a_reader_without_a_directory_uses_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    filled().save(path := tmp_path / "saved")
    assert np.array_equal(carls_lite.open(path, max_memory=LIMIT).lookup(KEYS), ROWS)
    assert prepared({"directory": tmp_path / "carls-ops"})


@one_store
def test_a_server_keeps_its_tables_within_one_limit_and_through_a_restart(tmp_path):
    options = {"data_dir": tmp_path / "data", "rows_dir": tmp_path / "rows", "max_memory": "4MiB"}
    with carls.Server(**options) as server:
        first = filled(service_address=server.address)
        second = carls.Table(128, name="users", key_dtype="int64", service_address=server.address)
        second.assign(KEYS, -ROWS)
        assert first.stats()["bytes"] + second.stats()["bytes"] <= 4 * 2**20
    with carls.Server(**options) as server:
        assert np.array_equal(carls_lite.connect(server.address, "items").lookup(KEYS), ROWS)
        assert np.array_equal(carls_lite.connect(server.address, "users").lookup(KEYS), -ROWS)


@one_store
def test_a_follower_takes_a_large_change_in_place(disk, tmp_path):
    table, archive = filled(), carls.Archive(tmp_path / "archive", optimizer_state=False)
    archive.save(table)
    options = {"rows_dir": disk["directory"], "max_memory": "1200kB", "follow_every": 0.01}
    with carls.Server(follow=tmp_path / "archive", **options) as server:
        served = carls_lite.connect(server.address, "items")
        table.assign(KEYS[:10_000], -ROWS[:10_000])
        archive.save(table)
        wait_until(lambda: served.lookup(KEYS[:1])[0, 0] == -ROWS[0, 0])
        assert np.array_equal(served.lookup(KEYS), table.lookup(KEYS))


@one_store
def test_keys_past_the_limit_are_refused_and_the_rest_go_on(disk):
    table = filled(**disk)
    with pytest.raises(tf.errors.ResourceExhaustedError, match=r"max_memory is 2097152.*47 bytes"):
        table.add(-2 - np.arange(100_000))
    train(table, lambda: table.lookup(KEYS[:10]))
    assert (len(table), table.step) == (len(KEYS), 1)


@one_store
def test_what_needs_all_rows_in_memory_is_refused_by_name(disk):
    table = carls.Table(4096, key_dtype="int64", **disk)
    for keys in np.arange(4200).reshape(-1, 100):
        table.add(keys)
    with pytest.raises(
        tf.errors.ResourceExhaustedError, match=r"A snapshot.* bytes of rows in memory"
    ):
        pickle.dumps(table)
    with pytest.raises(
        tf.errors.ResourceExhaustedError, match=r"An export.* bytes of rows in memory"
    ):
        table.to_tensors()
    with pytest.raises(tf.errors.ResourceExhaustedError, match="An exact loss that trains needs"):
        train(table, lambda: table.softmax_loss([1], gaussian(1, 4096), training=True))


@one_store
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"directory": "rows"}, ValueError, "there is no max_memory"),
        ({"max_memory": "1GB"}, ValueError, "there is no directory"),
        ({"max_memory": "lots", "directory": "rows"}, ValueError, "max_memory is 'lots'"),
        ({"max_memory": 100, "directory": "rows"}, tf.errors.OpError, "max_memory is 100"),
        ({"max_memory": "1GB", "directory": "s3://rows"}, ValueError, "of this machine"),
        ({"max_memory": "1GB", "directory": __file__}, tf.errors.OpError, "Cannot create"),
        ({"max_memory": "1GB", "service_address": "localhost:1"}, ValueError, "--rows-dir"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        carls.Table(2, **options)


@one_store
def test_the_next_table_removes_the_file_of_a_killed_process(disk):
    code = """
        import os, sys, numpy as np, carls_ops as carls
        table = carls.Table(128, key_dtype="int64", directory=sys.argv[1], max_memory="1MB")
        table.add(np.arange(5000))
        os.kill(os.getpid(), 9)
    """
    run_python(disk["directory"], code=code, check=False)
    assert len(list(disk["directory"].iterdir())) == 1
    carls.Table(2, **disk)
    assert not list(disk["directory"].iterdir())


@one_store
@pytest.mark.gigabytes(1)
def test_memory_stays_within_the_limit_through_loading_lookups_and_a_search(tmp_path):
    table = carls.Table(256, key_dtype="int64", optimizer=carls.optimizers.sgd(1.0))
    table.add(np.arange(300_000))
    table.save(tmp_path / "saved")
    code = """
        import sys, numpy as np, carls_lite
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
        before = peak()
        table = carls_lite.open(sys.argv[1], directory=sys.argv[2], max_memory="64MiB")
        for keys in np.random.default_rng(0).permutation(300_000).reshape(-1, 1000)[:100]:
            query = table.lookup(keys)[0]
        assert table.top_k(query, 1).keys[0] == keys[0]
        print(peak() - before)
    """
    grown = run_python(tmp_path / "saved", tmp_path / "rows", code=code, fresh=True).stdout
    assert float(grown) < 64 + 32, "The rows take 293 MiB."


@one_store
def test_refused_writes_leave_no_rows_in_memory(disk):
    table = filled(**disk)
    table.add(-2 - np.arange(30_000))
    for some in KEYS.reshape(-1, 2000):
        keys = np.concatenate([some, -100_000 - np.arange(20_000)])
        with pytest.raises(tf.errors.ResourceExhaustedError):
            table.assign(keys, np.zeros((len(keys), 128), np.float32))
    assert table.stats()["bytes"] <= 2**21


@one_store
def test_a_server_replays_a_log_that_holds_its_table_twice(tmp_path):
    options = {"rows_dir": tmp_path / "rows", "max_memory": "1200kB"}
    with carls.Server(data_dir=tmp_path / "data", **options) as server:
        table = filled(service_address=server.address)
        table.assign(KEYS, -ROWS)
        train(table, lambda: 0 * table.lookup(KEYS))
        shutil.copytree(tmp_path / "data", tmp_path / "killed")
    with carls.Server(data_dir=tmp_path / "killed", **options) as server:
        again = carls.Table.connect(server.address, "items")
        assert again.stats()["bytes"] <= 1_200_000
        assert np.array_equal(again.lookup(KEYS), -ROWS)


@one_store
def test_a_reader_takes_all_changes_that_fit_and_none_that_do_not(disk, tmp_path):
    table, archive = filled(), carls.Archive(tmp_path / "archive")
    archive.save(table)
    reader = carls_lite.open(tmp_path / "archive", **disk | {"max_memory": "1MB"})
    for first in (0, 8000):
        table.assign([*KEYS[first : first + 8000], first + 1], -ROWS[:8001])
        archive.save(table)
    assert reader.refresh() == 3
    assert np.array_equal(reader.lookup(KEYS), before := table.lookup(KEYS))
    table.assign([0, *range(-6000, -2)], ROWS[:5999])
    archive.save(table)
    with pytest.raises(carls_lite.Error, match="max_memory is 1000000"):
        reader.refresh()
    assert np.array_equal(reader.lookup(KEYS), before)


@one_store
def test_a_forked_worker_keeps_its_rows_while_its_parent_goes_on(disk, tmp_path):
    code = """
        import os, sys, numpy as np, carls_lite
        table, archive = carls_lite.Table(128, key_dtype="int64"), carls_lite.Archive(sys.argv[1])
        def publish(count, value):
            table.assign(np.arange(count), np.full((count, 128), value, np.float32))
            archive.save(table)
        publish(20_000, 0)
        reader = carls_lite.open(sys.argv[1], directory=sys.argv[2], max_memory="2MB")
        publish(2000, 1), reader.refresh()
        wait, go = os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(int((reader.lookup(np.arange(2000)) != 1).any()))
        for value in (2, 3, 4):
            publish(2000, value), reader.refresh()
        os.write(go, b"!")
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(tmp_path / "archive", disk["directory"], code=code, fresh=True)

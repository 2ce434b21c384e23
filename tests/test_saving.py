"""save, load, snapshot and restore, and what can go wrong with a file."""

import os
import signal
import struct
import time
from tempfile import NamedTemporaryFile

import numpy as np
import pytest
import tensorflow as tf
from forks import Fork
from support import (
    ROOT,
    SAMPLERS,
    eager_and_traced,
    gaussian,
    plain_table,
    rows_of,
    run_python,
    state_of,
    table_of,
    train,
    unsharded,
)

import carls_ops as carls
from carls_lite._cli import main

DataLoss = tf.errors.DataLossError


def take_steps(table, steps):
    for step in steps:
        keys = np.random.default_rng(step).zipf(1.3, (3, 40)) % 500
        keys = (
            keys
            if table.key_dtype == "int64"
            else np.char.add("a rather long key ", keys.astype(str))
        )
        sampler = list(SAMPLERS.values())[-1 - step % 12]
        train(
            table,
            lambda k=keys, s=sampler: table.sampled_softmax_loss(
                k[0], table.lookup(k[1]), 9, sampler=s
            ),
        )
        table.remove(keys[2, :3])
    return table


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def split_records(data):
    """These two follow docs/file-format.md."""
    records = []
    while data:
        (length,) = struct.unpack_from("<I", data)
        records.append(bytearray(data[8 : 8 + length]))
        data = data[12 + length :]
    return records


def join_records(records, chained=True):
    data, link = b"", 0
    for record in records:
        head = struct.pack("<II", len(record), link)
        checksum = crc32c(struct.pack("<Q", len(data)) + head + record)
        data += head + record + struct.pack("<I", checksum)
        link = crc32c(struct.pack("<II", link, checksum)) | 1 if chained else 0
    return data


@pytest.fixture
def saved(tmp_path):
    table_of([[1, 2], [3, 4]], name="small").save(tmp_path / "small.carls")
    return tmp_path / "small.carls"


@pytest.mark.parametrize(
    "options", [{}, {"key_dtype": "int64", "padding_key": 0, "optimizer": carls.optimizers.sgd()}]
)
@pytest.mark.parametrize("door", ["load", "restore", "snapshot", "ram"])
def test_a_resumed_run_equals_an_unbroken_one(request, tmp_path, options, door):
    if door == "ram" and request.config.getoption("--ps-tasks"):
        pytest.skip("each process has its own ram://")
    table = take_steps(carls.Table(5, name="né", **options), range(5))
    path = "ram://tables/t" if door == "ram" else tmp_path / "new" / "t"
    table.save(path)
    if door in ("load", "ram"):
        resumed = carls.Table.load(path)
        assert resumed.name == "né"
    else:
        resumed = take_steps(carls.Table(5, **options), [9])
        resumed.top_k(gaussian(5), 3)
        resumed.restore(table.snapshot() if door == "snapshot" else path)
    assert resumed.config == table.config
    np.testing.assert_array_equal(*(own.top_k(gaussian(5), 9).keys for own in (table, resumed)))
    assert state_of(take_steps(resumed, range(5, 10))) == state_of(take_steps(table, range(5, 10)))


@pytest.mark.parametrize(("rows", "dim"), [(0, 3), (300, 16384)])
@unsharded("a save has a file for each shard")
def test_an_empty_table_and_one_of_many_parts_come_back(tmp_path, rows, dim):
    table = table_of(gaussian(rows, dim), np.arange(rows) * 7, key_dtype="int64")
    table.save(tmp_path / "t")
    assert state_of(carls.Table.load(tmp_path / "t")) == state_of(table)
    assert b"".join(table.snapshot().parts.numpy()) == (tmp_path / "t").read_bytes()
    copy = carls.Table(dim, key_dtype="int64")
    copy.restore(table.snapshot())
    assert state_of(copy) == state_of(table)


@eager_and_traced
def test_a_save_holds_the_waiting_step_and_a_restore_replaces_it(tmp_path, wrap):
    table = plain_table(1)

    def run(path):
        train(table, lambda: table.lookup("a"))
        table.save(path)
        snapshot = table.snapshot()
        train(table, lambda: table.lookup(["a", "b"]))
        table.restore(snapshot)

    wrap(run)(tf.constant(str(tmp_path / "t")))
    assert rows_of(table) == rows_of(carls.Table.load(tmp_path / "t")) == {b"a": [-1]}


@pytest.mark.parametrize(
    ("optimizer_state", "value", "step"), [(True, -2 - 2 * 0.8, 2), (False, -2 - 0.5, 1)]
)
def test_the_rate_the_step_and_the_slots_come_with_the_optimizer_state(
    optimizer_state, value, step
):
    source = plain_table(1, optimizer=carls.optimizers.adagrad(2, 0, 0), seed=5)
    train(source, lambda: 3 * source.lookup("a"))
    table = plain_table(1, optimizer=carls.optimizers.adagrad(0.5, 0, 0))
    table.restore(source.snapshot(), optimizer_state=optimizer_state)
    train(table, lambda: 4 * table.lookup("a"))
    assert rows_of(table) == {b"a": [pytest.approx(value)]}
    assert (table.step, table.counts("a"), table.config.seed) == (step, 2, 5)
    assert table.config.gradient_descent_config.learning_rate == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 3}, "has dim 2, but .* dim 3"),
        ({"key_dtype": "int64"}, "has string keys, but .* int64 keys"),
        ({"optimizer": carls.optimizers.sgd()}, "accumulator.*optimizer_state=False"),
        ({"padding_key": "k1"}, '"k1", which is the padding key'),
    ],
)
def test_a_file_that_does_not_fit_says_why(saved, options, message):
    table = carls.Table(**{"dim": 2, **options})
    table.add([5] if table.key_dtype == "int64" else ["a"])
    before = state_of(table)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"small.carls.*{message}"):
        table.restore(saved)
    assert state_of(table) == before


def test_a_cut_or_a_changed_byte_is_data_loss(saved):
    data = saved.read_bytes()
    table = table_of([[9, 9]])
    before = state_of(table)
    for damaged in [b"", data[:-1], data[:-5] + bytes([data[-5] ^ 1]) + data[-4:], data + b"\0"]:
        saved.write_bytes(damaged)
        with pytest.raises(DataLoss, match=r"small\.carls"):
            table.restore(saved)
    assert state_of(table) == before


@unsharded("it edits the bytes of one table")
def test_the_records_are_as_the_docs_say_and_impossible_ones_are_data_loss(saved):
    records = split_records(saved.read_bytes())
    assert join_records(records) == saved.read_bytes()
    records[4][:4] = struct.pack("<f", np.nan)
    saved.write_bytes(join_records(records))
    with pytest.raises(DataLoss, match=r"small\.carls"):
        carls.Table.load(saved)


def test_an_impossible_waiting_step_is_data_loss(tmp_path):
    records = split_records((ROOT / "tests/fixtures/format2.carls").read_bytes())
    records[3][15] ^= 0x80  # The number of its floats.
    (tmp_path / "t").write_bytes(join_records(records))
    with pytest.raises(DataLoss, match="waiting gradients"):
        carls.Table(1, optimizer=carls.optimizers.adam()).restore(tmp_path / "t")


def test_a_newer_format_says_so(saved):
    saved.write_bytes(join_records([b"CARLS table\n" + struct.pack("<I", 8), b"anything"]))
    with pytest.raises(
        tf.errors.UnimplementedError, match=r"small\.carls has format version 8.*newer"
    ):
        carls.Table.load(saved)


@unsharded("a save has a file for each shard")
def test_bad_paths(tmp_path, saved):
    table = carls.Table(2)
    with pytest.raises(tf.errors.NotFoundError, match="missing"):
        table.restore(tmp_path / "missing")
    with pytest.raises(TypeError, match="path is 3"):
        table.save(3)
    for path in ("", tmp_path, saved / "inside", f"{tmp_path}/a\0b"):
        for call in (table.save, table.restore):
            with pytest.raises(tf.errors.OpError):
                call(path)
    assert os.listdir(tmp_path) == [saved.name]


def test_a_private_file_stays_private(saved):
    saved.chmod(0o600)
    carls.Table(2).save(saved)
    assert saved.stat().st_mode & 0o777 == 0o600


@pytest.mark.one_store
def test_a_failed_write_leaves_the_previous_save(saved):
    before = saved.read_bytes()
    code = """
        import resource, sys
        import numpy as np, pytest, tensorflow as tf, carls_ops as carls
        table = carls.Table(64, key_dtype="int64")
        table.add(np.arange(10_000))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        for save in (table.save, table.save_word2vec):
            with pytest.raises(tf.errors.OpError, match="small.carls"):
                save(sys.argv[1])
    """
    run_python(saved, code=code)
    assert saved.read_bytes() == before
    assert os.listdir(saved.parent) == [saved.name]


@pytest.mark.parametrize("written", [1, 30_000_000])
@pytest.mark.one_store
def test_a_kill_during_a_save_leaves_the_previous_one(tmp_path, written):
    code = """if True:
        import sys, numpy as np, carls_ops as carls
        table = carls.Table(128, key_dtype="int64")
        for version in range(1, 50):
            table.assign(np.arange(100_000), np.full((100_000, 128), version, np.float32))
            table.save(sys.argv[1])
    """

    def is_saving_again():
        try:
            return (tmp_path / "t").exists() and any(
                path.stat().st_size >= written for path in tmp_path.glob("*.tmp")
            )
        except FileNotFoundError:
            return False

    with NamedTemporaryFile() as output:
        process = Fork(["-c", code, str(tmp_path / "t")], output, output)
        while process.poll() is None and not is_saving_again():
            time.sleep(0.001)
        process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    values = carls.Table.load(tmp_path / "t").to_tensors()[1].numpy()
    assert values.shape == (100_000, 128)
    assert values.min() == values.max() >= 1


@unsharded("shards draw other negatives")
def test_the_table_fixture_of_format_1_opens_and_trains_on():
    table = carls.Table.load(ROOT / "tests/fixtures/format1.carls")
    assert (table.name, table.step, table.config.seed) == ("fixture", 1, 42)
    assert rows_of(table) == {
        b"tea": [0, 3],
        b"\xff\0": [3, 4],
        b"a key that is too long to lie inline": [5, 6],
    }
    assert table.counts(["tea", b"\xff\0"]).numpy().tolist() == [1, 0]
    train(table, lambda: table.lookup("tea") * 4)
    assert rows_of(table)[b"tea"] == pytest.approx([-0.8, 2.2])
    # The initial values and the random stream are part of what was saved.
    assert table.lookup("unknown", True).numpy().tolist() == pytest.approx(
        [-0.000381488, 0.038277429]
    )
    drawn = table.sampled_logits("tea", [0, 0], 12).keys.numpy()
    assert [key[:1] for key in drawn] == [
        b"t",
        b"",
        b"",
        b"",
        b"\xff",
        b"",
        b"a",
        b"a",
        b"",
        b"a",
        b"",
        b"",
    ]


@unsharded("each shard has a share of max_size")
def test_the_table_fixture_of_format_2_opens_and_trains_on():
    """Adam at the rate 0.5, min_count=3, max_size=3. "rare" was counted twice; a step waits."""
    table = carls.Table.load(ROOT / "tests/fixtures/format2.carls")
    assert (table.auto_apply, table.learning_rate, table.gradient_norm()) == (False, 0.5, 5)
    assert rows_of(table) == {b"tea": [0], b"jam": [2], b"oil": [3]}
    assert [table.slot(name, "tea") for name in "mv"] == [[1], [1]]
    assert table.stats()["evictions"] == 1
    table.apply_gradients()
    assert sorted(rows_of(table)) == [b"oil", b"rare", b"tea"]
    assert table.counts(["rare", "oil"]).numpy().tolist() == [3, 1]
    assert table.slot("m", ["rare", "oil"]).numpy().tolist() == [[1.5], [2]]


@pytest.mark.one_store
def test_inspect_describes_a_file_and_reports_damage(tmp_path, saved):
    (tmp_path / "bad.carls").write_bytes(saved.read_bytes()[:-1] + b"?")
    result = run_python("-m", "carls_ops", "inspect", tmp_path, check=False)
    assert result.returncode == 1
    assert f"carls-ops: {tmp_path}/bad.carls is not a whole saved table" in result.stderr
    assert "Traceback" not in result.stderr
    for line in (
        "table: 'small'",
        "rows: 2",
        f"bytes: {saved.stat().st_size}",
        "step: 0",
        "embedding_dimension: 2",
    ):
        assert line in result.stdout
    assert main(["inspect", str(saved)]) == 0
    assert main(["inspect", str(tmp_path / "missing")]) == 1


@pytest.mark.parametrize("path", ["", b""])
def test_an_empty_path_is_refused_and_nothing_is_written(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"path is b?''"):
        carls.Table(1).save(path)
    assert not list(tmp_path.iterdir())

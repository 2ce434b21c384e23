"""What is special to a sharded table. The other tests run on one too."""

import functools
import shutil

import numpy as np
import pytest
import tensorflow as tf
from support import (
    ROOT,
    assert_close,
    both_modes,
    count,
    eager_and_traced,
    gaussian,
    names,
    plain_table,
    rows_of,
    table_of,
    train,
)

import carls_ops as carls
from carls_lite import _cli
from carls_ops._base import strategies
from carls_ops._base.native import ops

pytestmark = pytest.mark.one_store
KEYS = names(60)


def sharded(shards, make, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strategies, "shard_devices", lambda: ["/CPU:0"] * shards)
        return make(*arguments, **options)


def keys_by_shard(shards):
    table = sharded(shards, carls.Table, 1)
    return [part.numpy().tolist() for part in table._backend._route(tf.constant(KEYS))[0]]


def trained(shards, **options):
    table = sharded(shards, table_of, gaussian(60, 3), **options)
    for step in range(3):
        train(table, lambda: table.sampled_softmax_loss(KEYS[step::4], gaussian(15, 3), 9))  # noqa: B023
    return table


def state(table):
    parts = (
        table.lookup(KEYS),
        table.counts(KEYS),
        table.slot("accumulator", KEYS),
        table.lookup(["new"], training=True),
        table.step,
        table.size(),
    )
    return [part.numpy().tolist() for part in parts]


def test_a_keys_shard_never_changes_and_shards_are_even():
    first_twelve = [
        next(shard for shard, own in enumerate(keys_by_shard(3)) if key in own) for key in KEYS[:12]
    ]
    assert first_twelve == [0, 0, 2, 2, 1, 2, 1, 0, 0, 2, 0, 2]
    table = sharded(4, carls.Table, 1, key_dtype="int64")
    table.add(np.arange(40_000) * 4)
    assert_close(table.stats()["shard_rows"], [10_000] * 4, 0.03)


@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_a_search_equals_one_tables_with_ties(similarity):
    rows, queries = np.round(gaussian(60, 2)), np.round(gaussian(9, 2, seed=1))
    whole, parts = table_of(rows), sharded(4, table_of, rows)
    for k in (1, 17, 70):
        for expected, found in zip(
            *(table.top_k(queries, k, similarity=similarity) for table in (whole, parts)),
            strict=True,
        ):
            np.testing.assert_array_equal(found, expected)


@eager_and_traced
def test_a_bad_gradient_for_one_shard_discards_the_step_on_all(wrap):
    table = sharded(3, plain_table, 1)
    weights = np.float32([[np.inf]] + [[1]] * 59)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        wrap(
            lambda: train(table, lambda: table.lookup(KEYS) * weights + table.lookup(KEYS[::-1]))
        )()
    assert len(table) == 0


def test_a_bad_assignment_changes_no_shard():
    table = sharded(3, carls.Table, 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="nan in row 59"):
        table.assign(KEYS, [[1]] * 59 + [[np.nan]])
    assert len(table) == 0


def test_each_shard_has_an_even_share_of_max_size():
    table = sharded(3, carls.Table, 1, max_size=8)
    table.add(KEYS)
    assert table.stats()["shard_rows"] == [3, 3, 2]
    assert table.config.max_size == 8
    with pytest.raises(ValueError, match="max_size is 2, but each of 3 shards"):
        sharded(3, carls.Table, 1, max_size=2)


def through_file(source, target, path):
    source.save(path)
    target.restore(path)


def through_checkpoint(source, target, path):
    tf.train.Checkpoint(table=source).write(str(path))
    tf.train.Checkpoint(table=target).read(str(path)).assert_consumed()


every_way = pytest.mark.parametrize(
    "move",
    [through_file, through_checkpoint, lambda source, target, _: target.restore(source.snapshot())],
    ids=["file", "checkpoint", "snapshot"],
)


@every_way
@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 3), (3, 1), (2, 0), (0, 3)])
def test_a_save_restores_onto_any_number_of_shards(move, before, after, tmp_path):
    source, target = trained(before), sharded(after, table_of, [[1, 2, 3]], ["old"], seed=9)
    move(source, target, tmp_path / "save")
    assert state(target) == state(source)


@every_way
def test_resharding_keeps_early_counts_waiting_gradients_and_totals(move, tmp_path):
    options = {"min_count": 2, "auto_apply": False, "max_size": 200}
    source, target = sharded(2, plain_table, 1, **options), sharded(3, plain_table, 1, **options)
    count(source, KEYS + KEYS[:5])
    source.apply_gradients()
    train(source, lambda: -source.lookup(KEYS))
    move(source, target, tmp_path / "save")
    assert target.stats()["admissions"] == 5
    assert_close(target.gradient_norm(), 60**0.5)
    target.apply_gradients()
    assert rows_of(target) == {key: [1] for key in KEYS}


def test_resharding_keeps_the_recent_rows_and_takes_the_largest_step():
    source, target = (
        sharded(2, plain_table, 1, max_size=100),
        carls.Table(1, max_size=20, optimizer=carls.optimizers.sgd()),
    )
    source.add(KEYS)
    count(source, KEYS[:10])
    handle = source._backend.handles[1]
    found = ops.carls_lookup(handle, 0.0, [""], [], [], 1, "mean", True, "")
    ops.carls_lookup_gradient(handle, handle, found.memo, found.values, 1.0, [], [])
    target.restore(source.snapshot())
    assert np.all(target.contains(KEYS[:10]))
    assert (len(target), target.step) == (20, 2)


@both_modes
def test_training_goes_on_after_a_restore_as_if_unbroken(sampler, tmp_path):
    source, target = trained(3), sharded(3, carls.Table, 3)
    through_checkpoint(source, target, tmp_path / "save")
    for table in (source, target):
        loss = functools.partial(table.sampled_softmax_loss, sampler=sampler)
        train(table, functools.partial(loss, KEYS[:4], gaussian(4, 3), 9))
    assert state(target) == state(source)


def test_a_new_save_removes_the_old_files_but_not_another_saves(tmp_path, capsys):
    table = trained(2)
    table.save(tmp_path / "a.carls")
    shutil.copy(tmp_path / "a.carls", tmp_path / "b.carls")
    for _ in range(2):
        table.save(tmp_path / "b.carls")
    assert len(list(tmp_path.iterdir())) == 6
    assert _cli.main(["inspect", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("rows: 60\n") == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "1-of-2 is not beside it"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "1-of-2 has"),
        (lambda file: file.write_bytes(file.read_bytes()[:-30] + bytes(30)), "Shard 1 of"),
    ],
)
def test_a_damaged_shard_is_named_and_no_shard_is_restored(damage, message, tmp_path):
    trained(2).save(tmp_path / "save")
    damage(next(tmp_path.glob("*1-of-2")))
    target = sharded(2, table_of, gaussian(9, 3))
    before = state(target)
    with pytest.raises(tf.errors.DataLossError, match=message):
        target.restore(tmp_path / "save")
    assert state(target) == before


def test_every_cut_and_changed_byte_of_an_index_is_refused():
    index, *rest = trained(2).snapshot().parts.numpy()
    changed = [index[:i] + bytes([index[i] ^ 1]) + index[i + 1 :] for i in range(len(index))]
    target = carls.Table(3)
    for bad in changed + [index[:i] for i in range(1, len(index))]:
        with pytest.raises(tf.errors.DataLossError):
            target.restore(carls.Snapshot(tf.constant([bad, *rest])))


@pytest.mark.parametrize("shards", [0, 2, 3])
def test_the_fixtures_of_a_sharded_save_open(shards):
    from_file, from_checkpoint = (sharded(shards, carls.Table, 1) for _ in range(2))
    from_file.restore(ROOT / "tests/fixtures/shards1/table.carls")
    checkpoint = tf.train.Checkpoint(table=from_checkpoint)
    checkpoint.read(str(ROOT / "tests/fixtures/shards1/checkpoint")).assert_consumed()
    for table in (from_file, from_checkpoint):
        assert rows_of(table) == {key: [place] for place, key in enumerate(KEYS[:6])}
        assert table.counts(KEYS[:6]).numpy().tolist() == [5, 4, 3, 2, 1, 0]
        assert_close(table.slot("accumulator", KEYS[:6]), np.full([6, 1], 0.5), 0)

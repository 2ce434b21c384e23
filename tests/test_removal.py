"""A gradient from before a `remove` does not undo it."""

import signal

import pytest
import tensorflow as tf
from servers import add_one, counter
from support import both_modes, gaussian, plain_table, rows_of, table_of, train

import carls_ops as carls


@pytest.mark.parametrize("had_row", [True, False])
def test_a_key_removed_between_the_passes_stays_removed(had_row):
    table = plain_table(1)
    table.add(["gone"] * had_row)
    with tf.GradientTape() as tape:
        rows = table.lookup(["gone", "new"])
    table.remove(["gone"])
    tape.gradient(rows, table.trainable_variables)
    assert rows_of(table) == {b"new": [-1]}
    train(table, lambda: table.lookup(["gone"]))
    assert rows_of(table) == {b"new": [-1], b"gone": [-1]}


@both_modes
@pytest.mark.parametrize("method", ["sampled_softmax_loss", "sampled_logits"])
def test_a_removed_positive_stays_removed(sampler, method):
    table = table_of(gaussian(4, 2))
    with tf.GradientTape() as tape:
        result = getattr(table, method)(["k0", "new"], gaussian(2, 2), 3, sampler=sampler)
    table.remove(["k0"])
    tape.gradient(getattr(result, "logits", result), table.trainable_variables)
    assert table.contains(["k0", "new"]).numpy().tolist() == [False, True]


def test_a_key_that_came_back_gets_only_the_later_gradient():
    table = plain_table(1, auto_apply=False)
    train(table, lambda: table.lookup(["a"]))
    table.remove(["a"])
    train(table, lambda: 2 * table.lookup(["a"]))
    table.apply_gradients()
    assert (rows_of(table), table.counts("a")) == ({b"a": [-2]}, 1)


@pytest.mark.parametrize("removed_first", [True, False])
def test_a_save_does_not_bring_a_removed_key_back(removed_first, tmp_path):
    table, resumed = plain_table(1, auto_apply=False), plain_table(1, auto_apply=False)
    resumed.remove(["b"])  # Before the restore, and so before its gradients.
    table.add(["a"])
    train(table, lambda: table.lookup(["a", "b"]))
    table.remove(["a"] * removed_first)
    table.save(tmp_path / "t")
    resumed.restore(tmp_path / "t")
    resumed.remove(["a"] * (not removed_first))
    resumed.apply_gradients()
    assert rows_of(resumed) == {b"b": [-1]}


@pytest.mark.one_store
@pytest.mark.parametrize("restart", [False, True])
def test_another_clients_removal_holds(restart, serve, tmp_path):
    server = serve("--data-dir", tmp_path) if restart else carls.Server()
    trainer, remover = counter(server), counter(server)
    add_one(trainer)
    train(trainer, lambda: -trainer.lookup(["a", "new"]))
    remover.remove(["a"])
    if restart:
        server.end(signal.SIGTERM)
        server.start()
    trainer.flush()
    assert rows_of(remover) == {b"new": [1]}

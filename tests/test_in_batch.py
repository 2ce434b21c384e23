"""The softmax over a batch's own labels."""

import numpy as np
import pytest
import tensorflow as tf
from dense_model import DenseModel, unit
from loss_checks import OPTIMIZERS, twins
from support import assert_close, eager_and_traced, gaussian, names, train, trained_gradient

import carls_ops as carls

LABELS = [b"k1", b"k2", b"", b"k1", b"new", b"k9"]
BY_COUNT = carls.samplers.frequency(power=1)


def masked_losses(twin, vectors_of, inputs, drawn, similarity):
    """Gives each copy of a key a slot, and lets an example's label stand for its other copies."""
    labels = [label for label in LABELS if label]
    negatives = twin.sample_negatives(drawn, sampler=carls.samplers.uniform()).keys if drawn else []
    candidates = np.array([*labels, *np.array(negatives)], object)
    expected = np.exp(
        twin.log_expected_counts(candidates, len(labels), sampler=BY_COUNT), dtype=float
    )
    vectors, inputs = vectors_of(candidates.tolist()), tf.cast(inputs, tf.float64)
    if similarity == "cosine":
        vectors, inputs = unit(vectors), unit(inputs)
    logits = inputs @ tf.transpose(vectors) / 0.5 - np.log(expected + drawn / len(twin))
    losses = []
    for label, own in zip(LABELS, logits, strict=True):
        copies = candidates == label
        whole = tf.reduce_logsumexp(own) - tf.reduce_logsumexp(own[copies])
        losses.append(whole if label else tf.zeros_like(whole))
    return tf.stack(losses)


@eager_and_traced
@pytest.mark.parametrize(("drawn", "similarity"), [(0, "dot"), (40, "cosine")])
def test_a_step_equals_one_with_masks_on_a_dense_variable(wrap, drawn, similarity):
    table, twin = twins(optimizer=OPTIMIZERS["sgd"])
    keys, inputs = [*names(30), b"new"], tf.Variable(gaussian(6, 5, seed=1))
    dense, scale = DenseModel(table, keys), gaussian(5, seed=2)
    with tf.GradientTape() as tape:
        expected = masked_losses(twin, lambda k: dense.lookup(k) * scale, inputs, drawn, similarity)
    to_inputs, to_rows = tape.gradient(expected, [inputs, dense.rows])
    dense.apply(to_rows)

    @wrap
    def step():
        options = {"num_sampled": drawn, "similarity": similarity, "temperature": 0.5}
        with tf.GradientTape() as tape:
            losses = carls.in_batch_softmax_loss(
                table,
                LABELS,
                inputs,
                tower=lambda _, rows: rows * scale,
                reduction="none",
                **options,
            )
        return losses, trained_gradient(table, tape, losses, inputs)

    for found, wanted in zip(step(), (expected, to_inputs), strict=True):
        assert_close(found, wanted)
    assert_close(table.lookup(keys), dense.rows)
    assert (table.counts(keys) - twin.counts(keys)).numpy().tolist() == list(
        map(LABELS.count, keys)
    )


def test_reductions_leave_masked_examples_out():
    table, inputs = twins()[0], gaussian(2, 3, 5)
    each, total, mean = (
        carls.in_batch_softmax_loss(table, np.reshape(LABELS, (2, 3)), inputs, reduction=reduction)
        for reduction in ("none", "sum", "mean")
    )
    assert (each.shape, each[0, 2]) == ((2, 3), 0)
    assert_close([total, mean], [np.sum(each), np.sum(each) / 5])


@pytest.mark.parametrize("labels", [[], [""], ["a"]])
def test_a_batch_with_nothing_to_tell_apart_has_no_loss(labels):
    table, inputs = carls.Table(2), tf.ones([len(labels), 2])
    keys = tf.constant(labels, tf.string)
    assert (
        train(table, lambda: carls.in_batch_softmax_loss(table, keys, inputs, num_sampled=3)) == 0
    )


def test_a_counter_serves_a_tower_that_has_no_rows_and_gets_each_key_once():
    counter, seen = carls.Counter(key_dtype="int64"), []

    def tower(keys):
        seen.append(sorted(keys.numpy()))
        return tf.zeros([len(keys), 3])

    counter.update([9])
    loss = carls.in_batch_softmax_loss(counter, [4, 4, 5], tf.ones([3, 3]), tower=tower)
    shares = np.array([2 / 3, 1 / 2])  # Copies, over the count and one more.
    assert_close(loss, -np.log(shares / shares.sum()) @ [2 / 3, 1 / 3])
    carls.in_batch_softmax_loss(counter, [4], tf.ones([1, 3]), tower=tower, num_sampled=99)
    assert seen == [[4, 5], [4, 5, 9]]
    assert counter.counts([4, 5, 9]).numpy().tolist() == [3, 1, 1]


@pytest.mark.one_store
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: {"items": "movies"}, TypeError, "a Table or a Counter"),
        (lambda: {"items": carls.Counter()}, TypeError, "tower"),
        (lambda: {"positive_keys": [["a", "b"]]}, ValueError, "one label for each"),
        (lambda: {"sampler": BY_COUNT}, ValueError, "num_sampled is 0"),
        (lambda: {"num_sampled": -1}, ValueError, "num_sampled is -1"),
        (lambda: {"tower": lambda keys, rows: rows[:, :1]}, ValueError, r"shape \(1, 1\)"),
        (lambda: {"temperature": 0}, ValueError, "temperature"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    given = {"items": carls.Table(2), "positive_keys": ["a"], "inputs": [[1, 2]]}
    with pytest.raises(error, match=message):
        carls.in_batch_softmax_loss(**given | arguments())

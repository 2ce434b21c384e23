"""Counting keys that have no vectors."""

import collections
import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import eager_and_traced

import carls_ops as carls


@eager_and_traced
def test_it_counts_as_pythons_counter_does(wrap):
    batches = np.random.default_rng(0).zipf(1.5, (5, 20, 3)) - 2
    counter = carls.Counter(key_dtype="int64")
    assert counter.total() == 0
    update = wrap(counter.update)
    for batch in batches:
        update(tf.constant(batch))
    expected = collections.Counter(batches[batches != -1].tolist())
    assert counter.counts(list(expected)).numpy().tolist() == list(expected.values())
    assert (len(counter), round(float(counter.total()))) == (len(expected), expected.total())
    assert counter.most_common(2).counts.numpy().tolist() == [n for _, n in expected.most_common(2)]


def test_rare_keys_wait_and_a_frozen_counter_stands_still():
    counter = carls.Counter(min_count=3)
    counter.update([["a", "b"], ["a"]])
    with counter.table.frozen():
        counter.update(["b"] * 5)
    assert len(counter) == 0
    counter.update(["a"])
    assert counter.counts(["a", "b"]).numpy().tolist() == [3, 0]


def test_counting_inside_a_step_does_not_split_it():
    counter, table = carls.Counter(), carls.Table(2)
    with tf.GradientTape() as tape:
        rows = table.lookup(["a"])
        counter.update(["a"])
    tape.gradient(rows, table.trainable_variables)
    assert counter.counts(["a"]) == table.step == 1


class Counting(keras.Model):
    def __init__(self):
        super().__init__()
        self.counter, self.built = carls.Counter(), True


def checkpoint(model, path):
    tf.train.Checkpoint(other := Counting()).read(tf.train.Checkpoint(model).write(path))
    return other.counter


def weights_file(model, path):
    model.save_weights(f"{path}.weights.h5")
    (other := Counting()).load_weights(f"{path}.weights.h5")
    return other.counter


@pytest.mark.parametrize(
    "copied",
    [
        checkpoint,
        weights_file,
        lambda model, _: pickle.loads(pickle.dumps(model.counter)),
        lambda model, _: copy.deepcopy(model.counter),
    ],
)
@pytest.mark.in_process("a copy of a remote table is tested with the tables")
def test_it_is_saved_with_its_model(tmp_path, copied):
    model = Counting()
    model.counter.update(["a", "a"])
    other = copied(model, str(tmp_path / "saved"))
    other.update(["a"])
    assert (other.counts(["a"]), model.counter.counts(["a"])) == (3, 2)
    assert list(carls.tables(model).values()) == [model.counter.table]


@pytest.mark.one_store
def test_options_for_values_are_refused():
    with pytest.raises(TypeError, match="dim is 4, but a Counter has no values"):
        carls.Counter(dim=4)

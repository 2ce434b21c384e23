"""Rows of 16 bits."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    both_modes,
    gaussian,
    names,
    saved_bytes,
    state_of,
    table_of,
    train,
    unsharded,
)

import carls_ops as carls

both_types = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
SPACING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


def nearest(values, dtype):
    return np.float32(values).astype(tf.as_dtype(dtype).as_numpy_dtype).astype(np.float32)


def every_value(dtype):
    values = (
        np.arange(2**16, dtype=np.uint16).view(tf.as_dtype(dtype).as_numpy_dtype).astype(np.float32)
    )
    # TensorFlow's threads take float32's denormals for zero.
    return np.unique(values[np.isfinite(values) & ((values == 0) | (abs(values) > 1e-35))])


@both_types
def test_assign_rounds_to_the_nearest_and_ties_to_even(instruction_set, dtype):
    exact = every_value(dtype)
    ties = exact[:-1] / 2 + exact[1:] / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    values = values[abs(values) > 1e-35]
    values = values[: len(values) // 131 * 131].reshape(-1, 131)
    table = table_of(values, dtype=dtype)
    assert table.dtype == dtype
    assert np.array_equal(table.lookup(names(len(values))), nearest(values, dtype))


@both_types
@both_modes
@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_losses_and_searches_are_those_of_the_stored_values(dtype, sampler, similarity):
    values, inputs = nearest(gaussian(3000, 21), dtype), tf.constant(gaussian(6, 21, seed=1))
    values[:2] = 0

    def results(table):
        with table.frozen(), tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = table.sampled_softmax_loss(
                names(6), inputs, 50, sampler=sampler, similarity=similarity
            )
        return (
            loss,
            tape.gradient(loss, inputs),
            table.softmax_loss(names(6), inputs, similarity=similarity),
            *table.top_k(inputs, 20, similarity=similarity),
            table.to_tensors()[1],
        )

    for small, full in zip(
        results(table_of(values, dtype=dtype)), results(table_of(values)), strict=True
    ):
        assert np.array_equal(small, full)


@pytest.mark.parametrize(
    ("dtype", "held", "too_large"), [("float16", 65519, 65520), ("bfloat16", 3.39e38, 3.4e38)]
)
def test_a_value_that_the_type_cannot_hold_changes_nothing(dtype, held, too_large):
    table = table_of([[held], [1]], dtype=dtype, optimizer=carls.optimizers.sgd())
    before = state_of(table)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"values reaches.*overflow {dtype}"):
        table.assign(["k1", "new"], [[2], [-too_large]])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"overflow {dtype}"):
        table.restore(table_of([[too_large]], optimizer=carls.optimizers.sgd()).snapshot())
    assert state_of(table) == before
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"overflow {dtype}"):
        train(table, lambda: -held / 1000 * table.lookup(["k0"]))
    assert state_of(table)[:3] == before[:3]  # Other shards take their empty step.
    with pytest.raises(ValueError, match=f"initializer.*overflow {dtype}"):
        carls.Table(1, dtype=dtype, initializer=carls.initializers.constant([too_large]))


@unsharded("a shard has a header of its own")
@both_types
def test_a_row_takes_a_third_of_the_memory_and_half_of_a_save(dtype):
    values = gaussian(5000, 64)
    small = table_of(values, dtype=dtype, optimizer=carls.optimizers.rowwise_adagrad())
    assert small.stats()["bytes"] < 0.34 * table_of(values).stats()["bytes"]
    assert len(saved_bytes(small)) < 5000 * (128 + 4 + 24)


def test_a_16_bit_table_takes_the_changes_of_a_float32_archive(tmp_path):
    source, table, archive = (
        table_of(gaussian(400, 5)),
        carls.Table(5, dtype="float16"),
        carls.Archive(tmp_path),
    )
    for _ in range(3):
        train(source, lambda: source.lookup(names(3)))
        archive.save(source)
        archive.restore(table)
        assert np.array_equal(
            table.lookup(names(400)), nearest(source.lookup(names(400)), "float16")
        )


@pytest.mark.one_store
@both_types
def test_every_way_of_saving_keeps_the_type(dtype, tmp_path):
    table = table_of(gaussian(9, 3), dtype=dtype, initializer=carls.initializers.normal(0.3))
    model = keras.Sequential(
        [keras.Input([], dtype="string"), carls.layers.DynamicEmbedding(table)]
    )
    table.save(tmp_path / "t")
    model.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras").layers[0].table
    for copy in (carls.Table.load(tmp_path / "t"), pickle.loads(pickle.dumps(table)), loaded):
        assert (copy.dtype, state_of(copy)) == (dtype, state_of(table))
    carls.export(model, tmp_path / "served")
    keys = tf.constant(["k1", "unknown", ""])
    served = tf.saved_model.load(tmp_path / "served")
    assert np.array_equal(served.serve(keys), table.lookup(keys, False))


@pytest.mark.one_store
def test_another_type_is_refused():
    with pytest.raises(ValueError, match="dtype is 'int8'"):
        carls.Table(1, dtype="int8")
    with carls.Server() as server:
        place = {"name": "t", "service_address": server.address}
        assert carls.Table(1, dtype=tf.float16, **place).dtype == "float16"
        with pytest.raises(ValueError, match="value_type is FLOAT32, not FLOAT16"):
            carls.Table(1, **place)

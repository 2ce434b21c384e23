import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gaussian, names, plain_table, table_of, train

import carls_ops as carls

REGULARIZED = {
    "l1_regularization_strength": 0.8,
    "l2_regularization_strength": 0.3,
    "l2_shrinkage_regularization_strength": 0.2,
    "beta": 0.7,
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"learning_rate": 0.3, **REGULARIZED},
        {"learning_rate": 0.1, "learning_rate_power": -0.8, "weight_decay": 0.5},
        {"learning_rate": 0.1, "learning_rate_power": 0.0, "initial_accumulator_value": 0.0},
    ],
)
def test_steps_are_those_of_keras(instruction_set, options):
    keys, rows = names(4), keras.Variable(gaussian(4, 19))
    table = table_of(rows.numpy(), optimizer=carls.optimizers.ftrl(**options))
    stock = keras.optimizers.Ftrl(**options)
    for step in range(5):
        gradient = gaussian(4, 19, seed=step + 1)
        train(table, lambda gradient=gradient: gradient * table.lookup(keys))
        stock.apply([tf.constant(gradient)], [rows])
    assert_close(table.lookup(keys), rows.numpy(), 2e-5)
    assert np.array_equal(table.lookup(keys) == 0, rows.numpy() == 0)
    assert table.slot_names == ["accumulator", "linear"]
    for name, expected in zip(table.slot_names, stock.variables[-2:], strict=True):
        assert_close(table.slot(name, keys), expected.numpy(), 2e-5)


def test_slots_start_as_kerass_and_can_be_assigned_and_restored():
    table = plain_table(1, optimizer=carls.optimizers.ftrl(initial_accumulator_value=0.5))
    table.add(["a"])
    table.assign(["b"], [[0]], slots={"accumulator": 2, "linear": -3})
    table.assign(["c"], [[0]], slots={"linear": -4})
    (copy := plain_table(1, optimizer=carls.optimizers.ftrl())).restore(table.snapshot())
    keys = ["a", "b", "c", ""]
    for own in (table, copy):
        assert own.slot("accumulator", keys)[:, 0].numpy().tolist() == [0.5, 2, 0.5, 0]
        assert own.slot("linear", keys)[:, 0].numpy().tolist() == [0, -3, -4, 0]
    assert (table.slot("accumulator", "unknown"), table.slot("linear", "unknown")) == (0.5, 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match='"accumulator" and "linear"'):
        plain_table(1, optimizer=carls.optimizers.adam()).restore(table.snapshot())


@pytest.mark.one_store
@pytest.mark.parametrize("name", ["learning_rate_power", "initial_accumulator_value", *REGULARIZED])
def test_a_value_of_the_wrong_sign_is_refused(name):
    value = 1 if name == "learning_rate_power" else -1
    with pytest.raises(ValueError, match=f"{name} is {value},"):
        carls.optimizers.ftrl(**{name: value})

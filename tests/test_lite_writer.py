"""A light table and a trainer's take the same writes, and share their files."""

import random

import numpy as np
import pytest
import tensorflow as tf
from support import gaussian, rows_of

import carls_lite
import carls_ops as carls
from carls_lite import _filters

pytestmark = pytest.mark.one_store


def plain(result):
    if isinstance(result, tf.RaggedTensor):
        return result.to_list()
    if isinstance(result, tf.Tensor):
        result = result.numpy()
    if isinstance(result, tuple) or getattr(result, "dtype", None) == np.object_:
        return [plain(part) for part in result]
    return result.tolist() if isinstance(result, np.ndarray | np.generic) else result


def random_action(dice, known):
    count = dice.randint(1, 4)
    keys = dice.choices(known, k=count)
    tags = dice.choice(
        [
            dice.choice("xyz"),
            dice.choices("xyz", k=count),
            [dice.choices(["x", "y", "z", ""], k=dice.randint(1, 3)) for _ in keys],
            [dice.sample("xyz", 2)],
        ]
    )
    values = gaussian(count, 3, seed=dice.getrandbits(32))
    counts = dice.choice([None, dice.randrange(9), [dice.randrange(9) for _ in keys]])
    name = dice.choice(list(_filters.KINDS))
    condition = {name: tags if _filters.KINDS[name].has_tags else keys}
    return dice.choice(
        [
            *[("assign", [keys, values], {"counts": counts})] * 3,
            *[("tag", [keys, tags], {})] * 2,
            ("untag", [keys, dice.choice([None, tags])], {}),
            ("remove", [keys[:1]], {}),
            ("tags", [keys], {}),
            ("lookup", [keys, True], {}),
            ("top_k", [values * dice.randrange(2), 4], condition),
            ("neighbors", [keys, 4], condition),
        ]
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "float16", "padding_key": "k3"},
        {"key_dtype": "int64", "dtype": "bfloat16"},
        {"key_dtype": "int64", "padding_key": 0},
    ],
)
def test_random_actions_give_the_same_results_and_the_same_file(tmp_path, options):
    tables = []
    for kind in (carls_lite.Table, carls.Table):
        random.seed(1)  # Each draws its seed from here.
        tables.append(kind(3, name="items", **options))
    dice = random.Random(str(options))
    known = list(range(-1, 12)) if "key_dtype" in options else ["", *map("k{}".format, range(12))]
    for _ in range(300):
        method, arguments, keywords = action = random_action(dice, known)
        found, expected = (getattr(table, method)(*arguments, **keywords) for table in tables)
        assert plain(found) == plain(expected), action
    assert plain(tables[0].to_numpy()) == plain(tables[1].to_tensors())
    for table, name in zip(tables, ("light", "full"), strict=True):
        table.save(tmp_path / name)
    assert (tmp_path / "light").read_bytes() == (tmp_path / "full").read_bytes()


def test_a_light_tables_save_trains_on(tmp_path):
    light = carls_lite.Table(2)
    light.assign(["tea", "jam"], [[1, 1], [2, 2]])
    light.save(tmp_path / "items.carls")
    table = carls.Table.load(tmp_path / "items.carls")
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(table.lookup(["tea"]))
    tape.gradient(loss, table.trainable_variables)
    assert rows_of(table) == {b"tea": pytest.approx([0.9, 0.9]), b"jam": [2, 2]}


def test_a_connected_table_refuses_writes_and_saves_the_servers_rows(tmp_path):
    with carls.Server() as server:
        trainer = carls.Table(1, name="items", service_address=server.address)
        trainer.assign(["tea"], [[3]])
        light = carls_lite.connect(server.address, "items")
        with pytest.raises(carls_lite.Error, match='"items" is read-only'):
            light.remove(["tea"])
        assert plain(light.to_numpy()) == [[b"tea"], [[3]]]
        light.save(tmp_path / "items.carls")
    loaded = carls.Table.load(tmp_path / "items.carls")
    assert (rows_of(loaded), loaded.auto_apply) == ({b"tea": [3]}, True)


def test_python_declares_the_kernels_filters_and_refuses_others():
    assert list(_filters.Filters.__annotations__) == list(_filters.KINDS)
    table = carls.Table(2)
    for search in (table.top_k, table.neighbors):
        with pytest.raises(TypeError, match="unexpected keyword argument 'own'"):
            search([1, 0] if search == table.top_k else "tea", 1, own=None)
    with pytest.raises(TypeError, match="with_tag"):
        carls.layers.TopK(table, 1)(tf.ones([1, 2]), with_tag="hot")

"""A version holds a whole model."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from lite.helpers import flip_a_bit, state_in, wait_until
from lite.object_store import bucket, seaweed  # noqa: F401
from servers import tables_on
from support import gaussian, state_of

import carls_lite
import carls_ops as carls
from carls_ops._publishing.variables import Variables

pytestmark = pytest.mark.one_store
KEYS = tf.constant([[f"k{i * j % 23}" for j in range(3)] for i in range(32)])
LABELS = gaussian(32, 1)
Refused = tf.errors.FailedPreconditionError


def new_model(seed=0, optimizer="adam", units=4):
    keras.utils.set_random_seed(seed)
    keys = keras.Input([3], dtype="string", name="keys")
    rows = [carls.layers.DynamicEmbedding(carls.Table(n), combiner="mean")(keys) for n in (4, 2)]
    hidden = keras.layers.Dense(units)(keras.layers.Concatenate()(rows))
    hidden = keras.layers.Dropout(0.3)(keras.layers.BatchNormalization()(hidden))
    model = keras.Model(keys, keras.layers.Dense(1)(hidden))
    if optimizer:
        model.compile(optimizer, "mse")
    return model


def steps(model, count=2):
    for _ in range(count):
        model.train_on_batch(KEYS, LABELS)
    return model


def whole_state(model):
    variables = [*model.variables, *(model.optimizer.variables if model.compiled else ())]
    tables = [state_of(table) for table in carls.tables(model).values()]
    return [np.asarray(own).tolist() for own in variables], tables


@pytest.mark.parametrize("store", ["local", "sharded"], indirect=True)
@pytest.mark.parametrize("before", [0, 2])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, before):
    carls.Archive(tmp_path).save(model := steps(new_model(), before))
    # The one is built by the restore, and the other has slots that must start anew.
    resumed = steps(new_model(seed=1), 2 - before)
    assert carls.Archive(tmp_path).restore(resumed) == 1
    assert whole_state(steps(resumed)) == whole_state(steps(model))


def test_a_module_resumes_too_and_on_s3(bucket):
    def new_module(seed):
        keras.utils.set_random_seed(seed)
        module = tf.Module()
        module.towers = {"user": new_model(seed, None)}
        module.scale, module.note = tf.Variable(seed + 1.0), tf.Variable(f"seed {seed}")
        module.noise = tf.random.Generator.from_seed(seed)
        module.optimizer = keras.optimizers.Adam()
        return module, [module.scale, *module.towers["user"].trainable_variables]

    def step(module, variables):
        with tf.GradientTape() as tape:
            found = module.scale * module.towers["user"](KEYS, training=True)
            loss = tf.reduce_mean((found - module.noise.normal([32, 1])) ** 2)
        module.optimizer.apply(tape.gradient(loss, variables), variables)
        return float(loss)

    archive, first, second = carls.Archive(bucket.url), new_module(0), new_module(1)
    step(*first)
    archive.save(first[0])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"call its build\(variables\)"):
        archive.restore(second[0])
    second[0].optimizer.build(second[1])
    archive.restore(second[0])
    assert [step(*second) for _ in range(3)] == [step(*first) for _ in range(3)]
    assert second[0].note == "seed 0"


def test_a_version_costs_what_changed_and_a_job_on_the_rows_keeps_the_rest(tmp_path):
    archive, model = carls.Archive(tmp_path, keep=2), steps(new_model())
    archive.save(model, endpoints={"score": model})
    archive.save(model, endpoints={"score": model})
    assert not list(tmp_path.glob("2-*.carls"))
    (light := carls_lite.Archive(tmp_path, keep=1)).restore(
        {"table_1": (rows := carls_lite.Table(4))}
    )
    rows.tag(["k1"], "new")
    light.save({"table_1": rows})
    archive.restore(copy := new_model(1))
    np.testing.assert_array_equal(copy(KEYS), model(KEYS))
    with pytest.raises(Refused, match="has the endpoints 'score', whose weights would no longer"):
        archive.save(copy)
    archive.save(steps(copy), endpoints={})
    archive.save(steps(copy))
    assert len(list(tmp_path.glob("*.zip"))) == 2


def test_without_the_optimizers_state_any_model_of_that_shape_follows(tmp_path):
    archive, model = carls.Archive(tmp_path, optimizer_state=False), steps(new_model())
    archive.save(model)
    with archive.follow(copy := new_model(1, "sgd"), 0.005):
        archive.save(steps(model))
        wait_until(lambda: np.array_equal(copy(KEYS), model(KEYS)))
    assert copy.optimizer.iterations == 0


def test_what_does_not_fit_or_is_damaged_changes_nothing(tmp_path):
    carls.Archive(tmp_path / "whole").save(model := steps(new_model()))
    named = dict(zip(["table_1", "table_2"], carls.tables(model).values(), strict=True))
    carls.Archive(tmp_path / "rows").save(named)
    carls.Archive(tmp_path / "damaged").save(model)
    flip_a_bit(next(tmp_path.glob("damaged/*.zip")))
    for folder, other, error, match in [
        (
            "whole",
            new_model(units=5),
            tf.errors.InvalidArgumentError,
            r"shape \(6, 4\) for .*kernel",
        ),
        ("whole", new_model(optimizer="adamax"), tf.errors.InvalidArgumentError, "same optimizer"),
        ("rows", new_model(), tf.errors.InvalidArgumentError, r"pass carls.tables\(model\)"),
        ("damaged", new_model(), tf.errors.DataLossError, r"\.zip is damaged"),
    ]:
        before = whole_state(other)
        with pytest.raises(error, match=match):
            carls.Archive(tmp_path / folder).restore(other)
        assert whole_state(other) == before
    with pytest.raises(ValueError, match="holds no Table"):
        carls.Archive(tmp_path).save(keras.Sequential())


def test_named_layers_are_not_swapped(tmp_path):
    def with_heads(*names):
        model = new_model()
        return keras.Model(
            model.input, [keras.layers.Dense(1, name=n)(model.output) for n in names]
        )

    carls.Archive(tmp_path).save(with_heads("click", "buy"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="layer 'buy' at another place"):
        carls.Archive(tmp_path).restore(with_heads("buy", "click"))
    assert carls.Archive(tmp_path).restore(with_heads("click", "renamed")) == 1


def test_what_only_an_endpoint_uses_is_restored_or_its_loss_refused(tmp_path):
    def built(seed):
        model, table = new_model(seed), carls.Table(1, name="own")
        rows = carls.layers.DynamicEmbedding(table, combiner="sum")(model.input)
        head = keras.Model(model.input, keras.layers.Dense(1)(model.output) + rows)
        return model, {"head": head}, table

    model, endpoints, table = built(0)
    table.assign(["k0"], [[5]])
    carls.Archive(tmp_path).save(model, endpoints=endpoints)
    (resumed, again, _), archive = built(1), carls.Archive(tmp_path)
    archive.restore(resumed)
    with pytest.raises(Refused, match="'head' has weights that the model lacks"):
        archive.save(resumed, endpoints=again)
    archive.restore(resumed, endpoints=again)
    np.testing.assert_array_equal(again["head"](KEYS), endpoints["head"](KEYS))
    assert archive.save(resumed, endpoints=again) == 2


def test_a_save_beside_fit_is_of_one_instant(tmp_path):
    archive, model = carls.Archive(tmp_path, keep=None), steps(new_model(), 1)
    data = tf.data.Dataset.from_tensors((KEYS, LABELS)).repeat(10**6)
    fit = threading.Thread(target=lambda: model.fit(data, verbose=0, shuffle=False))
    fit.start()
    try:
        for number in range(1, 5):
            wait_until(lambda: model.optimizer.iterations > 10 * number)  # noqa: B023
            archive.save(model)
    finally:
        model.stop_training = True
        fit.join()
    for number in archive.versions():
        archive.restore(model, number)
        assert {int(own.step) for own in carls.tables(model).values()} == {
            int(model.optimizer.iterations)
        }


def test_a_loop_that_trains_during_a_save_has_it_refused(tmp_path, monkeypatch):
    model, read = new_model(), Variables.read
    monkeypatch.setattr(Variables, "read", lambda *given: (read(*given), steps(model, 1))[0])
    with pytest.raises(Refused, match="Another thread has trained the model"):
        carls.Archive(tmp_path).save(model)
    assert carls.Archive(tmp_path).versions() == []


@pytest.mark.parametrize("key_dtype", ["string", "int64"])
def test_a_sharded_table_is_followed_by_its_changes(tmp_path, key_dtype):
    random, archive = np.random.default_rng(0), carls.Archive(tmp_path, keep=3)
    with tables_on("sharded"):
        table = carls.Table(16, key_dtype=key_dtype, max_size=3000)

    def some(count):
        keys = random.integers(4000, size=count)
        return keys if key_dtype == "int64" else keys.astype(str)

    table.add(some(5000))
    archive.save(table)
    opened, patched = carls_lite.open(tmp_path), 0
    for number in range(60):
        for action in random.choice(6, 3):
            keys = some(random.integers(1, 60))
            [
                lambda keys: table.assign(keys, gaussian(len(keys), 16, seed=len(keys)), counts=3),
                table.remove,
                table.add,
                lambda keys: table.tag(keys, f"tag {len(keys) % 3}"),
                table.untag,
                lambda keys: len(keys) < 9 and table.scale_counts(2),
            ][action](keys)
        archive.save(table)
        if number % 20 == 19:
            archive.compact()
        if number % 3:
            view = opened._view
            opened.refresh()
            patched += view is opened._view
            assert sorted(state_in(opened)) == sorted(state_in(carls_lite.open(tmp_path)))
    assert patched > 30

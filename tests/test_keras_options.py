"""What is given to `compile` and `fit` reaches the tables, or is refused."""

import pickle
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_models import DATA, fit, recommender, string_inputs, tables_of, warns_of
from support import assert_close, plain_table, rows_of, run_python, state_of, train

import carls_ops as carls
from carls_ops.layers import DynamicEmbedding, SampledSigmoid, SampledSoftmax, TopK

pytestmark = pytest.mark.one_store
LABELS, WEIGHTS = np.int64([0, 1, 0, 1]), np.float32([1, 2, 3, 4])
SGD = keras.optimizers.SGD


def sgd_tables():
    tables = [carls.Table(2, seed=n, optimizer=carls.optimizers.sgd(1)) for n in (1, 2)]
    tables[1].add(["x", "y", "z"])
    return tables


def rows_in(tables):
    return [table.to_tensors()[1] for table in tables]


def two_heads(weighted=False):
    inputs = {**string_inputs(), "weight": keras.Input([], name="weight")}
    users, items = sgd_tables()
    query = DynamicEmbedding(users, name="users")(inputs["user"])
    weight = inputs["weight"] if weighted else None
    loss = SampledSoftmax(items, 4, name="items")(query, inputs["item"], sample_weight=weight)
    other = keras.layers.Dense(1, kernel_initializer="zeros")(inputs["weight"][:, None])
    return keras.Model(inputs, [keras.layers.Identity(name="other")(other[:, 0]), loss])


@pytest.fixture(scope="module")
def rows_weighted_by_the_layer():
    model = two_heads(weighted=True)
    model.compile(loss=["mse", None])
    fit(model, {**DATA, "weight": WEIGHTS}, y=[WEIGHTS] * 2)
    return rows_in(tables_of(model))


@pytest.mark.parametrize(
    "run",
    [
        lambda model: fit(model, sample_weight=WEIGHTS),
        lambda model: fit(model, y=LABELS, sample_weight=WEIGHTS[:, None]),
        lambda model: fit(model, y=np.arange(4), class_weight=dict(enumerate(WEIGHTS))),
        lambda model: fit(model, tf.data.Dataset.from_tensors((DATA, LABELS, WEIGHTS))),
        lambda model: model.train_on_batch(DATA, sample_weight=WEIGHTS),
    ],
)
def test_the_weights_of_a_batch_act_as_those_given_to_the_layer(run, rows_weighted_by_the_layer):
    run(model := recommender(*sgd_tables(), dense=False))
    for found, wanted in zip(rows_in(tables_of(model)), rows_weighted_by_the_layer, strict=True):
        assert_close(found, wanted)


def test_weights_count_in_evaluation_too():
    model = recommender(*sgd_tables(), optimizer=SGD(0.0))
    weighted = np.mean(WEIGHTS * model(DATA, training=False))
    assert_close(model.evaluate(DATA, sample_weight=WEIGHTS, verbose=0), weighted)
    assert_close(fit(model, validation_data=(DATA, None, WEIGHTS))["val_loss"], [weighted])


def test_weights_that_nothing_could_use_are_refused():
    with pytest.raises(ValueError, match="no y"):
        fit(recommender(), class_weight={0: 1.0})
    (model := two_heads(weighted=True)).compile()
    with pytest.raises(ValueError, match="one or the other"):
        fit(model, {**DATA, "weight": WEIGHTS}, sample_weight=WEIGHTS)
    inputs = string_inputs()
    (model := keras.Model(inputs, 2 * recommender()(inputs))).compile(loss_weights=[0.5])
    with pytest.raises(ValueError, match=r"SampledSoftmax\(\.\.\., loss_weight="):
        fit(model)


@pytest.mark.parametrize("by_name", [False, True])
def test_the_loss_weights_of_compile_reach_a_loss_layer(by_name):
    def moves(weight):
        model = two_heads()
        before = tables_of(model)[1].to_tensors()[1]
        loss, weights = ["mse", None], [1.0, weight]
        if by_name:
            loss, weights = (
                dict(zip(["other", "items"], own, strict=True)) for own in (loss, weights)
            )
        model.compile(loss=loss, loss_weights=weights)
        with warns_of():
            fit(model, {**DATA, "weight": WEIGHTS}, y=[WEIGHTS] * 2)
        return tables_of(model)[1].to_tensors()[1] - before, tables_of(model)[1].step

    assert_close(moves(3.0)[0], 3 * moves(1.0)[0])
    moved, steps = moves(0.0)
    assert not np.any(moved)
    assert steps == 0


@pytest.mark.parametrize("scale", [None, 64.0])
def test_a_loss_weight_scales_the_loss_and_the_step_and_is_saved(scale):
    def run(loss_weight, rate):
        tables = [carls.Table(2, seed=n, optimizer=carls.optimizers.sgd(rate)) for n in (1, 2)]
        tables[1].add(["x", "y", "z"])
        model = recommender(
            *tables, optimizer=SGD(loss_scale_factor=scale), loss_weight=loss_weight
        )
        model = pickle.loads(pickle.dumps(model))
        return fit(model)["loss"][0], [table.to_tensors()[1] for table in tables_of(model)]

    (loss, rows), (weighted_loss, weighted_rows) = run(1, 3), run(3, 1)
    assert_close(weighted_loss, 3 * loss)
    assert_close(weighted_rows, rows)


def test_an_ordinary_run_brings_no_warning(tmp_path):
    with warns_of():
        model = recommender(dense=False, optimizer="adamw", recall_at=[1])
        callbacks = [
            carls.callbacks.EarlyStopping(restore_best_weights=True),
            keras.callbacks.EarlyStopping(),
            carls.callbacks.LearningRateSchedule(tables_of(model)[0], lambda n: 1 / (n + 1)),
            keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        ]
        fit(model, epochs=2, validation_data=(DATA,), callbacks=callbacks)
        model.get_weights()
        model.load_weights(tmp_path / "1.keras")
        recommender(dense=False, optimizer="adamw", recall_at=[1]).load_weights(
            tmp_path / "2.keras"
        )
        keras.models.load_model(tmp_path / "2.keras").evaluate(DATA, verbose=0)


@pytest.mark.parametrize("kind", [keras.callbacks.EarlyStopping, carls.callbacks.EarlyStopping])
def test_a_callback_knows_that_more_recall_is_better(kind):
    stop = kind("val_recall_at_1", patience=9)
    history = fit(recommender(recall_at=[1]), epochs=4, validation_data=(DATA,), callbacks=[stop])
    assert stop.best == max(history["val_recall_at_1"])
    assert stop.monitor_op(1, 0)


def test_a_callback_that_could_not_save_the_rows_is_refused_before_a_step(tmp_path):
    with pytest.raises(ValueError, match=r"legacy \.h5"):
        carls.callbacks.ModelCheckpoint(tmp_path / "m.h5")
    orbax = type("OrbaxCheckpoint", (keras.callbacks.Callback,), {})()
    for callback in (keras.callbacks.ModelCheckpoint(tmp_path / "m.h5"), orbax):
        with pytest.raises(ValueError, match=r"\.keras|ModelCheckpoint"):
            fit(model := recommender(), callbacks=[callback])
        assert tables_of(model)[0].step == 0


def test_a_summary_passes_over_a_servers_disk_error(tmp_path, monkeypatch):
    stats = carls.Table.stats
    monkeypatch.setattr(carls.Table, "stats", lambda self: {**stats(self), "disk_error": "Full."})
    fit(recommender(), callbacks=[carls.callbacks.TableSummary(tmp_path, every=1)])
    assert b"/rows" in next(tmp_path.iterdir()).read_bytes()


class Bare(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = plain_table(1)

    def call(self, keys):
        return self.table.lookup(keys)


@pytest.mark.parametrize("trainable", [True, False])
def test_a_bare_table_trains_if_the_model_that_holds_it_does(trainable):
    keys, inner = keras.Input([], dtype="string"), Bare()
    inner.trainable = trainable
    model = keras.Model(keys, keras.layers.Dense(1, kernel_initializer="ones")(inner(keys)))
    model.compile(SGD(gradient_accumulation_steps=2), "mae")
    fit(model, tf.constant(["a"] * 2), y=np.ones([2, 1]), batch_size=1)
    assert rows_of(inner.table) == ({b"a": [1]} if trainable else {})


class BuildsLate(keras.Model):
    def build(self, _):
        self.embed = DynamicEmbedding(carls.Table(2))
        self.head = SampledSoftmax(carls.Table(2), 4, recall_at=[3])

    def call(self, inputs):
        return self.head(self.embed(inputs["user"]), inputs["item"])


def test_a_call_without_a_training_argument_evaluates():
    model = BuildsLate()
    model.compile()
    with warns_of():
        fit(model)
        logs = model.evaluate(DATA, verbose=0, return_dict=True)
    exact = model.head.table.softmax_loss(DATA["item"], model.embed.table.lookup(DATA["user"]))
    assert logs == {"loss": pytest.approx(float(exact)), "recall_at_3": 1}


def test_two_layers_report_the_same_recall_under_their_own_names():
    inputs, users = string_inputs(), carls.Table(1)
    users.assign(["a", "b", "c"], [[1]] * 3)
    query = DynamicEmbedding(users)(inputs["user"])
    losses = []
    for kind, name, best, cutoffs in [
        (SampledSoftmax, "clicks", "x", [1, 9]),
        (SampledSigmoid, "sales", "y", [1]),
    ]:
        (table := carls.Table(1)).assign([best], [[1]])
        losses.append(kind(table, 4, recall_at=cutoffs, name=name)(query, inputs["item"]))
    both, single = keras.Model(inputs, losses), keras.Model(inputs, losses[1])
    apart = {"clicks_recall_at_1": 0.25, "recall_at_9": 0.25, "sales_recall_at_1": 0.5}
    for model in (both, single):
        model.compile()
    both.optimizer.build(both.trainable_variables)
    loaded = pickle.loads(pickle.dumps(both))
    for model in (both, single, both, loaded):
        logs = model.evaluate(DATA, verbose=0, return_dict=True)
        del logs["loss"]
        assert logs == ({"recall_at_1": 0.5} if model is single else apart)
    assert both.evaluate(DATA, verbose=0)[1:] == [apart[each.name] for each in both.metrics[1:]]


def test_layers_of_one_name_in_two_inner_models_report_apart():
    inputs = string_inputs()
    model = keras.Model(inputs, [recommender(recall_at=[1])(inputs) for _ in range(2)])
    model.compile()
    logs = model.evaluate(DATA, verbose=0, return_dict=True)
    assert set(logs) == {"loss", "items_1_recall_at_1", "items_2_recall_at_1"}


@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 2}, {"run_eagerly": True}], ids=str
)
@pytest.mark.parametrize("scale", [None, 64.0])
def test_another_client_sees_the_last_step_of_fit(options, scale):
    def run(table, reader):
        model = recommender(table, table)
        model.compile(SGD(loss_scale_factor=scale), **options)
        fit(model, batch_size=2)
        after_fit = state_of(reader)
        model.train_on_batch(DATA)
        return after_fit, state_of(reader)

    with carls.Server() as server:
        clients = [carls.Table(2, name="t", seed=1, service_address=server.address) for _ in "ab"]
        states = run(*clients)
    assert [state[-1] for state in states] == [2, 3]
    assert states == run(*[carls.Table(2, seed=1)] * 2)


def test_mirrored_replicas_send_one_step_to_a_server():
    code = """
        import tensorflow as tf
        [cpu] = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        import carls_ops as carls, keras
        with carls.Server() as server:
            for name in ("plain", "scaled"):
                options = {"name": name, "key_dtype": "int64", "service_address": server.address}
                with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
                    table, keys = carls.Table(2, **options), keras.Input([], dtype="int64")
                    rows = carls.layers.DynamicEmbedding(table)(keys)
                    model = keras.Model(keys, carls.layers.SampledSoftmax(table, 4)(rows, keys))
                    sgd = keras.optimizers.SGD()
                    scaled = name == "scaled"
                    model.compile(keras.optimizers.LossScaleOptimizer(sgd) if scaled else sgd)
                model.fit(tf.range(12, dtype=tf.int64), batch_size=4, verbose=0)
                reader = carls.Table(2, **options)
                print(int(reader.step), len(reader))
    """
    assert run_python(code=code).stdout.splitlines() == ["3 12"] * 2


@pytest.fixture
def gpu(monkeypatch):
    """Keras chooses XLA by this list alone."""
    devices = [SimpleNamespace(device_type=kind) for kind in ("CPU", "GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: devices)


@pytest.mark.usefixtures("gpu")
def test_a_gpu_brings_no_xla_to_the_layers():
    def chooses_xla(layer, dtype):
        inner = keras.Sequential([keras.Input([2], dtype=dtype), layer])
        model = keras.Model(inner.inputs[0], inner(inner.inputs[0]))
        model.compile()
        return model.jit_compile

    assert chooses_xla(keras.layers.Dense(1), "float32")
    assert not chooses_xla(TopK(carls.Table(2), 1), "float32")
    assert not chooses_xla(DynamicEmbedding(carls.Table(2)), "string")
    assert not recommender().jit_compile


@pytest.mark.usefixtures("gpu")
def test_a_layer_that_is_made_after_xla_was_chosen_names_the_remedy():
    model = BuildsLate()
    model.compile()
    with pytest.raises(ValueError, match="jit_compile=False"):
        fit(model)


def test_the_scalar_weights_stay_on_the_first_cpu():
    code = """
        import tensorflow as tf
        [cpu] = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        import carls_ops as carls
        with tf.device("/CPU:1"):  # It stands in for a GPU.
            layer = carls.layers.DynamicEmbedding(carls.Table(2))
        weights = [*layer.trainable_weights, *layer.table.trainable_variables]
        print(*(weight.value.device[-5:] for weight in weights))
    """
    assert run_python(code=code).stdout.split() == ["CPU:0", "CPU:0"]


def test_under_another_backend_a_table_trains_and_a_layer_is_refused(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    table = plain_table(1)
    assert isinstance(table.trainable_variables[0], tf.Variable)
    train(table, lambda: table.lookup("a"))
    assert rows_of(table) == {b"a": [-1]}
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        DynamicEmbedding(table)

"""What is special about a table on a server. The other files also run on one."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from servers import add_one, counter, value_of
from support import both_modes, gaussian, names, rows_of, run_python, state_of, train

import carls_ops as carls
from carls_lite import _cli

pytestmark = pytest.mark.one_store


@pytest.fixture
def server():
    with carls.Server() as server:
        yield server


@both_modes
def test_training_equals_a_local_table_bit_for_bit(server, sampler):
    states = []
    for address in ("", server.address):
        table = carls.Table(9, name="t", seed=3, service_address=address)
        for step in range(5):
            keys = tf.strings.as_string(np.random.default_rng(step).integers(60, size=(2, 32)))
            with tf.GradientTape() as tape:
                loss = table.sampled_softmax_loss(
                    keys[0], table.lookup(keys[1]), 9, sampler=sampler
                )
            tape.gradient(loss, table.trainable_variables)
        states.append(state_of(table))
    assert states[0] == states[1]


@pytest.mark.gigabytes(3.5)
def test_a_batch_of_256_mb():
    run_python(code="import test_remote; test_remote.send_a_batch_of_256_mb()")


def send_a_batch_of_256_mb():
    with carls.Server() as server:
        table = carls.Table(
            1024,
            name="t",
            key_dtype="int64",
            service_address=server.address,
            optimizer=carls.optimizers.sgd(1),
        )
        keys, values = np.arange(65536), gaussian(65536, 1024)
        table.assign(keys, values)
        train(table, lambda: table.lookup(keys))
        np.testing.assert_array_equal(table.lookup(keys), values - 1)
        table.restore(table.snapshot())
        np.testing.assert_array_equal(table.to_tensors()[1], values - 1)


def test_a_waiting_step_belongs_to_its_client(server):
    first, second = counter(server), counter(server)
    add_one(first, flush=False)
    second.flush()
    assert len(second) == 0
    first.flush()
    assert value_of(second) == 1


def test_a_dropped_table_sends_its_waiting_step(server):
    add_one(counter(server), flush=False)
    gc.collect()
    assert value_of(counter(server)) == 1


def test_a_client_must_describe_the_existing_table(server):
    place = {"name": "t", "service_address": server.address}
    first = carls.Table(4, seed=7, **place)
    assert carls.Table(4, **place).config == first.config
    with pytest.raises(
        ValueError, match=rf'"t" at {server.address} .* embedding_dimension is 5, not 4'
    ):
        carls.Table(5, **place)
    with pytest.raises(ValueError, match="seed is 8, not 7"):
        carls.Table(4, seed=8, **place)
    with pytest.raises(ValueError, match=r"sgd.*not.*adagrad"):
        carls.Table(4, optimizer=carls.optimizers.sgd(), **place)
    config = first.config
    config.candidate_sampler_config.CopyFrom(carls.samplers.uniform())
    assert carls.Table.from_proto(config, **place).config == config

    first.restore(carls.Table(4, seed=9).snapshot())
    for seed in (None, 7, 9):
        assert carls.Table(4, seed=seed, **place).config.seed == 9


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"name": None}, ValueError, "name is None"),
        ({"name": "n" * 2000}, tf.errors.InvalidArgumentError, "name is 2000"),
        *(
            ({"service_address": bad}, ValueError, "service_address is .* must be HOST:PORT")
            for bad in [
                "localhost",
                ":80",
                "a:0",
                "a:65536",
                "a:+1",
                "::1:80",
                "a b:1",
                "dns://a:1",
            ]
        ),
        ({"service_address": 7000}, TypeError, "service_address is 7000"),
        ({"timeout_ms": 0.5}, TypeError, "timeout_ms is 0.5"),
        ({"credentials": "secret"}, TypeError, "credentials is a str,"),
    ],
)
def test_bad_arguments(server, options, error, text):
    with pytest.raises(error, match=text):
        carls.Table(2, **{"name": "t", "service_address": server.address, **options})


def test_copies_are_local_and_contact_no_server(tmp_path):
    with carls.Server() as server:
        table = counter(server)
        add_one(table)
        model = keras.Sequential(
            [keras.Input([], dtype="string"), carls.layers.DynamicEmbedding(table)]
        )
        model.save(tmp_path / "m.keras")
        table.save(tmp_path / "t.carls")
        pickled, twin = pickle.dumps(table), copy.deepcopy(table)
        checkpoint = tf.train.Checkpoint(table=table).save(tmp_path / "c")
    restored = carls.Table(1, optimizer=carls.optimizers.sgd())
    tf.train.Checkpoint(table=restored).restore(checkpoint).assert_consumed()
    loaded = keras.models.load_model(tmp_path / "m.keras").layers[0].table
    for local in (
        twin,
        pickle.loads(pickled),
        carls.Table.load(tmp_path / "t.carls"),
        loaded,
        restored,
    ):
        assert rows_of(local) == {b"a": [1]}


def test_a_local_checkpoint_overwrites_the_table_for_all_clients(server, tmp_path):
    local, first, second = (
        carls.Table(1, optimizer=carls.optimizers.sgd()),
        counter(server),
        counter(server),
    )
    local.assign(["b"], [[5]])
    add_one(first)
    path = tf.train.Checkpoint(table=local).save(tmp_path / "c")
    tf.train.Checkpoint(table=first).restore(path).assert_consumed()
    assert rows_of(second) == {b"b": [5]}


@pytest.mark.parametrize("through_keras", [False, True])
def test_a_saved_model_keeps_the_address_and_no_rows(tmp_path, through_keras):
    with carls.Server() as server:
        table = counter(server)
        table.assign(["a", "only in the table"], [[1], [2]])
        if through_keras:
            model = keras.Sequential(
                [keras.Input([], dtype="string"), carls.layers.DynamicEmbedding(table)]
            )
            model(tf.constant(["a"]))
            model.export(tmp_path, verbose=False)
        else:
            module = tf.Module()
            module.table = table
            module.serve = tf.function(
                lambda keys: table.lookup(keys, False), [tf.TensorSpec([None], tf.string)]
            )
            tf.saved_model.save(module, tmp_path)
        assert not any(
            b"only in" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()
        )
        add_one(table)
        assert tf.saved_model.load(tmp_path).serve(["a"]) == [[2]]
        assert value_of(table) == 2

    loaded = tf.saved_model.load(tmp_path)  # With no server.
    with carls.Server(port=server.port) as empty:
        with pytest.raises(tf.errors.FailedPreconditionError, match='no table "t"'):
            loaded.serve(["a"])
        carls.Table(3, name="t", service_address=empty.address)
        with pytest.raises(tf.errors.FailedPreconditionError, match="has dim 3"):
            loaded.serve(["a"])


def test_max_memory_refuses_growth_and_lets_the_rest_go_on():
    with carls.Server(max_memory="1MB") as server:
        table = carls.Table(100, name="t", service_address=server.address)
        table.add(names(1000))
        before = state_of(table)
        big = carls.Table(100)
        big.add(names(2000))
        for grow in (
            lambda: table.add(names(2000)),
            lambda: table.assign(names(2000), np.ones((2000, 100))),
            lambda: table.add([b"k" * 60_000 + key for key in names(3)]),
            lambda: (train(table, lambda: table.lookup(names(2000))), table.flush()),
            lambda: table.restore(big.snapshot()),
            lambda: [counter(server, name.decode()) for name in names(20)],
        ):
            with pytest.raises(tf.errors.ResourceExhaustedError, match="--max-memory is 1000000"):
                grow()
            assert state_of(table) == before
        train(table, lambda: table.lookup(names(1000)))
        assert table.top_k(np.ones(100), 3).keys.shape == [3]
        table.remove(names(500))
        table.add(names(1500)[1000:])
        assert (len(table), int(table.step)) == (1000, 1)


def test_inspect_lists_the_tables(server, capsys):
    add_one(counter(server, "first"))
    carls.Table(3, name="second", service_address=server.address).add(names(7))
    assert _cli.main(["inspect", server.address]) == 0
    output = capsys.readouterr().out
    assert output.startswith(f"{server.address}: 2 tables\ntable: 'first'\nrows: 1\n")
    assert all(
        part in output for part in ["step: 1", "'second'\nrows: 7", "embedding_dimension: 3"]
    )


class TestNames:
    config = carls.DynamicEmbeddingConfig(embedding_dimension=2)

    def test_a_table_is_its_address_and_name(self, server, tmp_path):
        carls.add_to_collection("t", self.config)
        carls.dynamic_embedding_update(["far"], [[1, 2]], self.config, "t", server.address)
        assert [name for name, _ in carls.get_all_collection()] == ["t"]
        carls.dynamic_embedding_update(["near"], [[3, 4]], self.config, "t")
        carls.dynamic_embedding_lookup(["x"], self.config, "local alone")
        (path,) = carls.save_knowledge_bank(tmp_path, server.address)
        assert carls.top_k([1, 1], 2, self.config, "t").keys.numpy().tolist() == [b"near", b""]
        carls.restore_knowledge_bank(self.config, "t", path)
        assert rows_of(carls.get_table("t", self.config)) == {b"far": [1, 2]}

    def test_a_new_server_on_an_old_address_starts_empty_once_the_names_are_cleared(self):
        helper = carls.KbsServerHelper(carls.KnowledgeBankServiceOptions(True, -1, 10))
        address = f"localhost:{helper.port()}"
        carls.dynamic_embedding_lookup(["a"], self.config, "t", address)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(helper.WaitForTermination)
            assert not waiting.done()
            helper.Terminate()
        again = carls.KbsServerHelper(carls.KnowledgeBankServiceOptions(True, helper.port(), 1))
        assert again.address() == helper.address()
        with pytest.raises(tf.errors.FailedPreconditionError):
            carls.dynamic_embedding_lookup(["a"], self.config, "t", address)
        carls.clear_all_collection()
        assert len(carls.get_table("t", self.config, address)) == 0

    def test_the_helper_serves_this_machine_alone(self):
        with pytest.raises(ValueError, match="run_locally is False"):
            carls.KbsServerHelper(carls.KnowledgeBankServiceOptions(False, -1, 1))

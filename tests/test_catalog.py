"""Finding, filling and dropping a server's tables."""

import grpc
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from servers import add_one, counter, value_of
from support import state_of, table_of, train

import carls_ops as carls
from carls_lite import _cli

pytestmark = pytest.mark.one_store


def test_connect_takes_the_servers_options_and_never_creates():
    with carls.Server() as server:
        trainer = counter(server, "items", min_count=2, dtype="float16")
        reader = carls.Table.connect(server.address, "items")
        assert reader.config == trainer.config
        add_one(reader)
        add_one(reader)
        assert value_of(trainer) == 1
        for _ in range(2):
            with pytest.raises(tf.errors.NotFoundError, match=r'no table "item". It has "items"\.'):
                carls.Table.connect(server.address, "item")
        assert "rows=1," in repr(reader)
    assert repr(reader) == "<carls_ops.Table 'items', dim=1, key_dtype='string'>"


def test_load_takes_another_optimizer_name_or_place(tmp_path):
    table = table_of([[1, 2]], name="saved")
    train(table, lambda: table.lookup(["k0"]))
    table.save(path := tmp_path / "table.carls")
    assert state_of(carls.Table.load(path, optimizer=carls.optimizers.adagrad())) == state_of(table)
    other = carls.Table.load(path, optimizer=carls.optimizers.adam(0.5), name="new")
    assert state_of(other) == (*state_of(table)[:3], 0)
    assert (other.name, other.slot_names, float(other.learning_rate)) == ("new", ["m", "v"], 0.5)
    with carls.Server() as server:
        for _ in range(2):
            carls.Table.load(path, service_address=server.address).add(["more"])
        assert len(carls.Table.connect(server.address, "saved")) == 2
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(tf.errors.DataLossError):
            carls.Table.load(path, service_address=server.address, name="cut")
        with pytest.raises(tf.errors.NotFoundError):
            carls.Table.connect(server.address, "cut")


def test_a_drop_frees_the_name_and_the_memory(capsys):
    with carls.Server(max_memory="3MB") as server:
        for _ in range(3):
            table = table_of(tf.ones([2000, 128]), name="t", service_address=server.address)
            assert _cli.main(["drop", server.address, "t"]) == 0
        with pytest.raises(tf.errors.FailedPreconditionError, match="it was dropped"):
            table.add(["a"])
        assert _cli.main(["drop", server.address, "t"]) == 1
        assert 'no table "t". It has none' in capsys.readouterr().err


def test_reflection_describes_the_service():
    options = [("grpc.enable_http_proxy", 0)]
    with carls.Server() as server, grpc.insecure_channel(server.address, options) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert list(database.get_services()) == ["carls.service.Tables", "grpc.health.v1.Health"]
        service = descriptor_pool.DescriptorPool(database).FindServiceByName("carls.service.Tables")
        assert "queries" in service.methods_by_name["Search"].input_type.fields_by_name
        with pytest.raises(KeyError):
            database.FindFileContainingSymbol("carls.Nothing")

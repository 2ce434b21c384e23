"""A server of an older release gets no call that it would misread, and loses none of its saves."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tensorflow as tf
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig
from released_files import new_table
from support import ROOT, gaussian, rows_of, table_of
from test_saving import join_records, split_records

import carls_lite
import carls_ops as carls

pytestmark = pytest.mark.one_store
FIXTURES = ROOT / "tests/fixtures"


def test_an_older_server_is_refused_before_anything_is_made_on_it():
    asked = []

    class KnowsNoMethod(grpc.GenericRpcHandler):
        def service(self, call):
            asked.append(call.method.rpartition("/")[2])

    server = grpc.server(ThreadPoolExecutor(1), [KnowsNoMethod()])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with pytest.raises(tf.errors.UnimplementedError, match=r"older release.*Upgrade"):
            carls.Table(2, name="t", dtype="float16", service_address=address)
    finally:
        server.stop(None).wait()
    assert asked == ["Greet"]


def test_a_float16_table_that_an_older_server_kept_as_float32_is_served(tmp_path):
    """It kept the config as it came, with a field that it did not know."""
    data = shutil.copytree(FIXTURES / "releases/dc93fce/data_directory", tmp_path / "data")
    keys = carls.Table.load(path := data / "drinks.carls").to_tensors()[0]
    records = split_records(path.read_bytes())
    records[1] += DynamicEmbeddingConfig(value_type="FLOAT16").SerializeToString()
    path.write_bytes(join_records(records))
    for more in range(2):
        with carls.Server(data_dir=data) as server:
            table = new_table(dtype="float16", service_address=server.address)
            assert len(table) == len(keys) + more
            table.add(["new"])


@pytest.mark.parametrize("rows", [1, 500], ids=["whole entries", "entries of changes"])
@pytest.mark.parametrize("has_mark", [True, False])
def test_a_log_is_refused_once_another_server_has_saved_its_table(tmp_path, rows, has_mark):
    """An older server reads no log, and its saves have no mark, as those of `Table.save`."""
    live, crashed = tmp_path / "live", tmp_path / "crashed"
    table_of(gaussian(rows, 2), name="t").save(live / "t.carls")
    for _ in range(1 + has_mark):
        with carls.Server(data_dir=live) as server:
            carls.Table.connect(server.address, "t").assign(["k0"], [[7, 7]])
            shutil.rmtree(crashed, ignore_errors=True)
            shutil.copytree(live, crashed)
    with carls.Server(data_dir=shutil.copytree(crashed, tmp_path / "untouched")) as server:
        assert carls_lite.connect(server.address, "t")["k0"].tolist() == [7, 7]

    (later := table_of(gaussian(rows, 2, seed=1), name="t")).save(crashed / "t.carls")
    with pytest.raises(tf.errors.DataLossError, match=r"does not follow.*remove the \*\.log files"):
        carls.Server(data_dir=crashed)
    next(crashed.glob("*.log")).unlink()
    with carls.Server(data_dir=crashed) as server:
        assert rows_of(carls.Table.connect(server.address, "t")) == rows_of(later)

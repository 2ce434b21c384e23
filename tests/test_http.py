"""A server's HTTP beside its trainers. tests/lite has the rest."""

import numpy as np
import pytest
import tensorflow as tf
from lite.helpers import ask, metrics
from servers import wait_until
from support import table_of

import carls_ops as carls

pytestmark = pytest.mark.one_store


def test_metrics_count_writes_and_errors(tmp_path):
    with carls.Server(http_port=0, data_dir=tmp_path, sync_every=0) as server:
        assert ("carls_last_durable_write_age_seconds",) not in metrics(server)
        table = table_of([[1, 0]], name="t", service_address=server.address)
        with pytest.raises(tf.errors.InvalidArgumentError):
            table.top_k([np.nan, 0], 1)
        assert ask(server, "/v1/tables/t/top_k", {"inputs": [1, 0], "k": 1})[1]["keys"] == ["k0"]
        found = metrics(server)
        assert found["carls_table_bytes", "t"] == table.stats()["bytes"]
        assert found["carls_grpc_calls_total", "INVALID_ARGUMENT", "Search"] == 1
        assert found["carls_grpc_call_seconds_bucket", "+Inf", "Assign"] == 1
        age = ("carls_last_durable_write_age_seconds",)
        assert 0 < found[age] < metrics(server)[age]


def test_a_server_that_cannot_start_raises_tensorflows_errors(tmp_path):
    with carls.Server(http_port=0) as server, pytest.raises(tf.errors.UnavailableError):
        carls.Server(http_port=int(server.http_url.split(":")[-1]))
    (tmp_path / "version-9.json").write_text("{")
    with pytest.raises(tf.errors.DataLossError, match="version-9"):
        carls.Server(follow=tmp_path)


def test_a_trainer_reads_a_follower_but_cannot_write_to_it(tmp_path):
    archive, table = (
        carls.Archive(tmp_path / "archive"),
        table_of([[1, 0], [2, 0]], ["tea", "jam"], name="t"),
    )
    archive.save(table)
    with carls.Server(follow=tmp_path / "archive") as server:
        reader = carls.Table.connect(server.address, "t")
        table.scale_counts(0.5)
        table.remove(["tea"])
        archive.save(table)
        wait_until(lambda: len(reader) == 1)
        assert reader.config == table.config
        for refused in [
            lambda: reader.add(["oil"]),
            lambda: reader.slot("accumulator", ["jam"]),
            lambda: carls.Table(2, name="new", service_address=server.address),
        ]:
            with pytest.raises(tf.errors.FailedPreconditionError, match="follows an archive"):
                refused()
        reader.save(tmp_path / "copy")
        assert carls.Table.load(tmp_path / "copy")["jam"].numpy().tolist() == [2, 0]

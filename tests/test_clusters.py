"""Tables under tf.distribute's strategies, with real processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from cluster_jobs import whole_state
from servers import free_address
from support import ROOT, run_python

import carls_ops as carls

pytestmark = pytest.mark.one_store


def run_job(*arguments, **environment):
    options = {"env": {**os.environ, **environment}} if environment else {}
    result = run_python(ROOT / "tests/cluster_jobs.py", *arguments, **options)
    assert result.stdout.endswith("done\n")


@pytest.mark.gigabytes(4)
def test_a_job_outlives_a_worker_and_resumes_after_losing_a_ps(tmp_path):
    run_job("parameter_servers", tmp_path)
    run_job("resumed_on_three_shards", tmp_path)
    local = carls.Table(4)
    tf.train.Checkpoint(table=local).read(str(tmp_path / "checkpoint")).assert_consumed()
    for table in (local, carls.Table.load(tmp_path / "table.carls")):
        assert repr(whole_state(table)) == (tmp_path / "state.txt").read_text()
    shards_in = [
        file.read_bytes().count(b"CARLS table") for file in tmp_path.glob("checkpoint.data-*")
    ]
    assert sorted(filter(None, shards_in)) == [1, 1]


def test_mirrored_replicas_make_one_step():
    run_job("mirrored")


def test_mirrored_workers_make_one_step_on_a_server():
    workers = f"{free_address()},{free_address()}"
    with carls.Server() as server, ThreadPoolExecutor(2) as pool:
        list(
            pool.map(lambda index: run_job("multi_worker", server.address, workers, index), [0, 1])
        )


def test_the_ops_stay_on_the_host_beside_another_device():
    run_job("beside_another_device", TF_XLA_FLAGS="--tf_xla_enable_xla_devices")

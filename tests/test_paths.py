"""Where a save goes: links, other file systems, and places that cannot take one."""

import os
import stat

import numpy as np
import pytest
import tensorflow as tf
from servers import tables_on
from support import gaussian, rows_of, run_python, table_of

import carls_ops as carls


@pytest.mark.parametrize("exists", [True, False])
def test_a_save_onto_a_link_replaces_its_target(exists, tmp_path):
    (tmp_path / "disk").mkdir()
    target, link = tmp_path / "disk/t.carls", tmp_path / "latest"
    link.symlink_to("disk/t.carls")
    if exists:
        table_of([[0]]).save(target)
    table = table_of([[1], [2]])
    table.save(link)
    assert link.is_symlink()
    assert sorted(os.listdir(tmp_path)) == ["disk", "latest"]
    assert len(os.listdir(target.parent)) == 1 + len(table.stats().get("shard_rows", []))
    assert rows_of(carls.Table.load(target)) == rows_of(carls.Table.load(link)) == rows_of(table)


@pytest.mark.one_store
def test_vectors_saved_onto_a_link_replace_its_target(tmp_path):
    (tmp_path / "link").symlink_to("vectors")
    table_of([[1]]).save_word2vec(tmp_path / "link")
    assert (tmp_path / "vectors").read_text() == "1 1\nk0 1\n"


def test_a_place_that_is_no_file_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    os.mkdir("folder")
    os.symlink("loop", "loop")
    table = table_of([[1]])
    for path in ("pipe", "folder", "folder/", "missing/", "loop", tf.constant("")):
        with pytest.raises(tf.errors.OpError, match="a file"):
            table.save(path)
    assert sorted(map(str, tmp_path.rglob("*"))) == [
        str(tmp_path / name) for name in ("folder", "loop", "pipe")
    ]
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)


@pytest.mark.parametrize("path", ["ram://{}", "ram://{}/inside"])
def test_a_second_save_to_one_path_in_memory_replaces_the_first(path, store):
    path = path.format(f"twice-{store}-{len(path)}")
    for value in (1, 2):
        table_of([[value]]).save(path)
        assert rows_of(carls.Table.load(path)) == {b"k0": [value]}


def test_a_table_of_many_pages_loads_from_another_file_system(store):
    table = table_of(gaussian(30_000, 64), max_size=10**6)
    table.save(path := f"ram://pages/{store}")
    loaded = carls.Table.load(path)
    assert np.all(loaded.snapshot().parts == table.snapshot().parts)
    tf.io.gfile.rmtree("ram://pages")


@pytest.mark.one_store
def test_a_sharded_save_in_a_data_directory_is_served(tmp_path):
    with tables_on("sharded"):
        saved = table_of(gaussian(9, 2), name="t")
    saved.save(tmp_path / "t.carls")
    with carls.Server(data_dir=f"file://{tmp_path}") as server:
        assert rows_of(carls.Table(2, name="t", service_address=server.address)) == rows_of(saved)


@pytest.mark.one_store
def test_saves_work_under_op_determinism_and_get_new_names(tmp_path):
    code = """
        import sys, tensorflow as tf, carls_ops as carls
        from servers import tables_on
        from support import rows_of, table_of
        tf.config.experimental.enable_op_determinism()
        with tables_on("sharded"):
            table = table_of([[1], [2]])
            carls.get_table("named", table.config)
        table.save(sys.argv[1] + "/t")
        assert rows_of(carls.Table.load(sys.argv[1] + "/t")) == rows_of(table)
        save = tf.function(lambda: carls.save_knowledge_bank(sys.argv[1]))
        assert save()[0] != save()[0]
        """
    run_python(tmp_path, code=code)

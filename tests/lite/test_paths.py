"""Where files go: links, and `file://HOST/PATH`, which means `/PATH`."""

import os

import pytest

import carls_lite
from carls_lite import Archive, Table, _cli
from carls_lite._server import Server

from .helpers import rows_in, table_of

pytestmark = pytest.mark.one_store


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("working"))
    yield
    assert not os.listdir()


@pytest.mark.parametrize("host", ["", "localhost"])
def test_files_land_where_the_url_says_and_are_read_from_there(tmp_path, host):
    url, table = f"file://{host}{tmp_path}", table_of([[1], [2]], name="t")
    table.save(f"{url}/data/t.carls")
    Archive(f"{url}/archive").save(table)
    assert sorted(os.listdir(tmp_path)) == ["archive", "data"]
    Archive(f"{url}/archive").restore(restored := Table(1))
    assert rows_in(restored) == rows_in(table)
    for name in ("archive", "data/t.carls"):
        assert len(carls_lite.open(f"{url}/{name}")) == 2
        assert _cli.main(["inspect", f"{url}/{name}"]) == 0
    for options in ({"data_dir": f"{url}/data"}, {"follow": f"{url}/archive"}):
        with Server(**options) as server:
            assert len(carls_lite.connect(server.address, "t")) == 2


def test_a_url_with_no_path_is_refused():
    with pytest.raises(ValueError, match="'file://archive' names a host but no path"):
        Archive("file://archive")


@pytest.mark.parametrize("url", ["gs://bucket/tables", "ram://tables"])
def test_a_data_directory_in_another_file_system_is_refused(url):
    with pytest.raises(ValueError, match=f"data_dir is '{url}'"):
        Server(data_dir=url)


@pytest.mark.parametrize("exists", [True, False])
def test_a_save_onto_a_link_replaces_its_target(exists, tmp_path):
    (link := tmp_path / "latest").symlink_to("t.carls")
    if exists:
        table_of([[0]]).save(tmp_path / "t.carls")
    table_of([[1]]).save(link)
    assert link.is_symlink()
    assert rows_in(carls_lite.open(tmp_path / "t.carls")) == {b"k0": [1]}

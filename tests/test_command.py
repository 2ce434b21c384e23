"""What the command `carls-ops` does with TensorFlow. tests/lite has the rest."""

import os

import pytest
from support import ROOT, rows_of, run_python, table_of

import carls_ops as carls
from carls_lite import _cli

pytestmark = pytest.mark.one_store


def test_it_tells_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        _cli.main(["--version"])
    name, version = capsys.readouterr().out.split()
    assert f'name = "{name}"\nversion = "{version}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("optimizer_state", [True, False])
def test_convert_reads_an_archives_latest_version(tmp_path, capsys, optimizer_state):
    archive = carls.Archive(tmp_path / "archive", optimizer_state=optimizer_state)
    archive.save({"items": (items := table_of([[1, 2]] * 500))})
    items.remove(["k0"])
    archive.save(items)
    arguments = ["convert", str(tmp_path / "archive"), str(tmp_path / "out.parquet")]
    assert _cli.main(arguments) == 0
    assert rows_of(carls.Table.load_parquet(tmp_path / "out.parquet")) == rows_of(items)
    archive.save({"users": table_of([[3, 4]])})
    for more in ([], ["--table", "user"]):
        assert _cli.main([*arguments, *more]) == 1
        assert "has 'items', 'users'" in capsys.readouterr().err
    assert _cli.main([*arguments, "--table", "users"]) == 0
    assert rows_of(carls.Table.load_parquet(tmp_path / "out.parquet")) == {b"k0": [3, 4]}


def test_it_shows_none_of_tensorflows_notices(tmp_path):
    (tmp_path / "a.txt").write_text("tea 1 0\n")
    environment = {name: os.environ[name] for name in os.environ.keys() - {"TF_CPP_MIN_LOG_LEVEL"}}
    arguments = "-m", "carls_ops", "convert", tmp_path / "a.txt", tmp_path / "a.carls"
    assert run_python(*arguments, env=environment).stderr == ""

"""The command `carls-ops` takes no option in silence, and none that it must guess."""

import sys

import pytest

from carls_lite import Archive, _cli

from .helpers import table_of

pytestmark = pytest.mark.one_store


@pytest.mark.parametrize(
    "options", [[], ["--in-memory", "--data-dir", "d"], ["--in-memory", "--follow", "a"]]
)
def test_serve_must_be_told_what_becomes_of_its_tables(capsys, options):
    assert _cli.main(["serve", *options]) == 1
    assert "exactly one of --data-dir DIR" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "serve --follow a --follow b",
        "serve --data-dir a --data-dir=b",
        "neighbors place key --table a --table b",
        "convert source target --table a --table b",
    ],
)
def test_a_repeated_option_is_refused(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(line.split())
    assert "got 'a' and 'b', but takes one value" in capsys.readouterr().err


def test_a_repeat_that_contradicts_nothing_is_taken():
    line = "serve --port 7000 --port 7000 --follow a --follow a"
    options = _cli._parser().parse_args(line.split())
    assert (options.port, options.follow) == (7000, "a")


def test_neighbors_reads_an_archive_and_a_server(tmp_path, capsys, command_server):
    Archive(tmp_path).save(table_of([[1, 0], [0, 1], [1, 1]], name="t"))
    for place in (str(tmp_path), command_server("--follow", tmp_path).address):
        assert _cli.main(["neighbors", place, "k0", "-k", "1"]) == 0
        assert capsys.readouterr().out == "k2\t0.707107\n"


def test_convert_says_what_to_install_where_tensorflow_is_absent(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert _cli.main(["convert", "items.carls", "items.parquet"]) == 1
    assert "convert needs TensorFlow. Install carls-ops" in capsys.readouterr().err

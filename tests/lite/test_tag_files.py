"""Tags that another job keeps in a file."""

import numpy as np
import pytest

import carls_lite
from carls_lite import Archive, Table, _cli
from carls_lite._following import tag_file, tag_reader
from carls_lite._server import Server

from .helpers import (
    ask,
    gaussian,
    metrics,
    replace_file,
    state_in,
    table_of,
    version_of,
    wait_until,
)

pytestmark = pytest.mark.one_store
CLEAN = 'key,tag\n007,in stock\ncafé,in stock\n007,"de, at"\n'
EXPECTED = {b"007": [b"de, at", b"in stock"], "café".encode(): [b"in stock"]}


def tags_in(path, padding=b""):
    return {key: tags for key, _, _, tags in state_in(tag_reader.read(str(path), padding))}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-8-sig") * 2,
        "KEY\tTag\r\n007\tin stock\r\ncafé\tin stock\r\n007\tde, at".encode("utf-16"),
        "sep=;\nStock\n\ntag;n;key;\nin stock;1;007;\n;;;\nin stock;2;café\nde, at;;007".encode(),
        f'key , tag\n007, in stock \n{CLEAN}007, "de, at"\nnone,\nTotal\n'.encode(),
    ],
)
def test_a_file_as_people_export_it_reads_like_a_clean_one(tmp_path, data):
    (tmp_path / "tags.csv").write_bytes(data)
    assert tags_in(tmp_path / "tags.csv") == EXPECTED


def test_integer_keys_may_be_written_as_floats(tmp_path):
    (tmp_path / "tags.csv").write_text(f"key,tag\n17850.0,a\n007,a\n{2**64 - 2},b\n-1,c\n")
    assert tags_in(tmp_path / "tags.csv", 0) == {17850: [b"a"], 7: [b"a"], -2: [b"b"], -1: [b"c"]}


def test_parquet(tmp_path):
    arrow, parquet = (pytest.importorskip(name) for name in ("pyarrow", "pyarrow.parquet"))
    for keys, tags in [([7.0, None, 8.0], ["a", "a", None]), ([7, 8], [["a"], []])]:
        parquet.write_table(arrow.table({"Tag": tags, "key": keys}), tmp_path / "t.parquet")
        assert tags_in(tmp_path / "t.parquet", -1) == {7: [b"a"]}
        assert tags_in(tmp_path / "t.parquet") == {b"7": [b"a"]}


@pytest.mark.parametrize(
    ("data", "match"),
    [
        (b"", "needs a line that names key and tag"),
        (b"sku,tag\n7,a\n", "it starts with 'sku,tag"),
        (b"key,tag,tag\n7,a,b\n", "key and tag once each"),
        (b"key,tag\n7,a\n8,a,b\n", "line 3 has 3 cells"),
        (b"key,tag\n1.23457E+12,a\n", r"row 2 has the key '1.23457E\+12'"),
        (b"key;tag\n12.000;a\n", "row 2 has the key '12.000'"),
        (b"key;tag\n7,a\n", "line 2 is the one cell '7,a'"),
        (b'key,tag\n"7,a"\n', "line 2 is the one cell '7,a'"),
        (b"key,tag\n7,caf\xe9\n", "can't decode byte 0xe9"),
        (b'key,tag\n7,"cut sho', "unexpected end of data"),
    ],
)
def test_a_server_does_not_start_on_a_bad_file(tmp_path, data, match):
    Archive(tmp_path / "a").save(Table(2, name="t", key_dtype="int64"))
    (tmp_path / "tags.csv").write_bytes(data)
    with pytest.raises(ValueError, match=f"tags.csv cannot be read: .*{match}"):
        Server(follow=tmp_path / "a", tags={"t": tmp_path / "tags.csv"})


def test_mistakes_in_the_option_are_named(tmp_path, capsys):
    Archive(tmp_path / "a").save(Table(2, name="t"))
    with pytest.raises(ValueError, match=r"tag file for the table 'items', but version 1 .* 't'"):
        Server(follow=tmp_path / "a", tags={"items": tmp_path / "tags.csv"})
    with pytest.raises(OSError, match=r"tags\.csv"):
        Server(follow=tmp_path / "a", tags={"t": tmp_path / "tags.csv"})
    assert _cli.main(["serve", "--follow", str(tmp_path / "a"), "--tags", "tags.csv"]) == 1
    assert "takes TABLE=FILE" in capsys.readouterr().err


def test_they_outlast_versions_and_bad_files_and_make_no_row(tmp_path, caplog):
    archive, file = Archive(tmp_path / "a"), tmp_path / "tags.csv"
    table = table_of([[3], [2], [1]], ["tea", "jam", "oil"], name="t")
    table.tag(["oil"], "stocked")
    archive.label("live", archive.save(table))
    file.write_text("key,tag\njam,stocked\nnew,stocked\n")
    options = {"at": "live", "follow_every": 0.01, "tags": {"t": file}}
    with Server(follow=tmp_path / "a", http_port=0, **options) as server:

        def stocked():
            search = {"inputs": [1], "k": 9, "with_tags": "stocked"}
            return ask(server, "/v1/tables/t/top_k", search)[1]["keys"]

        assert (stocked(), metrics(server)["carls_table_rows", "t"]) == (["jam", "oil"], 3)
        table.assign(["new"], [[9]])
        archive.label("live", archive.save(table))
        wait_until(lambda: stocked() == ["new", "jam", "oil"])
        replace_file(file, "key,tag\ntea,stocked\noil,stocked\n")
        wait_until(lambda: stocked() == ["tea", "oil"])
        assert list(carls_lite.connect(server.address, "t").tags("oil")) == [b"stocked"]
        for count, spoil in enumerate([lambda: replace_file(file, "nonsense"), file.unlink], 1):
            spoil()
            wait_until(lambda n=count: metrics(server)["carls_tag_file_failures_total", "t"] == n)
        assert "so the last ones stay" in caplog.text
        archive.label("live", 1)
        wait_until(lambda: version_of(server) == 1)
        assert stocked() == ["tea", "oil"]


def test_a_file_is_taken_though_it_is_replaced_during_every_read(tmp_path, monkeypatch):
    Archive(tmp_path / "a").save(table_of([[1], [2]], ["tea", "jam"], name="t"))
    file, read, next_key = tmp_path / "tags.csv", tag_file._table_of, ["tea"]

    def replace_and_read(*arguments):
        replace_file(file, f"key,tag\n{next_key[0]},in\n")
        return read(*arguments)

    monkeypatch.setattr(tag_file, "_table_of", replace_and_read)
    file.write_text("key,tag\ntea,in\n")
    with Server(follow=tmp_path / "a", tags={"t": file}) as server:
        remote, next_key[0] = carls_lite.connect(server.address, "t"), "jam"
        wait_until(lambda: list(remote.top_k([1], 1, with_tags="in").keys) == [b"jam"])


def test_a_view_whose_switch_failed_is_forgotten(tmp_path):
    (tmp_path / "tags.csv").write_text("key,tag\ntea,in\n")
    file = tag_file.TagFile(str(tmp_path / "tags.csv"))
    failed, first, second = (Table(1)._view for _ in range(3))
    for view, served in (failed, None), (first, None), (second, first):
        file.attach(view, served)
    file.detach(first)
    assert file._views == [second]


def test_every_filter_sees_them_as_the_tables_own(tmp_path):
    random, rows = np.random.default_rng(0), 20_000
    shares = {"rare": 0.002, "some": 0.1, "most": 0.7}
    served, joined = (
        table_of(gaussian(rows, 8), range(rows), name="t", key_dtype="int64") for _ in "ab"
    )
    lines = ["key,tag"]
    for tag, share in shares.items():
        own, other = (np.flatnonzero(random.random(rows + 99) < share / 2) for _ in "ab")
        served.tag(own[: 0 if tag == "some" else None], tag)
        joined.tag([*own[: 0 if tag == "some" else None], *other], tag)
        lines += [f"{key},{tag}" for key in other]
    (tmp_path / "tags.csv").write_text("\n".join(lines))
    Archive(tmp_path / "a").save(served)
    with Server(follow=tmp_path / "a", tags={"t": tmp_path / "tags.csv"}) as server:
        remote, queries = carls_lite.connect(server.address, "t"), gaussian(30, 8, seed=1)
        queries[0] = 0
        for _ in range(60):
            names = random.permutation(["with_tags", "with_any_tag", "without_tags"])
            filters = {
                name: random.choice([*shares, "none"], random.integers(1, 3)).tolist()
                for name in names[: random.integers(1, 3)]
            }
            some = queries[: random.choice([1, 2, 30])]
            found, expected = (own.top_k(some, 20, **filters).keys for own in (remote, joined))
            np.testing.assert_array_equal(found, expected, str(filters))
        near = remote.top_k(queries, 20, recall=0.9, with_tags="most").keys
        assert all(b"most" in tags for tags in joined.tags(near.reshape(-1)))

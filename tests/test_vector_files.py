"""word2vec and GloVe files, against gensim."""

import gzip
import struct

import numpy as np
import pytest
import tensorflow as tf
from gensim.models import KeyedVectors
from support import by_shard, gaussian, rows_of, table_of

import carls_ops as carls

WORDS = ["the", "007", "7", "né", "#", "1.5", "日本\u00a0語", *(f"w{i}" for i in range(30_000))]
formats = pytest.mark.parametrize(
    ("name", "binary"), [("v.txt", False), ("v.bin", True), ("v.txt.gz", False), ("v.bin.gz", True)]
)
BODY = "the 1 -2.5\nné 3e-2 4\n007 5 6\n"
ROWS = {b"the": [1, -2.5], "né".encode(): [np.float32(0.03), 4], b"007": [5, 6]}


def load(tmp_path, data, **options):
    (tmp_path / "v").write_bytes(data if isinstance(data, bytes) else data.encode())
    return rows_of(carls.Table.load_word2vec(tmp_path / "v", **options))


ENCODED = [word.encode() for word in WORDS]


def vectors(dim):
    return (
        gaussian(len(WORDS), dim)
        * 10 ** np.linspace(-30, 30, len(WORDS), dtype=np.float32)[:, None]
    )


@formats
def test_gensim_reads_what_we_write(tmp_path, name, binary):
    table = table_of(vectors(9), WORDS)
    table.save_word2vec(tmp_path / name, binary=binary)
    read = KeyedVectors.load_word2vec_format(tmp_path / name, binary=binary)
    assert [key.encode() for key in read.index_to_key] == by_shard(table, ENCODED)
    np.testing.assert_array_equal(read[WORDS], vectors(9))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("v.txt", {}),
        ("v.bin.gz", {"binary": True}),
        ("v.bin", {"binary": True}),
        ("glove.txt.gz", {"write_header": False}),
    ],
)
@pytest.mark.parametrize("dim", [1, 20])
def test_we_read_what_gensim_writes(tmp_path, name, options, dim):
    written = KeyedVectors(dim)
    written.add_vectors(WORDS, vectors(dim))
    written.save_word2vec_format(str(tmp_path / name), **options)
    table = carls.Table.load_word2vec(tmp_path / name, name="words")
    assert (table.name, list(rows_of(table))) == ("words", by_shard(table, ENCODED))
    np.testing.assert_array_equal(table.lookup(WORDS), vectors(dim))


@formats
@pytest.mark.parametrize("keys", [[b"\xff\xfe", b"a\0", b"\x85\xa0"], [-(2**63), 0, 2**53 + 1], []])
def test_odd_keys_come_back(tmp_path, name, binary, keys):
    options = {"key_dtype": "int64" if 0 in keys else "string"}
    table = table_of(gaussian(len(keys), 3), keys, **options)
    table.save_word2vec(tmp_path / name, binary=binary)
    assert rows_of(carls.Table.load_word2vec(tmp_path / name, **options)) == rows_of(table)


def test_binary_files_of_any_bytes_are_recognised(tmp_path):
    for values in [
        b"abcd",
        b"7\n\x80?",
        b"\0\0\0\0",
        b"  \n\n",
        *(row.tobytes() for row in gaussian(200, 1)),
    ]:
        expected = list(struct.unpack("<f", values))
        data = b"2 1\na " + values + b"\nb " + struct.pack("<f", 0.1)
        assert load(tmp_path, data) == {b"a": expected, b"b": [np.float32(0.1)]}


@pytest.mark.parametrize("header", ["3 2\n", ""])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", " \t\n"),
        lambda text: "\n" + text.replace("\n", "\n\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "   "),
        lambda text: text.rstrip(),
        lambda text: gzip.compress(text.encode("utf-8-sig")),
    ],
)
def test_files_as_people_save_them(tmp_path, header, save):
    assert load(tmp_path, save(header + BODY)) == ROWS


@pytest.mark.parametrize("header", ["6 2\n", ""])
def test_keys_with_spaces(tmp_path, header):
    rows = load(tmp_path, header + "route 66 1 2\n. . . 3 4\nnew york 5 6\n" + BODY)
    assert rows == {b"route 66": [1, 2], b". . .": [3, 4], b"new york": [5, 6], **ROWS}


def test_of_a_repeated_key_the_first_counts(tmp_path):
    with pytest.warns(UserWarning, match=r"b'the' \(line 4\)"):
        assert load(tmp_path, BODY + "the 9 9\n") == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "line 1: the file is empty"),
        ("4 2\n" + BODY, "line 1: the header promises 4 vectors, but the file has 3"),
        ("2 2\n" + BODY, "line 1: the header promises 2"),
        ("3 0\n" + BODY, "line 1: vectors have 0 values"),
        ("3 99999999999\n" + BODY, "line 1: vectors have 99999999999 values"),
        ("4 2\nshort 1\n" + BODY, "line 2: it has 1 values after the key, not 2"),
        ("4 2\nshort\n" + BODY, "line 2: it has 0 values"),
        (BODY + "\nshort 1\n", "line 5: it has 1 values"),
        (BODY + "new york 1\n", "line 4: b'york' is not a number"),
        (BODY + "long 0.5 1 2\n", "line 4: it has more than 2 values"),
        (BODY + "bad 1,5 2\n", "line 4: b'1,5' is not a number"),
        (BODY + "bad nan 2\n", "line 4: b'bad' has a value that is not finite"),
        (BODY + "bad 1e39 2\n", "line 4: b'bad' has a value that is not finite"),
        (BODY + "x" * 70_000 + " 1 2\n", "line 4: the key has 70000 bytes"),
        ("a,1,2\nb,3,4\n", "line 1: vectors have 0 values"),
        (b"2 2\na " + struct.pack("<2f", 1, 2) + b"b \0\0\0", "vector 2: the file ends within it"),
        (gzip.compress(BODY.encode())[:-9], "is damaged"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, data, message):
    with pytest.raises(ValueError, match=f"/v,? {message}"):
        load(tmp_path, data)


def test_keys_that_the_table_cannot_hold(tmp_path):
    with pytest.raises(ValueError, match="line 1: the key b'the' is not an int64"):
        load(tmp_path, BODY, key_dtype="int64")
    with pytest.raises(ValueError, match="line 3: the key b'007' is the table's padding key"):
        load(tmp_path, BODY, padding_key="007")
    with pytest.raises(tf.errors.NotFoundError, match="missing"):
        carls.Table.load_word2vec(tmp_path / "missing")


@pytest.mark.parametrize("key", ["new york", "a\nb", "tab\t", ""])
def test_a_key_that_the_format_cannot_hold_is_an_error(tmp_path, key):
    (tmp_path / "v").write_text("before")
    with pytest.raises(ValueError, match="cannot hold"):
        table_of([[1], [2]], ["fine", key], padding_key="<pad>").save_word2vec(tmp_path / "v")
    assert (tmp_path / "v").read_text() == "before"

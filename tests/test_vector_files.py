"""word2vec and GloVe files, against gensim."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from gensim.models import KeyedVectors
from support import by_shard, gaussian, rows_of, table_of
from xopen import xopen

import carls_ops as carls

WORDS = ["the", "007", "7", "né", "#", "1.5", "日本\u00a0語", *(f"w{i}" for i in range(30_000))]
formats = pytest.mark.parametrize(
    ("name", "binary"), [("v.txt", False), ("v.bin", True), ("v.txt.gz", False), ("v.bin.gz", True)]
)
BODY = "the 1 -2.5\nné 3e-2 4\n007 5 6\n"
ROWS = {b"the": [1, -2.5], "né".encode(): [np.float32(0.03), 4], b"007": [5, 6]}


def load(tmp_path, data, suffix="", **options):
    (tmp_path / f"v{suffix}").write_bytes(data if isinstance(data, bytes) else data.encode())
    return rows_of(carls.Table.load_word2vec(tmp_path / f"v{suffix}", **options))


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
    written.save_word2vec_format(str(plain := tmp_path / name.removesuffix(".gz")), **options)
    if name.endswith(".gz"):  # At gensim's level of compression, this would take seconds.
        (tmp_path / name).write_bytes(gzip.compress(plain.read_bytes(), 1))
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


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zip": lambda data: zipped({"v.txt": data}),
}


@pytest.mark.one_store
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    ("suffix", "decompress"),
    [
        (".gz", gzip.decompress),
        (".GZ", gzip.decompress),
        (".bz2", bz2.decompress),
        (".xz", lzma.decompress),
        (".zst", lambda data: xopen(io.BytesIO(data), "rb", threads=0, format="zst").read()),
        (".zip", lambda data: zipfile.ZipFile(io.BytesIO(data)).read("v.txt")),
    ],
)
def test_a_file_is_compressed_as_its_suffix_says(tmp_path, binary, suffix, decompress):
    table = table_of(np.ones([300, 5]))
    paths = tmp_path / "v.txt", tmp_path / f"v.txt{suffix}"
    for path in paths:
        table.save_word2vec(path, binary=binary)
    plain, compressed = (path.read_bytes() for path in paths)
    assert decompress(compressed) == plain
    assert len(compressed) < len(plain) / 2
    table.save_word2vec(path := f"ram://{tmp_path.name}/v{suffix}", binary=binary)
    assert rows_of(carls.Table.load_word2vec(path)) == rows_of(table)


@pytest.mark.one_store
@pytest.mark.parametrize("name", ["v.lz4", "v.txt.7z", "v.tar.gz", "v.tgz", "v.Z", "v.gzip"])
def test_a_compression_that_we_lack_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=rf"{name}.*\.gz, \.bz2"):
        table_of([[1]]).save_word2vec(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.one_store
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_load_and_damaged_ones_say_so(tmp_path, suffix):
    for encoding in ("utf-8", "utf-16"):
        data = COMPRESSORS[suffix](BODY.encode(encoding))
        assert load(tmp_path, data, suffix) == ROWS
    for damaged in (data[:-9], data[:40] + bytes(8) + data[48:]):
        with pytest.raises(ValueError, match=f"/v{suffix}"):
            load(tmp_path, damaged, suffix)


@pytest.mark.one_store
@pytest.mark.parametrize("suffix", [*COMPRESSORS, ".lz4"])
def test_plain_and_gzipped_files_load_under_any_name(tmp_path, suffix):
    assert load(tmp_path, BODY, suffix) == ROWS
    assert load(tmp_path, gzip.compress(BODY.encode()), suffix) == ROWS


@pytest.mark.one_store
def test_a_zip_must_hold_one_file(tmp_path):
    from_a_mac = {"glove/": "", "glove/v.txt": BODY, "__MACOSX/glove/._v.txt": "\0"}
    assert load(tmp_path, zipped(from_a_mac), ".zip") == ROWS
    with pytest.raises(ValueError, match=r"v.zip .*holds 2 files.*50d.txt.*100d.txt"):
        load(tmp_path, zipped({"50d.txt": BODY, "100d.txt": BODY}), ".zip")


@pytest.mark.one_store
@pytest.mark.parametrize("width", [2, 4, 6], ids=["sum", "both", "both-and-biases"])
def test_gloves_header_leaves_out_its_unknown_word_and_its_contexts(tmp_path, width):
    rows = {key: [place + 0.5] * width for place, key in enumerate([b"the", b"66", b"<unk>"])}
    body = b"".join(key + b" %f" * width % (*row,) + b"\n" for key, row in rows.items())
    assert load(tmp_path, b"2 2\n" + body) == rows
    with pytest.raises(ValueError, match="promises 1 vectors"):
        load(tmp_path, b"1 2\n" + body)


@pytest.mark.one_store
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("dim", [1, 3])
def test_a_form_feed_or_a_vertical_tab_is_part_of_a_key(tmp_path, binary, dim):
    keys = [b"\f", b"\v", b"a", b"a\f", b"\fa", b"a\v1.5", b"\f\f"]
    table = table_of(gaussian(len(keys), dim), keys)
    table.save_word2vec(path := tmp_path / "saved", binary=binary)
    read = KeyedVectors.load_word2vec_format(path, binary=binary)
    assert [key.encode() for key in read.index_to_key] == keys
    assert load(tmp_path, path.read_bytes()) == rows_of(table)
    if not binary:
        assert load(tmp_path, path.read_bytes().partition(b"\n")[2] + b"\f\n") == rows_of(table)


@pytest.mark.one_store
def test_unsigned_ids_keep_their_bits(tmp_path):
    assert load(tmp_path, f"{2**64 - 2} 1.5\n", key_dtype="int64") == {-2: [1.5]}
    with pytest.raises(ValueError, match=f"line 1: the key {2**64 - 1} .*padding key"):
        load(tmp_path, f"{2**64 - 1} 1.5\n", key_dtype="int64")


@pytest.mark.one_store
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lines_and_characters_may_straddle_the_blocks_that_are_read(
    tmp_path, monkeypatch, encoding
):
    monkeypatch.setattr("carls_ops._files.streams._BLOCK_BYTES", 1)
    with pytest.warns(UserWarning, match="line 4"):
        assert load(tmp_path, (BODY + "the 9 9").replace("\n", "\r\n").encode(encoding)) == ROWS

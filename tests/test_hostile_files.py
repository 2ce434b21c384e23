"""What the fuzzers of sanitize/ have found in files."""

import codecs
import time

import pytest
import tensorflow as tf
from support import plain_table, rows_of
from test_saving import join_records, split_records

import carls_ops as carls

pytestmark = pytest.mark.one_store


def load_vectors(tmp_path, data):
    (tmp_path / "v").write_bytes(data)
    return rows_of(carls.Table.load_word2vec(tmp_path / "v"))


@pytest.mark.parametrize("mark", [codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE])
def test_only_the_first_byte_order_mark_counts(tmp_path, mark):
    assert load_vectors(tmp_path, codecs.BOM_UTF8 + mark + b" 1 2\n") == {mark: [1, 2]}


def test_a_long_run_of_digits_is_refused_at_once(tmp_path):
    start = time.thread_time()
    with pytest.raises(ValueError, match="line 1"):
        load_vectors(tmp_path, b"key " + b"1" * 15_000 + b"x\n")
    assert time.thread_time() - start < 2


def test_underscores_do_not_group_digits(tmp_path):
    with pytest.raises(ValueError, match="line 3: b'1_0' is not a number"):
        load_vectors(tmp_path, b"2 2\nnew_york 1 2\nb 1_0 4\n")


def forged_save(tmp_path, change):
    """A save of one row, with good checksums on records that `change` has had."""
    table = plain_table(name="forged")
    table.add(["a"])
    path = tmp_path / "forged.carls"
    table.save(path)
    records = split_records(path.read_bytes())
    change(records)
    path.write_bytes(join_records(records))
    return path


@pytest.mark.parametrize(
    ("start", "end", "new"),
    [
        pytest.param(64, 65, b"\xff", id="name-not-utf8"),
        pytest.param(56, 70, bytes(8), id="name-empty"),
        pytest.param(70, 71, b"\xff", id="config-not-a-proto"),
        pytest.param(71, 72, b"\x00", id="config-of-dim-0"),
        pytest.param(71, 72, b"\x03", id="config-of-another-dim"),
    ],
)
def test_an_impossible_name_or_config_is_data_loss(tmp_path, start, end, new):
    def patch(records):
        records[1][start:end] = new

    with pytest.raises(tf.errors.DataLossError, match=r"forged\.carls"):
        carls.Table.load(forged_save(tmp_path, patch))

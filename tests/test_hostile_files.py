"""What the fuzzers of sanitize/ have found in files."""

import codecs
import time

import pytest
from support import rows_of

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

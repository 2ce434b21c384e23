"""Saves with a similarity and chained records, as this format first wrote them.

Run as a program, this writes the fixture anew.
"""

import struct

import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, plain_table, table_of, train
from test_saving import join_records, split_records

import carls_lite
import carls_ops as carls

pytestmark = pytest.mark.one_store
FIXTURE = ROOT / "tests/fixtures/format6.carls"


def test_a_save_has_its_similarity_and_that_of_its_waiting_step():
    table = carls.Table.load(FIXTURE)
    assert table.top_k([1, 0], 1).keys == [b"east"]
    table.apply_gradients()
    assert table.top_k([1, 0], 1).keys == [b"far"]


def test_a_save_of_an_earlier_format_has_the_dot_product():
    table = carls.Table.load(ROOT / "tests/fixtures/format5/float16.carls")
    assert table.top_k([2, 0, 0], 1).scores == [3]


def test_the_start_of_one_save_and_the_end_of_another_are_refused(tmp_path):
    path, saves = tmp_path / "table.carls", []
    for value in (1, 2):
        table = table_of(
            np.full([9, 2**14], value), seed=value, name="t", optimizer=carls.optimizers.adam()
        )
        table.add([str(number) for number in range(4)])
        table.tag(["k0"], str(value))
        table.save(path)
        saves.append(path.read_bytes())
    ends = np.cumsum([len(record) + 12 for record in split_records(saves[0])]).tolist()
    assert len(ends) == 10  # Two blocks, and the tags.
    # carls_lite leaves the optimizer's state unread, and a cut may lie within that.
    for cut in {end + shift for end in ends[2:-1] for shift in (-5, 0, 9)}:
        path.write_bytes(saves[0][:cut] + saves[1][cut:])
        with pytest.raises(tf.errors.DataLossError):
            carls.Table.load(path)
        with pytest.raises(carls_lite.DataLossError):
            carls_lite.open(path)


def test_rows_from_after_the_clock_show_the_seam_in_an_earlier_format(tmp_path):
    table, path = plain_table(), tmp_path / "table.carls"
    table.set_clock(7)
    table.add(["a"])
    table.save(path)
    records = split_records(path.read_bytes())
    struct.pack_into("<I", records[0], 12, 5)
    del records[2][-16:]
    path.write_bytes(join_records(records, chained=False))
    assert carls.Table.load(path).last_seen("a") == 7
    struct.pack_into("<q", records[2], 56, 6)
    path.write_bytes(join_records(records, chained=False))
    with pytest.raises(tf.errors.DataLossError, match="rows of a later save"):
        carls.Table.load(path)


if __name__ == "__main__":
    made = table_of(
        [[1, 0], [5, 5]],
        ["east", "far"],
        name="t",
        optimizer=carls.optimizers.sgd(1e-4),
        auto_apply=False,
    )
    train(made, lambda: made.sampled_softmax_loss(["east"], [[1, 0]], 2, similarity="cosine"))
    made.apply_gradients()
    train(made, lambda: made.sampled_softmax_loss(["east"], [[1, 0]], 2))
    made.save(FIXTURE)

"""Saves with 16-bit rows, FTRL, a small sketch and made keys, as this format first wrote them.

Run as a program, this writes them anew.
"""

import pytest
from support import ROOT, count, plain_table, rows_of

import carls_ops as carls

pytestmark = pytest.mark.one_store
FOLDER = ROOT / "tests/fixtures/format5"
# For each dtype: the table's key type, and what it makes of the parts "tea" and 5.
MADE = {"float16": ("string", b"p:tea|5"), "bfloat16": ("int64", -7157761941989198579)}


def made_key(table):
    return carls.Feature(table, prefix="p", cross=["a", "b"]).keys(["tea"], [5])


@pytest.mark.parametrize("dtype", MADE)
def test_a_save_loads(dtype):
    table, key = carls.Table.load(FOLDER / f"{dtype}.carls"), MADE[dtype][1]
    assert (table.dtype, table.config.sketch_bytes) == (dtype, 1024)
    assert made_key(table) == key
    assert rows_of(table) == {key: [1.5, -(2**-20), 384]}
    assert table.slot("linear", key).numpy().tolist() == [-2] * 3
    assert table.slot("accumulator", key).numpy().tolist() == [3] * 3
    count(table, carls.Feature(table, prefix="p").keys(["seen", "new"]))
    assert len(table) == 2


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for dtype, (key_dtype, _) in MADE.items():
        options = {"min_count": 2, "sketch_bytes": 1024, "optimizer": carls.optimizers.ftrl()}
        table = plain_table(3, name="t", seed=1, dtype=dtype, key_dtype=key_dtype, **options)
        slots = {"linear": -2, "accumulator": 3}
        table.assign(made_key(table), [[1.5, -(2**-20), 384]], slots=slots)
        count(table, carls.Feature(table, prefix="p").keys(["seen"]))
        table.save(FOLDER / f"{dtype}.carls")

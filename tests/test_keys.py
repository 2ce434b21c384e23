"""Keys come as users hold them: in columns, sets, unsigned arrays and sparse tensors."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from support import eager_and_traced, gaussian, rows_of, state_of, table_of, train

import carls_ops as carls

pytestmark = pytest.mark.one_store
# No float holds this one.
BIG = 2**62 + 1
HUGE = 2**64 - 2


def string_array(keys, **options):
    if not hasattr(np.dtypes, "StringDType"):
        pytest.skip("This NumPy has no StringDType.")
    return np.array(keys, np.dtypes.StringDType(**options))


def series(dtype):
    return lambda keys: pd.Series(keys, index=range(len(keys), 0, -1), dtype=dtype)


def sparse(keys):
    places = [[place] for place, key in enumerate(keys) if key is not None][::-1]
    return tf.SparseTensor(places, [keys[place] for (place,) in places], [len(keys)])


ANY_KIND = {
    "list": list,
    "objects": lambda keys: np.array(keys, object),
    "object column": series(object),
    "categorical column": lambda keys: series(object)(keys).astype("category"),
    "categorical": lambda keys: pd.Categorical(np.array(keys, object)),
    "index": lambda keys: pd.Index(keys, dtype=object),
    "dict values": lambda keys: dict(enumerate(keys)).values(),
    "dict keys": lambda keys: dict.fromkeys(keys).keys(),
    "nan": lambda keys: [np.nan if key is None else key for key in keys],
    "NA": lambda keys: [pd.NA if key is None else key for key in keys],
}
STRINGS = {
    **ANY_KIND,
    "str": series("str"),
    "string": series("string[python]"),
    "arrow column": series(pd.ArrowDtype(pa.string())),
    "string index": lambda keys: pd.Index(keys, dtype="string"),
    "arrow": pa.array,
    "StringDType": lambda keys: string_array(keys, na_object=None),
    "sparse": sparse,
}
SIGNED = {
    **ANY_KIND,
    "Int64": series("Int64"),
    "arrow column": series("int64[pyarrow]"),
    "arrow": lambda keys: pa.chunked_array([keys]),
    "masked": lambda keys: np.ma.masked_equal([key or 0 for key in keys], 0),
    "sparse": sparse,
}
UNSIGNED = {
    **ANY_KIND,
    "UInt64": series("UInt64"),
    "arrow column": series("uint64[pyarrow]"),
    "arrow": lambda keys: pa.array(keys, pa.uint64()),
}
CASES = {
    f"{kind}-{name}": (make, given, plain)
    for kind, makers, given, plain in [
        ("string", STRINGS, ["né", "007", None], ["né", "007", ""]),
        ("signed", SIGNED, [BIG, -5, None], [BIG, -5, -1]),
        ("unsigned", UNSIGNED, [HUGE, BIG, None], [-2, BIG, -1]),
    ]
    for name, make in makers.items()
}


def use_everywhere(keys, number, dtype):
    """Returns what each call that takes keys gives, and the state that they leave."""
    table = table_of(gaussian(1, 2), ["other" if dtype == "string" else 99], key_dtype=dtype)
    inputs = gaussian(number, 2)
    table.add(keys)
    results = [table.lookup(keys), table.contains(keys), table.lookup({"a": keys})["a"]]
    table.assign(keys, inputs, counts=3)
    results += [
        train(table, lambda: table.sampled_softmax_loss(keys, inputs, 3)),
        table.counts(keys),
        table.log_expected_counts(keys, 4),
        table.top_k(inputs, 3, exclude=keys).keys,
        table.top_k(inputs, 3, allow=keys).keys,
        table.sample(inputs, 2, exclude=keys).keys,
    ]
    trained = state_of(table)
    table.remove(keys)
    carls.context.clear_all_collection()
    results += [
        carls.dynamic_embedding_lookup(keys, table.config, "t"),
        carls.dynamic_embedding_update(keys, inputs, table.config, "t"),
        carls.sampled_softmax_loss(keys, inputs, 3, table.config, "t"),
    ]
    return [result.numpy().tolist() for result in results], trained, state_of(table)


@pytest.mark.parametrize("number", [2, 3], ids=["whole", "missing"])
@pytest.mark.parametrize(("make", "given", "plain"), CASES.values(), ids=CASES)
def test_keys_work_as_their_tensor_does_and_a_missing_one_is_padding(make, given, plain, number):
    dtype = "string" if isinstance(plain[0], str) else "int64"
    expected = use_everywhere(tf.constant(plain[:number], dtype), number, dtype)
    assert use_everywhere(make(given[:number]), number, dtype) == expected


@eager_and_traced
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (pd.Series([["a", "b"], None, ["b", None], []]), [[1, 2], [], [2, 0], []]),
        (pd.Series([np.array(["a"], object), np.array(["b", "a"]), np.nan]), [[1], [2, 1], []]),
        (
            pd.Series([["a"], None], dtype=pd.ArrowDtype(pa.list_(pa.string()))),
            [[1], []],
        ),
        (pd.Series([["a", "b"], ["b", "a"]]), [[1, 2], [2, 1]]),
        (pd.DataFrame({"x": ["a", None], "y": pd.Categorical(["b", "a"])}), [[1, 2], [0, 1]]),
        ([{"a"}, set(), pd.Series(["b", None])], [[1], [], [2, 0]]),
        (pd.Series([np.nan, np.nan]), [0, 0]),
        (pd.Series([], dtype=float), []),
        (pd.NA, 0),
        (frozenset("b"), [2]),
        (set(), []),
    ],
)
def test_columns_of_lists_and_other_shapes(wrap, keys, expected):
    table = table_of([[1], [2]], ["a", "b"], padding_key="<pad>")
    found = wrap(lambda: table.lookup(keys)[..., 0])()
    ragged = isinstance(found, tf.RaggedTensor)
    assert (found.to_list() if ragged else found.numpy().tolist()) == expected


def test_a_set_is_read_in_its_own_order():
    keys = {f"k{i}" for i in range(20)}
    table = table_of(values := gaussian(20, 2), keys)
    np.testing.assert_array_equal(table.lookup(list(keys)), values)


def test_a_frame_of_signed_and_unsigned_columns_loses_no_bit():
    table = table_of([[1], [2]], [BIG, -2], key_dtype="int64")
    frame = pd.DataFrame({"x": np.int64([BIG]), "y": np.uint64([HUGE])})
    assert table.lookup(frame).numpy().tolist() == [[[1], [2]]]


def test_values_and_counts_may_be_columns_too():
    frame = pd.DataFrame(
        {"key": ["a", "b"], "row": [np.ones(2), [3, 4]], "count": pd.array([5, 6], "Int64")}
    )
    table = carls.Table(2)
    table.assign(frame["key"], frame["row"], counts=frame["count"])
    assert rows_of(table) == {b"a": [1, 1], b"b": [3, 4]}
    assert table.counts(["a", "b"]).numpy().tolist() == [5, 6]


@pytest.mark.parametrize(
    ("keys", "dtype", "message"),
    [
        (pd.Series([1, None]), "int64", "float64.*Int64"),
        (pd.Series([1, None], dtype="Int64"), "string", "string"),
        (pd.Series(["1", None]), "int64", "integers"),
        (pd.Series(["a", 1]), "string", "strings"),
        ([True, None], "int64", "bool"),
        ([1.5, None], "int64", "float"),
        ([2**64, None], "int64", "64 bits"),
        (["a", ["b"]], "string", "strings"),
        (iter("a"), "string", "strings"),
    ],
)
def test_keys_of_another_kind_are_refused(keys, dtype, message):
    with pytest.raises(TypeError, match=f"(?s)keys.*{message}"):
        carls.Table(1, key_dtype=dtype).lookup(keys)


UNSIGNED_IDS = [1, 2**63 - 1, 2**63, HUGE, 2**64 - 1]
unsigned_forms = pytest.mark.parametrize(
    "make",
    [
        list,
        np.uint64,
        lambda ids: list(np.uint64(ids)),
        lambda ids: tf.constant(np.uint64(ids)),
        series("uint64"),
        series("UInt64"),
    ],
)


@unsigned_forms
@eager_and_traced
def test_unsigned_ids_keep_their_bits(make, wrap):
    table = carls.Table(1, key_dtype="int64", padding_key=0)
    keys, values = make(UNSIGNED_IDS), gaussian(5, 1)
    wrap(lambda: table.assign(keys, values))()
    assert table.to_tensors()[0].numpy().view(np.uint64).tolist() == UNSIGNED_IDS
    np.testing.assert_array_equal(wrap(lambda: table.lookup(keys))(), values)


@unsigned_forms
def test_an_unsigned_id_never_passes_for_negative_padding(make):
    table = carls.Table(1, key_dtype="int64")
    with pytest.raises(ValueError, match=f"keys holds {2**64 - 1}.*padding_key="):
        table.add(make(UNSIGNED_IDS))
    assert len(table) == 0


def test_unsigned_ids_in_a_graph():
    table = carls.Table(1, key_dtype="int64")
    add = tf.function(table.add, input_signature=[tf.TensorSpec(None, tf.uint64)])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"keys holds {2**64 - 1}"):
        add(np.uint64(UNSIGNED_IDS))
    assert len(table) == 0
    add(np.uint64(UNSIGNED_IDS[:-1]))
    ragged = tf.RaggedTensor.from_row_lengths(np.uint64([HUGE, 7, 2**64 - 1]), [2, 1])
    found = iter(tf.data.Dataset.from_tensor_slices(ragged).map(table.contains))
    assert next(found).numpy().tolist() == [True, False]
    with pytest.raises(tf.errors.InvalidArgumentError, match="padding_key="):
        next(found)


def test_a_sparse_tensor_reads_as_its_dense_form_with_padding_in_the_gaps():
    table = table_of([[1], [2]], ["a", "b"], padding_key="<pad>")
    keys = tf.SparseTensor([[2, 0], [0, 1], [0, 0]], ["b", "b", "a"], [3, 2])
    traced = tf.function(table.lookup, input_signature=[tf.SparseTensorSpec([None, 2], tf.string)])
    assert traced.get_concrete_function().output_shapes.as_list() == [None, 2, 1]
    for lookup in (table.lookup, traced):
        assert lookup(keys)[..., 0].numpy().tolist() == [[1, 2], [0, 0], [2, 0]]
    found = table.top_k(tf.ones([3, 1]), 1, exclude=keys).keys
    assert found.numpy().tolist() == [[b"<pad>"], [b"b"], [b"a"]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="repeated"):
        table.lookup(tf.SparseTensor([[0], [0]], ["a", "b"], [1]))


def test_add_and_remove_need_no_dense_form():
    table = carls.Table(1)
    table.add(tf.SparseTensor([[0, 5], [1, 2**40]], ["a", "b"], [2, 2**50]))
    assert list(rows_of(table)) == [b"a", b"b"]

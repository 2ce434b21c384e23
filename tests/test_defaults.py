"""What searches, tags and the clock do when nobody asks for anything else."""

import json
import pickle
import urllib.request

import keras
import numpy as np
import pytest
import tensorflow as tf
from servers import wait_until
from support import count, eager_and_traced, plain_table, rows_of, table_of, train
from test_memory import MB, resident

import carls_lite
import carls_ops as carls

# The dot product with this prefers "far", and the cosine "east".
QUERY = [[1.0, 0.0]]
BEST = {"dot": b"far", "cosine": b"east"}
LOSSES = {
    "softmax": lambda table, **how: table.sampled_softmax_loss(["east"], QUERY, 3, **how),
    "sigmoid": lambda table, **how: table.sampled_sigmoid_loss(["east"], QUERY, 3, **how),
    "logits": lambda table, **how: table.sampled_logits(["east"], QUERY, 3, **how).logits,
}


def compass(**options):
    table = carls.Table(2, optimizer=carls.optimizers.sgd(1e-4), **options)
    table.assign(["east", "far", "north"], [[1, 0], [5, 5], [0, 1]], counts=[10, 20, 30])
    return table


def trained(table, similarity, loss="softmax"):
    train(table, lambda: LOSSES[loss](table, similarity=similarity))
    return table


def first(table, **options):
    return np.asarray(table.top_k(QUERY, 1, **options).keys).item()


def opened(table, tmp_path):
    table.save(tmp_path / "table.carls")
    return carls_lite.open(tmp_path / "table.carls")


def exported(table, function, tmp_path, *signature):
    module = tf.Module()
    module.table, module.serve = table, tf.function(function, input_signature=signature)
    carls.export(module, tmp_path / "export")
    loaded = tf.saved_model.load(tmp_path / "export")
    return lambda *inputs: loaded.serve(*inputs)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_traced_search_follows_the_last_loss(loss):
    table = compass()
    layer = carls.layers.TopK(table, 1)

    @tf.function
    def ask():
        drawn = table.sample(QUERY, 1, temperature=1e-3).keys
        found = table.top_k(QUERY, 1).keys, layer(tf.constant(QUERY))[0], drawn
        recall = carls.evaluate(table, QUERY, ["east"], k=1)["recall_at_1"]
        return tf.concat(found, 1)[0], table.score(QUERY, ["far"])[0], recall

    assert first(table) == BEST["dot"]
    for similarity, score in (("cosine", 0.5**0.5), ("dot", 5)):
        count(trained(table, similarity, loss), ["north"])  # A lookup has no similarity.
        keys, found, recall = ask()
        assert keys.numpy().tolist() == [BEST[similarity]] * 3
        assert (float(found), recall) == (pytest.approx(score, 0.01), similarity == "cosine")
        assert [first(table, similarity=name) for name in BEST] == list(BEST.values())
        assert table.neighbors("east", 1).scores < 1


def test_a_loss_that_does_not_train_leaves_the_similarity():
    table = trained(compass(), "cosine")
    LOSSES["softmax"](table, similarity="dot")
    assert first(table) == BEST["cosine"]


def test_every_copy_of_a_table_has_its_similarity(tmp_path):
    table = trained(compass(), "cosine")
    lite, restored = opened(table, tmp_path), compass()
    restored.restore(table.snapshot(), optimizer_state=False)
    for copy in (lite, restored, carls.Table.load(tmp_path / "table.carls")):
        assert first(copy) == BEST["cosine"]
    assert lite.score(QUERY, ["far"]) < 1
    serve = exported(table, lambda: (table.top_k(QUERY, 1), table.score(QUERY, ["far"])), tmp_path)
    (keys, _), score = serve()
    assert (keys, score < 1) == (BEST["cosine"], True)


@pytest.mark.one_store
def test_a_waiting_step_brings_its_similarity_through_a_pickle():
    table = pickle.loads(pickle.dumps(trained(compass(auto_apply=False), "cosine")))
    assert first(table) == BEST["dot"]
    table.apply_gradients()
    assert first(pickle.loads(pickle.dumps(table))) == BEST["cosine"]


@pytest.mark.one_store
def test_followers_take_the_similarity_from_a_version_of_changes(tmp_path):
    table, archive = compass(name="t"), carls.Archive(tmp_path)
    table.add([str(number) for number in range(1000)])
    archive.save(table)
    body = json.dumps({"inputs": QUERY, "k": 1, "allow": ["east", "far"]}).encode()
    with carls.Server(follow=tmp_path, http_port=0) as server:

        def served():
            with urllib.request.urlopen(f"{server.http_url}/v1/tables/t/top_k", body) as reply:
                return json.load(reply)["keys"]

        assert served() == [["far"]]
        archive.save(trained(table, "cosine"))
        wait_until(lambda: served() == [["east"]], 20)
        assert first(carls_lite.connect(server.address, "t"), deny=[]) == first(table)


@pytest.mark.one_store
def test_the_log_keeps_the_similarity(serve, tmp_path):
    server = serve("--data-dir", tmp_path)
    table = trained(compass(name="t", service_address=server.address), "cosine")
    table.flush()
    server.end()
    server.start()
    assert first(table) == BEST["cosine"]


def test_an_unknown_user_gets_the_popular_keys(tmp_path):
    table, stranger = compass(), carls.Table(2).lookup(["stranger"], False)
    queries = tf.concat([QUERY, stranger], 0)
    serve = exported(table, lambda: table.top_k(queries, 2, deny=["far"]), tmp_path)
    for found in (
        table.top_k(queries, 2, deny=["far"]),
        opened(table, tmp_path).top_k(queries, 2, deny=["far"]),
        carls.layers.TopK(table, 2)(queries, deny=tf.constant(["far"])),
        serve(),
    ):
        assert np.asarray(found[0]).tolist() == [[b"east", b"north"], [b"north", b"east"]]
    assert table.top_k(stranger, 1, fallback=None).keys == b"east"


def test_a_row_of_zeros_has_popular_neighbors_and_an_unknown_key_has_none(tmp_path):
    table, keys = compass(initializer=carls.initializers.uniform(1, 2)), ["blank", "stranger"]
    table.assign(["blank"], [[0, 0]], counts=99)
    serve = exported(table, lambda: table.neighbors(keys, 1), tmp_path)
    lite = opened(table, tmp_path)
    for found in (table.neighbors(keys, 1), lite.neighbors(keys, 1), serve()):
        assert np.asarray(found[0]).tolist() == [[b"north"], [b""]]
    for source in (table, lite):
        assert source.neighbors("stranger", 1, fallback="popular").keys == [b"blank"]


@pytest.mark.one_store
def test_a_layer_keeps_its_fallback_and_one_of_an_earlier_release_gains_it():
    for fallback in ("popular", None):
        config = carls.layers.TopK(compass(), 1, fallback=fallback).get_config()
        assert carls.layers.TopK.from_config(config).fallback == fallback
    assert carls.layers.TopK.from_config(config | {"fallback": None}).fallback == "popular"


@eager_and_traced
def test_tagging_makes_no_row_and_counts_the_keys_that_it_skips(wrap):
    table = compass()
    table.remove(["far"])
    assert wrap(lambda: table.tag(["east", "far", "", "x", "y", "z"], "new"))() == 4
    assert sorted(rows_of(table)) == [b"east", b"north"]
    table.add(["far"])
    assert table.tags(["east", "far"]).to_list() == [[b"new"], []]


def test_tagging_renews_no_row():
    table = carls.Table(2)
    table.set_clock(1)
    table.add(["a"])
    table.set_clock(50)
    table.tag(["a"], "x")
    assert table.expire(40) == 1


@pytest.mark.unsharded
def test_tagging_saves_no_row_from_eviction():
    table = carls.Table(2, max_size=2)
    table.add(["a", "b"])
    table.tag(["a"], "x")
    table.add(["c"])
    assert sorted(rows_of(table)) == [b"b", b"c"]


def test_a_time_in_other_units_expires_no_row():
    table, now = plain_table(), 1_800_000_000
    count(table, ["a", "b", "c"])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"is at 1, .* until set_clock"):
        table.expire(before=now - 30 * 86400)
    table.set_clock(now)
    assert table.last_seen(["a", "b", "c"]).numpy().tolist() == [now] * 3
    assert table.expire(before=now - 30 * 86400) == 0
    with pytest.raises(tf.errors.InvalidArgumentError, match="in the units of set_clock"):
        table.expire(before=now + 2)
    assert table.expire(before=now + 1) == 3


def test_any_of_no_tags_passes_nothing(tmp_path):
    table, queries = compass(), QUERY * 2
    table.tag(["east", "far"], ["shop1", "shop2"])
    lite, shops = opened(table, tmp_path), [["shop2"], []]
    serve = exported(table, lambda: table.top_k(queries, 1, with_any_tag=shops), tmp_path)
    assert serve()[0].numpy().tolist() == [[b"far"], [b""]]
    for source in (table, lite):
        for tags in (shops, [["shop2"], [""]]):
            found = source.top_k(queries, 1, with_any_tag=tags).keys
            assert np.asarray(found).tolist() == [[b"far"], [b""]]
        assert first(source, with_any_tag=[]) == b""
        assert first(source, with_tags=[], without_tags=[]) == b"far"


@pytest.mark.parametrize("name", ["with_tags", "with_any_tag", "without_tags"])
def test_a_lone_empty_tag_is_refused(name, tmp_path):
    table, spec = compass(), tf.TensorSpec([], tf.string)
    for source in (table, opened(table, tmp_path)):
        for tag in ("", np.nan):
            with pytest.raises(ValueError, match=f"{name} is .*, which is padding"):
                first(source, **{name: tag})

    def search(tag):
        return table.top_k(QUERY, 1, **{name: tag})

    for traced in (tf.function(search), exported(table, search, tmp_path, spec)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="which is padding"):
            traced(tf.constant(""))


@pytest.mark.parametrize("query", [0.0, 1.0])
def test_ties_earn_no_credit(query):
    table = table_of(np.zeros([50, 1]), np.arange(50), key_dtype="int64")
    queries, positives = tf.fill([8, 1], query), tf.range(8, dtype=tf.int64)
    assert set(carls.evaluate(table, queries, positives, k=10).values()) == {0}
    table.assign(positives, np.zeros([8, 1]), counts=9)
    figures = carls.evaluate(table, queries, positives, k=10)
    assert (figures["recall_at_10"], figures["popular_recall_at_10"]) == (0, 1)
    layer = carls.layers.SampledSoftmax(table, 4, recall_at=[10], mrr_at=[10])
    layer(queries, positives, training=False)
    assert [float(keras.metrics.Mean.result(metric)) for metric in layer.metrics] == [0, 0]


def test_a_positive_ranks_behind_the_keys_that_it_ties_with():
    table = table_of([[3], [2], [2], [2], [1]])
    figures = carls.evaluate(table, [[1]], [["k1", "k2"]], k=(2, 3, 4))
    assert [figures[f"recall_at_{k}"] for k in (2, 3, 4)] == [0, 0.5, 1]
    assert figures["mrr_at_4"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(("tied", "others"), [(3, 0), (3, 1), (3, 2), (30, 1), (30, 40)])
def test_positives_that_tie_with_each_other_count_whatever_the_cutoffs(tied, others):
    values = [2] * (tied + others) + [1]
    table = carls.Table(1, key_dtype="int64")
    table.assign(np.arange(len(values)), np.reshape(values, [-1, 1]), counts=values)
    queries, positives = tf.ones([2, 1]), tf.constant([range(tied), [99] * tied], tf.int64)
    expected = pytest.approx(max(2 - others, 0) / tied / 2)
    traced = tf.function(carls.evaluate)
    for evaluate, k in [(carls.evaluate, 2), (carls.evaluate, (2, 100)), (traced, 2)]:
        figures = evaluate(table, queries, positives, k=k)
        assert float(figures["recall_at_2"]) == float(figures["popular_recall_at_2"]) == expected
    layer = carls.layers.SampledSoftmax(table, 4, recall_at=[2])
    layer(queries, positives, training=False)
    assert float(keras.metrics.Mean.result(layer.metrics[0])) == expected


@pytest.mark.one_store
def test_unsigned_ids_come_back_as_the_docs_say(tmp_path):
    ids = np.array([7, 2**63 + 5], np.uint64)
    table = table_of([[2], [1]], ids, key_dtype="int64")
    assert tf.bitcast(table.to_tensors()[0], tf.uint64).numpy().tolist() == ids.tolist()
    for source in (table, opened(table, tmp_path)):
        frame = source.top_k([[1]], 2).to_pandas(ids[1:])
        assert frame["key"].astype("uint64").tolist() == ids.tolist()
        assert frame["query"].tolist() == [2**63 + 5] * 2
        with pytest.raises(KeyError, match=str(2**63 + 6)):
            source[2**63 + 6]


@pytest.mark.one_store
@pytest.mark.parametrize("key", [b"a", 1])
def test_the_light_table_takes_narrow_floats(key, tmp_path):
    table = table_of([[1, 2]], [key], key_dtype="int64" if key == 1 else "string")
    lite, missing = opened(table, tmp_path), np.float32("nan")
    assert lite.contains([key, missing]).tolist() == [True, False]
    assert [own.tolist() for own in lite.contains([[key], missing])] == [[True], []]
    assert lite.top_k(tf.constant([1, 1], tf.bfloat16).numpy(), 1).scores == 3
    with pytest.raises(ValueError, match="between 1 and 1048576"):
        lite.top_k([1, 1], 2**63)


@pytest.mark.one_store
def test_rows_that_cannot_fit_are_refused_before_their_memory_is_mapped():
    table, before = carls.Table(2**14, key_dtype="int64"), resident("VmPeak")
    with pytest.raises(tf.errors.ResourceExhaustedError, match="Adding 8388608 rows"):
        table.add(tf.range(2**23, dtype=tf.int64))
    assert resident("VmPeak") - before < 4096 * MB
    table.add(tf.zeros(2**23, tf.int64))
    assert len(table) == 1

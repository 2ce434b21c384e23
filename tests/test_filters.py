"""Tags, filters, and the searches that are built on them, against plain Python."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from servers import tables_on
from support import count, eager_and_traced, gaussian, names, plain_table, saved_bytes, table_of

import carls_ops as carls

SHARES = {"most": 0.97, "half": 0.5, "tenth": 0.1, "rare": 0.002, "a": 0.3, "b": 0.3, "\xe9": 0.3}


class Shop:
    """A table of small integers, whose scores are exact and often tie, with tags and counts."""

    def __init__(self, size, seed=0):
        self.random = np.random.default_rng(seed)
        self.rows = self.random.integers(-9, 10, (size, 6))
        self.counts = self.random.zipf(1.5, size) % 50
        self.has = {tag: self.random.random(size) < share for tag, share in SHARES.items()}
        self.table = carls.Table(6, key_dtype="int64")
        order = self.random.permutation(size)
        self.table.assign(order, self.rows[order], counts=self.counts[order])
        for tag, rows in self.has.items():
            self.table.tag(np.flatnonzero(rows), tag)

    def keys(self, *shape):
        return self.random.integers(-1, len(self.rows) + 5, shape).tolist()

    def drawn_filters(self, queries):
        random, size = self.random, len(self.rows)

        def tags():
            return random.choice([*SHARES, "", "unknown"], random.choice([0, 1, 1, 2, 7])).tolist()

        def lists(draw):
            return [draw() for _ in range(random.choice([1, queries]))]

        makers = {
            "allow": lambda: self.keys(random.choice([0, 40, 3 * size])),
            "deny": lambda: self.keys(random.choice([0, 3, 3 * size])),
            "exclude": lambda: lists(lambda: self.keys(random.choice([0, 5, size // 4]))),
            "among": lambda: lists(lambda: self.keys(random.choice([0, 30, size // 4]))),
            "with_tags": lambda: lists(lambda: tags()[:2]),
            "with_any_tag": lambda: lists(tags),
            "without_tags": lambda: lists(tags),
        }
        filters = {name: make() for name, make in makers.items() if random.random() < 0.3}
        return filters | ({"fallback": None} if random.random() < 0.5 else {})

    def expected(self, queries, k, fallback="popular", **filters):
        keys = np.arange(len(self.rows))
        results = []
        for q, query in enumerate(queries):
            passes = np.ones(len(keys), bool)
            for name, given in filters.items():
                own = given if name in ("allow", "deny") else given[q % len(given)]
                if not name.startswith("with"):
                    passes &= np.isin(keys, own) == (name in ("allow", "among"))
                elif held := [self.has.get(tag, keys < 0) for tag in own if tag]:
                    combined = np.all(held, 0) if name == "with_tags" else np.any(held, 0)
                    passes &= combined != (name == "without_tags")
                elif name == "with_any_tag":
                    passes[:] = False
            ranks = self.counts if fallback and not query.any() else self.rows @ query
            best = keys[passes][np.argsort(-ranks[passes], kind="stable")][:k]
            missing = k - len(best)
            results.append(
                ([*best, *[-1] * missing], [*self.rows[best] @ query, *[-np.inf] * missing])
            )
        return [list(part) for part in zip(*results, strict=True)]

    def queries(self, number):
        return self.random.integers(-9, 10, (number, 6)) * (self.random.random((number, 1)) < 0.8)


def lists_of(result):
    return [
        part.to_list() if isinstance(part, tf.RaggedTensor) else part.numpy().tolist()
        for part in result
    ]


def test_any_mix_of_filters_applies_before_the_best_are_taken():
    shop = Shop(300)
    for _ in range(60):
        queries, k = shop.queries(shop.random.choice([1, 3, 40])), shop.random.choice([1, 7, 60])
        filters = shop.drawn_filters(len(queries))
        found = shop.table.top_k(queries, k, **filters)
        assert lists_of(found) == shop.expected(queries, k, **filters), list(filters)


@pytest.mark.one_store
def test_an_export_and_a_traced_search_take_every_filter(tmp_path):
    shop = Shop(200, seed=1)
    queries, module, cases = shop.queries(5), tf.Module(), []
    while len({name for case in cases for name in case}) < 8 or len(cases) < 5:
        cases.append(shop.drawn_filters(len(queries)))

    def serve(inputs, keys):
        table = shop.table
        return (
            [table.top_k(inputs, 9, recall=0.5, **case) for case in cases],
            table.top_k(inputs, 3, with_tags="half", with_any_tag=["a", "b"], among=keys[None]),
            table.neighbors(keys, 4, similarity="dot", without_tags="a"),
            table.neighbors(keys, 4, similarity="dot", fallback="popular"),
            (table.score(inputs, keys), table.tags(keys).to_tensor(), *table.most_common(500)),
        )

    signature = [tf.TensorSpec([None, 6]), tf.TensorSpec([None], tf.int64)]
    module.serve = tf.function(serve, input_signature=signature)
    arguments = tf.constant(queries, tf.float32), tf.constant([3, -1, 999, 7, 3], tf.int64)
    traced = module.serve(*arguments)
    assert [lists_of(own) for own in traced[0]] == [
        shop.expected(queries, 9, **case) for case in cases
    ]
    carls.export(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    served = loaded.serve(*arguments)
    assert lists_of(tf.nest.flatten(served)) == lists_of(tf.nest.flatten(traced))


def test_the_layer_takes_the_options_and_keeps_them(tmp_path):
    shop = Shop(100)
    queries, tags = shop.queries(8), [["a"], ["b"]] * 4
    inputs = keras.Input([6]), keras.Input([None], dtype="string")
    layer = carls.layers.TopK(shop.table, 4, recall=0.9, fallback="popular")
    keras.Model(inputs, layer(inputs[0], with_tags=inputs[1], deny=[1, 2])).save(
        tmp_path / "m.keras"
    )
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert model.layers[-1].recall == 0.9
    expected = shop.expected(queries, 4, "popular", with_tags=tags, deny=[1, 2])
    assert lists_of(model((tf.constant(queries, tf.float32), tf.constant(tags)))) == expected


@pytest.mark.parametrize(
    ("keys", "tags", "expected"),
    [
        (["p", "q"], "x", [[b"x"], [b"x"]]),
        (["p", "q"], ["y", ""], [[b"y"], []]),
        (["p", "q"], [["y", "x", "y"], ["", "z", None]], [[b"x", b"y"], [b"z"]]),
        (["p", "q"], [["y", "x"], []], [[b"x", b"y"], []]),
        (["p", "q"], [["y", "x"]], [[b"x", b"y"]] * 2),
        (["p", "", "p"], ["y", "z", "x"], [[b"x", b"y"], [], [b"x", b"y"]]),
        ("p", ["y", b"\xff\0"], [b"y", b"\xff\0"]),
        ([["p", "q"]], [["x", "y"]], [[[b"x"], [b"y"]]]),
        ([["p"], ["q"]], [[["x", "y"]], [["z"]]], [[[b"x", b"y"]], [[b"z"]]]),
        ([["p", "q"], []], [["x", "y"], []], [[[b"x"], [b"y"]], []]),
        ([["p"], ["q", "r"]], [[["x", "y"]], [[], ["z"]]], [[[b"x", b"y"]], [[], [b"z"]]]),
        ([], "x", []),
    ],
)
@eager_and_traced
def test_tags_come_in_any_shape(keys, tags, expected, wrap):
    table = carls.Table(2)
    table.add(keys)
    assert wrap(lambda: table.tag(keys, tags))() == 0
    assert lists_of([wrap(lambda: table.tags(keys))()]) == [expected]
    assert len(table) == len(set(tf.nest.flatten(keys)) - {""})
    wrap(lambda: table.untag(keys, tags))()
    assert tf.size(table.tags(keys)) == 0


def test_untagging_makes_no_row():
    table = carls.Table(2)
    table.untag(["other"])
    assert len(table) == 0


def test_tags_follow_their_rows_through_removals():
    random, table, model = np.random.default_rng(0), plain_table(1, key_dtype="int64"), {}
    for _ in range(150):
        keys = random.integers(700, size=random.choice([1, 30, 400])).tolist()
        tag, change = f"t{random.zipf(1.6) % 9}".encode(), random.choice(5)
        if change < 2:
            table.add(keys)
        if change < 3:
            (table.tag if change < 2 else table.untag)(keys, tag)
        else:
            (table.untag if change == 3 else table.remove)(keys)
        for key in keys:
            own = model.get(key, set())
            model[key] = own | {tag} if change < 2 else own - {tag} if change == 2 else set()
        assert table.tags(range(700)).to_list() == [
            sorted(model.get(key, ())) for key in range(700)
        ]
        without = set(table.top_k([1], 700, without_tags=tag).keys.numpy())
        having = set(table.top_k([1], 700, with_tags=tag).keys.numpy()) - {-1}
        assert having == {key for key, own in model.items() if tag in own}
        assert len(without - {-1}) + len(having) == len(table)


def test_tags_survive_every_way_of_saving(tmp_path):
    table = Shop(500).table
    table.remove(range(0, 500, 7))
    table.save(tmp_path / "t")
    restored, checkpointed = (carls.Table(6, key_dtype="int64") for _ in range(2))
    restored.add([1, 7])
    restored.tag([1, 7], "lost")
    restored.restore(table.snapshot(), optimizer_state=False)
    path = tf.train.Checkpoint(table=table).save(tmp_path / "checkpoint")
    tf.train.Checkpoint(table=checkpointed).restore(path).assert_consumed()
    loaded = carls.Table.load(tmp_path / "t")
    for other in (
        restored,
        checkpointed,
        loaded,
        pickle.loads(pickle.dumps(table)),
        copy.deepcopy(table),
    ):
        assert other.tags(range(500)).to_list() == table.tags(range(500)).to_list()
        assert other.stats()["bytes"] == table.stats()["bytes"]


@pytest.mark.one_store
def test_tags_pass_between_sharded_and_whole_tables():
    whole = Shop(300).table
    expected = whole.tags(range(300)).to_list()
    with tables_on("sharded"):
        sharded = carls.Table(6, key_dtype="int64")
    sharded.restore(whole.snapshot())
    whole.untag(range(300))
    whole.restore(sharded.snapshot())
    assert sharded.tags(range(300)).to_list() == whole.tags(range(300)).to_list() == expected


def test_a_table_whose_tags_have_gone_saves_as_one_that_never_had_any():
    table = table_of(gaussian(9, 2))
    before = saved_bytes(table)
    table.tag(names(9), "x")
    assert saved_bytes(table) != before
    table.untag(names(9))
    assert saved_bytes(table) == before


@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_neighbors_are_the_top_k_of_a_keys_row_without_it(similarity):
    table = table_of(gaussian(50, 4), initializer=carls.initializers.constant([1] * 4))
    keys, options = ["k3", "k7"], {"similarity": similarity, "deny": ["k1"]}
    expected = lists_of(
        table.top_k(table.lookup(keys), 60, exclude=[["k3", "k2"], ["k7"]], **options)
    )
    found = lists_of(
        table.neighbors([*keys, "unknown", ""], 60, exclude=[["k2"], [], [], []], **options)
    )
    assert [part[:2] for part in found] == expected
    assert [part[2:] for part in found] == [[[b""] * 60] * 2, [[-np.inf] * 60] * 2]
    ragged = table.neighbors([["k3"], [], ["unknown", "k7"]], 1, **options)
    assert ragged.keys.to_list() == [[found[0][0][:1]], [], [[b""], found[0][1][:1]]]
    count(table, ["k9", "k9", "k4"])
    assert lists_of(table.neighbors("unknown", 2, fallback="popular")) == [[b"k9", b"k4"], [0, 0]]


@pytest.mark.parametrize("similarity", ["dot", "cosine"])
@eager_and_traced
def test_score_gives_the_bits_that_top_k_does(similarity, wrap):
    sizes = 10.0 ** np.random.default_rng(0).uniform(-30, 18, (3000, 1))
    table, inputs = table_of(gaussian(3000, 37) * sizes), gaussian(2, 3, 37, seed=1)
    keys, scores = table.top_k(inputs, 3002, similarity=similarity)
    score = wrap(lambda *arguments: table.score(*arguments, similarity=similarity))
    np.testing.assert_array_equal(score(inputs, keys), scores)
    np.testing.assert_array_equal(score(inputs, keys[..., 0]), scores[..., 0])
    chosen = gaussian(2, 3, 3002) > 2
    for part in (0, slice(None)):
        found = score(inputs[part], tf.ragged.boolean_mask(keys[part], chosen[part]))
        assert found.to_list() == tf.ragged.boolean_mask(scores[part], chosen[part]).to_list()
    assert score(inputs[0, 0], "unknown") == -np.inf


def test_most_common_follows_training_assignment_and_removal():
    random, table = np.random.default_rng(0), plain_table(1, key_dtype="int64")
    assert lists_of(table.most_common(3)) == [[], []]
    table.add(random.permutation(20_000))
    for _ in range(30):
        keys = random.integers(30_000, size=200)
        count(table, keys[random.zipf(1.3, 400) % 200])
        table.assign(keys[:9], np.ones((9, 1)), counts=random.integers(300, size=9))
        table.remove(table.most_common(9).keys[::4])
        keys = table.to_tensors()[0].numpy()
        counts = table.counts(keys).numpy()
        best = np.lexsort([keys, -counts])[: (n := random.choice([1, 20, 40_000]))]
        assert lists_of(table.most_common(n)) == [keys[best].tolist(), counts[best].tolist()]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda t, x: t.top_k(x, 1, exclude=["a", "b", "c"]), ValueError, r"shape \(3,\).*deny"),
        (lambda t, x: t.top_k(x, 1, among=[["a"]] * 3), ValueError, r"among has shape \(3, 1\)"),
        (lambda t, x: t.top_k(x, 1, deny=[["a"]]), ValueError, "deny has shape .* one list"),
        (lambda t, x: t.top_k(x, 1, with_tags=[1]), TypeError, "with_tags has dtype int.*tags"),
        (
            lambda t, x: t.top_k(x, 1, with_any_tag=[["a"]] * 3),
            ValueError,
            "with_any_tag has shape",
        ),
        (lambda t, x: t.top_k(x, 1, fallback="best"), ValueError, "fallback is 'best'"),
        (lambda t, x: t.top_k(x, 1, recall=0), ValueError, "recall is 0"),
        (lambda t, x: t.top_k(x, 1, recall=95), ValueError, "recall is 95"),
        (lambda t, x: t.top_k(x, 1, recall=np.nan), ValueError, "recall is nan"),
        (lambda t, x: t.top_k(x, 1, recall=True), TypeError, "recall is True"),
        (lambda t, x: t.score(x, ["a"] * 3), ValueError, r"keys has shape \(3,\)"),
        (lambda t, x: t.score(x * np.inf, ["a"] * 2), tf.errors.InvalidArgumentError, "inputs"),
        (lambda t, x: t.most_common(0), ValueError, "n is 0"),
        (lambda t, x: t.build_index(similarity="l2"), ValueError, "similarity is 'l2'"),
        (
            lambda t, x: t.tag(["a", "b"], ["x"] * 3),
            ValueError,
            r"tags has shape \(3,\), but for keys",
        ),
        (lambda t, x: t.tag(["a", "b"], None), TypeError, "tags is None"),
        (
            lambda t, x: t.tag(["a", "b"], ["x", "y" * 65537]),
            tf.errors.InvalidArgumentError,
            "a tag of 65537",
        ),
    ],
)
def test_bad_calls_name_their_cause_and_change_nothing(call, error, text):
    table = table_of(gaussian(3, 2))
    before = saved_bytes(table)
    with pytest.raises(error, match=text):
        call(table, np.ones((2, 2)))
    assert saved_bytes(table) == before


def test_what_only_a_run_can_show_is_checked_then():
    table, inputs = table_of(gaussian(3, 2)), tf.ones([2, 2])
    search = tf.function(
        lambda exclude, recall: table.top_k(inputs, 3, exclude=exclude, recall=recall).keys,
        input_signature=[tf.TensorSpec([None, None], tf.string), tf.TensorSpec([])],
    )
    assert search([["k0", "k1"]], 0.5).numpy().tolist() == [[b"k2", b"", b""]] * 2
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"exclude has shape \[3,1\].*deny"):
        search([["k0"]] * 3, 0.5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="recall is 2"):
        search([["k0"]], 2)
    assert (
        table.sample(inputs, 2, exclude=[["k0", "k1"]]).keys.numpy().tolist() == [[b"k2", b""]] * 2
    )

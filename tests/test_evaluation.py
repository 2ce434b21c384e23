"""`carls.evaluate`, and the layers' NDCG and MRR."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import eager_and_traced, gaussian, names, state_of, table_of

import carls_ops as carls


def measures(ranking, positives, k):
    ranks = [rank for rank, key in enumerate(ranking[:k], 1) if key in positives]
    ideal = sum(1 / np.log2(rank + 1) for rank in range(1, min(k, len(positives)) + 1))
    return {
        f"recall_at_{k}": len(ranks) / len(positives),
        f"ndcg_at_{k}": sum(1 / np.log2(rank + 1) for rank in ranks) / ideal,
        f"mrr_at_{k}": 1 / ranks[0] if ranks else 0,
    }


class Case:
    """Lists hold repeats, padding and keys without a row, and some are empty."""

    def __init__(self, queries, rows=25):
        random = np.random.default_rng(queries)
        self.keys, self.rows, self.counts = names(rows), gaussian(rows, 4), random.permutation(rows)
        self.table = carls.Table(4)
        self.table.assign(self.keys, self.rows, counts=self.counts)
        self.queries = gaussian(queries, 4, seed=1)
        pool = [*self.keys, b"absent", b""]
        self.positives, self.exclude = (
            [random.choice(pool, random.integers(7)).tolist() for _ in range(queries)] for _ in "pe"
        )

    def figures(self, scores, cutoffs, prefix=""):
        found = []
        for own, positives, exclude in zip(scores, self.positives, self.exclude, strict=True):
            ranking = [self.keys[i] for i in np.argsort(-own) if self.keys[i] not in exclude]
            if wanted := set(positives) - {b""}:
                found.append(
                    {n: v for k in cutoffs for n, v in measures(ranking, wanted, k).items()}
                )
        return {prefix + name: np.mean([each[name] for each in found]) for name in found[0]}


@eager_and_traced
@pytest.mark.parametrize(("queries", "similarity"), [(9, "cosine"), (1500, "dot")])
def test_the_figures_follow_their_definitions(wrap, queries, similarity):
    case, cutoffs = Case(queries), (1, 3, 40)
    norms = np.linalg.norm(case.rows, axis=1) if similarity == "cosine" else 1
    expected = case.figures(case.queries @ case.rows.T / norms, cutoffs)
    expected |= case.figures([case.counts] * queries, cutoffs, "popular_")
    before = state_of(case.table)
    positives, exclude = tf.ragged.constant(case.positives), tf.ragged.constant(case.exclude)
    options = {"k": cutoffs, "exclude": exclude, "similarity": similarity}
    found = wrap(lambda: carls.evaluate(case.table, case.queries, positives, **options))()
    assert {name: float(value) for name, value in found.items()} == pytest.approx(expected, 1e-5)
    assert state_of(case.table) == before


def test_the_layers_metrics_are_the_same_and_come_back_from_a_file(tmp_path):
    case = Case(50)
    data = [case.queries] + [
        tf.ragged.constant(x).to_tensor() for x in (case.positives, case.exclude)
    ]
    inputs = [keras.Input([4]), *(keras.Input([None], dtype="string") for _ in range(2))]
    loss = carls.layers.SampledSoftmax(
        case.table, 9, recall_at=[2, 5], ndcg_at=[2, 5], mrr_at=[5, 2]
    )
    model = keras.Model(inputs, loss(*inputs[:2], exclude=inputs[2]))
    model.compile()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    found = loaded.evaluate(data, batch_size=16, return_dict=True, verbose=0)
    del found["loss"]
    assert found == pytest.approx(case.figures(case.queries @ case.rows.T, (2, 5)), 1e-5)


def test_queries_may_have_more_axes_and_share_what_they_exclude():
    table = table_of([[3], [2], [1]], [7, 8, 9], key_dtype="int64")
    queries, positives = tf.ones([2, 2, 1]), [[7, 8], [9, -1]]
    assert carls.evaluate(table, queries, positives, k=2)["mrr_at_2"] == pytest.approx(1.5 / 3)
    figures = carls.evaluate(table, queries[0], [8, 8], k=1, exclude=[[7]])
    assert figures["recall_at_1"] == 1
    assert type(figures["recall_at_1"]) is float


@pytest.mark.parametrize(
    ("query", "positive", "warning"),
    [(1, "a", None), (-1, "a", "most counted keys alone reach 1.0000"), (1, "", "has a positive")],
)
def test_a_model_below_popularity_is_reported(caplog, query, positive, warning):
    table = carls.Table(1)
    table.assign(["a", "b"], [[1], [-1]], counts=[5, 1])
    carls.evaluate(table, [[query]], [positive], k=1)
    said = [record.message for record in caplog.records if record.name == "carls_ops"]
    assert [warning in message for message in said] == [True] * bool(warning)


@pytest.mark.one_store
def test_long_work_shows_its_progress(monkeypatch, capsys):
    table = table_of([[1]], name="items")
    carls.evaluate(table, [[1]], ["k0"])
    assert "Evaluating" not in capsys.readouterr().err
    monkeypatch.setattr(carls._models.evaluation._progress, "QUIET_SECONDS", 0)
    carls.evaluate(table, [[1]], ["k0"])
    log = capsys.readouterr().err
    assert "Evaluating items: 100%" in log
    assert "\r" not in log.lstrip("\r")
    assert "\x1b" not in log


@pytest.mark.one_store
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"table": "items"}, TypeError, "table"),
        ({"k": []}, ValueError, r"k is \[\]"),
        ({"k": 0}, ValueError, "k is 0"),
        ({"k": 2.5}, TypeError, "2.5"),
        ({"similarity": "l2"}, ValueError, "l2"),
        ({"queries": [[1, 2]]}, ValueError, "queries"),
        ({"positive_keys": ["a", "b", "c"]}, ValueError, "positive_keys"),
        ({"exclude": [["a"], [], ["b"]]}, ValueError, "exclude"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    given = {"table": table_of([[1]]), "queries": [[1], [2]], "positive_keys": ["a", "b"]}
    with pytest.raises(error, match=message):
        carls.evaluate(**given | arguments)


@eager_and_traced
@pytest.mark.parametrize("exclusion", [None, "each", "all"])
@pytest.mark.parametrize("has_recent", [False, True])
def test_the_baselines_follow_their_definitions(wrap, exclusion, has_recent):
    random, case = np.random.default_rng(0), Case(12)
    case.keys = [key.decode() for key in case.keys]
    keys = [*case.keys, "", "no row"]

    def lists(count, most):
        return [random.choice(keys, random.integers(most)).tolist() for _ in range(count)]

    recent, history = random.choice(keys, 40).tolist(), lists(12, 14)
    positives = [[*own, case.keys[0]] for own in lists(12, 6)]
    left_out = {None: [[]], "each": lists(12, 4), "all": [case.keys[1:5]]}[exclusion]
    denied = {"", *(left_out[0] if exclusion == "all" else ())}
    lately = sorted(dict.fromkeys(recent[::-1]), key=lambda key: -recent.count(key))
    popular = lately if has_recent else [case.keys[at] for at in np.argsort(-case.counts)]
    popular = [key for key in popular if key not in denied]

    expected = {"recent_": [], "repeat_": []}
    for place, (own, wanted) in enumerate(zip(history, positives, strict=True)):
        order = [key for key in dict.fromkeys(popular + own[::-1]) if key in own + popular[:5]]
        rankings = {"recent_": lately, "repeat_": sorted(order, key=lambda key: -own.count(key))}
        for by, ranking in rankings.items():
            kept = [
                key for key in ranking if key not in {*denied, *left_out[place % len(left_out)]}
            ]
            expected[by].append(measures(kept, set(wanted) - {""}, 5))

    options = {"recent": recent if has_recent else None, "exclude": left_out if exclusion else None}
    figures = wrap(
        lambda: carls.evaluate(case.table, case.queries, positives, k=5, history=history, **options)
    )()
    assert ("recent_recall_at_5" in figures) == has_recent
    for by in ["repeat_", "recent_"][: 1 + has_recent]:
        for name in expected[by][0]:
            mean = np.mean([own[name] for own in expected[by]])
            assert float(figures[by + name]) == pytest.approx(mean, abs=1e-6)


def test_a_model_below_its_users_repeats_is_reported(caplog):
    table = table_of([[1.0], [2.0]], ["tea", "jam"])
    carls.evaluate(table, [[1.0]], ["tea"], k=1, history=[["tea"]])
    assert "each query's earlier keys alone reach 1.0000" in caplog.text

"""`carls.Recommender` on made-up shops, whose right answers are known."""

import collections
import json
import pickle
import urllib.error
import urllib.request
from unittest import mock

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from servers import wait_until
from support import run_python

import carls_ops as carls
from carls_ops._recommending import training

pytestmark = pytest.mark.one_store
SHELVES = ["tea", "tool", "toy", "sock", "lamp", "seed", "book", "soap"]
COLUMNS = {"time": "time", "session": "session", "text": "text"}
START = pd.Timestamp("2024-01-01")


def shop(days=range(40), seed=0):
    """Each of 160 customers keeps to a shelf of 15 items, and always takes their favourite."""
    random, lines = np.random.default_rng(seed), []
    for day in days:
        for user in random.choice(160, 24, replace=False):
            shelf = SHELVES[user % 8]
            for number in {user // 8 % 15, *random.choice(15, 3)}:
                time = START + pd.Timedelta(days=day)
                lines.append((f"{user:03}", f"{shelf}{number}", time, f"{day}/{user}", shelf))
    return pd.DataFrame(lines, columns=["user", "item", "time", "session", "text"])


def shelves_of(items):
    return set(items.str.rstrip("0123456789"))


def fitted(events, **columns):
    model = carls.Recommender(16, seed=0)
    return model, model.fit(events, **columns)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    model, report = fitted(shop(), **COLUMNS)
    model.items.tag([f"{shelf}{number}" for shelf in SHELVES for number in range(8)], "in stock")
    path = tmp_path_factory.mktemp("shop")
    assert model.publish(path) == 1
    return model, report, path


@pytest.fixture
def model(published):
    return published[0]


@pytest.fixture
def hasty(monkeypatch):
    """For tests of what is read and kept, and not of what is learned."""
    for kind, recipe in training.RECIPES.items():
        monkeypatch.setitem(training.RECIPES, kind, recipe._replace(least_epochs=1, most_epochs=1))


def test_a_customer_gets_their_favourite_and_then_their_shelf(model):
    assert isinstance(model, keras.Model)
    users = [f"{user:03}" for user in range(160)]
    best = model.recommend(users, 5)
    assert list(best.columns) == ["user", "rank", "item", "score"]
    assert best["user"].tolist() == np.repeat(users, 5).tolist()
    assert best["rank"].tolist() == [1, 2, 3, 4, 5] * 160
    assert (best.groupby("user")["score"].diff().dropna() <= 0).all()
    favourites = [f"{SHELVES[user % 8]}{user // 8 % 15}" for user in range(160)]
    assert (best["item"][::5] == favourites).mean() > 0.85
    for user, own in best.groupby("user"):
        assert shelves_of(own["item"]) == {SHELVES[int(user) % 8]}


def test_the_report_has_the_baselines_and_a_verdict(published):
    figures = (report := published[1]).figures["recall@20"]
    assert list(figures.index) == ["recommender", "popularity", "recent popularity", "own repeats"]
    assert figures["recommender"] > 0.99 > figures["own repeats"] > 0.6 > figures["popularity"]
    assert "ndcg@10" in str(report)
    report = type(report)(report.summary, report.figures.copy())
    report.figures[:] = [[0.5], [0.1], [0.2], [0.3]]
    assert str(report).endswith("No baseline did better.")
    report.figures.loc["own repeats", "ndcg@20"] = 0.6
    assert str(report).endswith("did better than the recommender: own repeats (ndcg@20).")


def test_repeats_can_be_left_out(model):
    events = shop()
    best = model.recommend(events["user"].unique(), 10, repeats=False)
    assert len(best) == 1600
    assert best.merge(events, on=["user", "item"]).empty


def test_a_basket_is_completed_without_its_own_items(model):
    best = model.recommend(None, 8, items=[["tea1", "tea2"], ["toy3", "unheard of"]])
    for place, shelf in enumerate(["tea", "toy"]):
        assert shelves_of(best[best["user"] == place]["item"]) == {shelf}
    assert not {"tea1", "tea2", "toy3"} & set(best["item"])
    assert "tea1" in model.recommend(None, 15, items=[["tea1"]], repeats=True)["item"].tolist()


def test_filters_hold_for_repeats_and_new_items_alike(model):
    def found(**filters):
        best = model.recommend(["000", "001"], 200, **filters)
        return [set(best[best["user"] == user]["item"]) for user in ("000", "001")]

    everything = set(shop()["item"])
    in_stock = {f"{shelf}{number}" for shelf in SHELVES for number in range(8)}
    assert found() == [everything] * 2
    assert found(with_tags="in stock") == [in_stock] * 2
    assert found(without_tags=[["in stock"], []]) == [everything - in_stock, everything]
    assert found(exclude=[["tea0"], []]) == [everything - {"tea0"}, everything]
    assert found(exclude={"tea0", "toy1"}) == [everything - {"tea0", "toy1"}] * 2
    assert found(among=[["tea0", "toy1"], ["soap2"]]) == [{"tea0", "toy1"}, {"soap2"}]
    assert found(allow=["tea0", "toy1"], deny=["toy1"]) == [{"tea0"}] * 2


def test_an_answer_does_not_depend_on_who_else_is_asked(model):
    users = ["007", "nobody", "100"] * 400
    together = model.recommend(users, 3, exclude=[[f"soap{at % 2}"] for at in range(1200)])
    alone = model.recommend(["100"], 3, exclude=[["soap1"]])
    pd.testing.assert_frame_equal(together[-3:].reset_index(drop=True), alone, atol=1e-4)
    assert model.recommend([]).empty


def test_similar_items_share_a_shelf(model):
    near = model.similar(["tea1", "unheard of", "lamp2"], 4, with_tags="in stock")
    assert list(near.columns) == ["item", "rank", "similar", "score"]
    assert near["item"].tolist() == ["tea1"] * 4 + ["lamp2"] * 4
    assert near["similar"].str[:-1].tolist() == ["tea"] * 4 + ["lamp"] * 4
    assert not (near["item"] == near["similar"]).any()


def ask(server, inputs, **fields):
    body = json.dumps({"inputs": inputs, **fields}).encode()
    with urllib.request.urlopen(f"{server.http_url}/v1/endpoints/recommend", body) as reply:
        return json.load(reply)


def test_a_server_a_loaded_model_and_the_command_answer_as_the_model_does(published):
    model, _, path = published
    loaded = carls.Recommender.load(path)
    cases = [
        ({"user": ["007", "nobody", "100"]}, {}),
        (
            {"user": ["007", None], "items": [["soap1"], ["toy1", "toy2"]]},
            {"with_tags": "in stock"},
        ),
        ({"items": [["tea1"]]}, {"exclude": [["tea2", "tea3"]]}),
    ]
    with carls.Server(follow=path, http_port=0) as server:
        for inputs, filters in cases:
            asked = {"users": inputs.get("user"), "k": 6, "items": inputs.get("items"), **filters}
            expected, reply = model.recommend(**asked), ask(server, inputs, k=6, **filters)
            pd.testing.assert_frame_equal(loaded.recommend(**asked), expected)
            assert np.ravel(reply["keys"]).tolist() == expected["item"].tolist()
            np.testing.assert_allclose(np.ravel(reply["scores"]), expected["score"], atol=1e-3)
        for inputs in ({}, {"users": ["007"]}, {"user": "007"}, {"user": [1.5]}):
            with pytest.raises(urllib.error.HTTPError, match="400"):
                ask(server, inputs)
    lines = run_python("-m", "carls_ops", "recommend", path, "007", "-k", 3).stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == model.recommend(["007"], 3)["item"].tolist()


def test_an_update_takes_new_users_and_items_and_forgets_nothing(published):
    model = carls.Recommender.load(published[2])
    before = model.recommend(["007"], 3)
    model.update(shop())  # It knows all of these.
    pd.testing.assert_frame_equal(model.recommend(["007"], 3), before, atol=1e-4)

    day = shop([40, 41, 42], seed=1).query("text == 'tea'")
    hit = day.drop_duplicates("session").assign(item="tea99", text=None)
    newcomer = day[:3].assign(user="newcomer", session="first", item=["toy1", "toy2", "toy3"])
    model.update(pd.concat([day, hit, newcomer]))
    assert "tea99" in model.recommend(None, 15, items=[["tea1"]])["item"].tolist()
    assert shelves_of(model.recommend(["newcomer"], 8)["item"]) == {"toy"}
    assert model.recommend(["nobody"], 1)["item"].str.startswith("tea").all()
    assert shelves_of(model.recommend(["007"], 8)["item"]) == {"soap"}

    model.update(pd.DataFrame({"item": ["lamp77", "odd"], "text": ["A brass LAMP!", "gizmo"]}))
    assert shelves_of(model.similar(["lamp77"], 5)["similar"]) == {"lamp"}
    assert "lamp77" in model.recommend(None, 15, items=[["lamp1"]])["item"].tolist()
    assert model.similar(["odd"]).empty
    model.update(newcomer[:1].assign(session="second", item="seed88", text="Seed"))
    assert shelves_of(model.similar(["seed88"], 5)["similar"]) == {"seed"}


def test_an_update_leaves_removed_items_out_and_is_undone_if_interrupted(published, monkeypatch):
    model = carls.Recommender.load(published[2])
    model.items.remove(["soap1"])
    before, day = model.recommend(["007"], 200), shop([40], seed=1).query("item != 'soap1'")
    with monkeypatch.context() as patch:
        patch.setattr(training.Trainer, "_batch", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            model.update(day)
    pd.testing.assert_frame_equal(model.recommend(["007"], 200), before, check_exact=True)
    assert model.update(day) == len(day)
    assert set(model.recommend(["007"], 200)["item"]) == set(shop()["item"]) - {"soap1"}


def test_sets_without_repeats_get_new_items_of_their_group():
    random = np.random.default_rng(0)
    lists = [20 * (user % 10) + random.permutation(20) - 1 for user in range(200)]
    events = pl.DataFrame(
        {"user": np.repeat(range(200), 12), "item": np.ravel([own[:12] for own in lists])}
    )
    best = fitted(events)[0].recommend(range(200), 8)
    assert best["item"].dtype == best["user"].dtype == np.int64
    hits = [set(own) & set(lists[user][12:]) for user, own in best.groupby("user")["item"]]
    assert np.mean(list(map(len, hits))) > 7.9


def test_a_sequence_is_continued_from_its_last_item():
    users, steps = np.divmod(np.arange(2400), 8)
    events = pa.table({"user": users, "item": (7 * users + steps) % 150, "time": steps})
    model, _ = fitted(events.take(np.random.default_rng(0).permutation(2400)), time="time")
    assert (model.recommend(range(300), 1)["item"] == (7 * np.arange(300) + 8) % 150).mean() > 0.95
    best = model.recommend([0, 0], 1, items=[[100, 101, 102], [100, 50, 51, 52]])
    assert best["item"].tolist() == [103, 53]


def test_what_is_popular_lately_wins_where_nothing_else_tells():
    random, times = np.random.default_rng(0), np.arange(6000)
    items = times // 1000 * 10 + random.integers(10, size=6000)
    events = pd.DataFrame({"user": random.integers(1500, size=6000), "item": items, "time": times})
    model, report = fitted(events, time="time")
    assert (model.recommend(range(1500), 5)["item"] >= 50).mean() > 0.9
    assert report.figures["recall@10"]["recommender"] > 0.9


def test_sessions_without_users_teach_what_goes_together():
    model, report = fitted(shop()[["session", "item"]], session="session")
    assert shelves_of(model.recommend(None, 10, items=[["seed4"]])["item"]) == {"seed"}
    assert report.figures["recall@20"]["recommender"] > 0.95


@pytest.mark.usefixtures("hasty")
def test_a_seed_repeats_and_a_refit_takes_the_archives_place(tmp_path):
    events = pd.DataFrame({"user": [1, 1, 2], "item": np.array([2**64 - 1, 7, 7], np.uint64)})
    (first, report), (second, _) = fitted(events), fitted(events)
    assert "Too few users" in str(report)
    pd.testing.assert_frame_equal(first.recommend([2]), second.recommend([2]), check_exact=True)
    assert first.recommend([2])["item"].tolist() == [2**64 - 1]

    first.publish(tmp_path)
    stale = carls.Recommender.load(tmp_path)
    with carls.Server(follow=tmp_path, http_port=0) as server:
        assert ask(server, {"user": [2]})["keys"] == [[str(2**64 - 1)]]
        second.fit(pd.DataFrame({"user": ["1", "1", "2"], "item": ["007", "7", "7"]}))
        assert second.publish(carls.Archive(tmp_path)) == 2
        wait_until(lambda: ask(server, {"user": [2]})["keys"] == [["007"]])
    assert carls.Recommender.load(tmp_path, 1).recommend([2])["item"].tolist() == [2**64 - 1]
    with pytest.raises(tf.errors.FailedPreconditionError):
        stale.publish(tmp_path)


def test_mistakes_are_named_and_change_nothing(model, tmp_path):
    before = model.recommend(["007"])
    with pytest.raises(ValueError, match="must have one column 'time'"):
        model.update(shop().drop(columns="time"))
    with pytest.raises(ValueError, match="different units: 45400 and 1"):
        model.update(shop().assign(time=45400))
    with pytest.raises(ValueError, match="no two have the same user"):
        model.fit(pd.DataFrame({"user": [1, 2], "item": [1, 2]}))
    with pytest.raises(TypeError, match="a pandas, Polars or Arrow frame"):
        model.fit("events.csv")
    with pytest.raises(ValueError, match="items is for 2 users, not 3"):
        model.recommend(["1", "2", "3"], items=[["tea1"], ["tea2"]])
    with pytest.raises(TypeError, match="in_stock"):
        model.recommend(["007"], in_stock=True)
    with pytest.raises(ValueError, match="learned nothing yet"):
        carls.Recommender().recommend(["007"])
    with pytest.raises(ValueError, match="saved with publish"):
        pickle.dumps(model)
    with pytest.raises(tf.errors.NotFoundError, match="holds no recommender"):
        carls.Recommender.load(tmp_path)
    pd.testing.assert_frame_equal(model.recommend(["007"]), before)


def test_the_command_fits_and_then_updates(tmp_path):
    events = shop(range(14)).rename(columns={"user": "Customer"})
    events["Customer"] = events["Customer"].astype(float).where(events["Customer"] != "001")
    events[-200:].to_parquet(tmp_path / "b.parquet")
    archive = tmp_path / "archive"

    def run(*arguments, check=True):
        return run_python("-m", "carls_ops", *arguments, check=check)

    options = "--user", "Customer", "--time", "time", "--session", "session"
    events[-400:].to_csv(tmp_path / "c.csv", index=False)
    output = run("fit", tmp_path / "c.csv", tmp_path / "b.parquet", "--archive", archive, *options)
    assert "from 400 events" in output.stdout
    assert "recent popularity" in output.stdout
    events.to_csv(tmp_path / "a.csv.gz", sep=";", date_format="%d.%m.%Y %H:%M", index=False)
    output = run("fit", tmp_path / "a.csv.gz", "--archive", archive).stdout
    assert f"of which {len(events) - 400} are new.\nPublished version 2" in output
    assert run("fit", tmp_path / "c.csv", "--archive", archive).stdout.endswith("0 are new.\n")

    user = int(events["Customer"].max())
    whole, decimal = (run("recommend", archive, own) for own in (user, float(user)))
    assert (whole.stdout, whole.stderr) == (decimal.stdout, "")
    assert whole.stdout.startswith(SHELVES[user % 8])
    assert "no events of user 'x'" in run("recommend", archive, "x").stderr
    refused = run("fit", tmp_path / "c.csv", "--archive", archive, "--item", "sku", check=False)
    assert refused.returncode == 1
    assert "c.csv must have one column 'sku'" in refused.stderr


@pytest.mark.usefixtures("hasty")
@pytest.mark.parametrize("seed", range(3))
def test_random_programs_keep_every_users_items(seed, tmp_path):
    """After any updates, publishes and loads, just a user's own items are left out."""
    random, seen = np.random.default_rng(seed), collections.defaultdict(set)
    columns = [{}, {"time": "time"}, {"time": "time", "session": "session"}][seed]
    spelled = [int, "{:03}".format, str][seed]

    def events(count, size):
        users, items, times = random.integers([[size], [size], [50]], size=(3, count))
        frame = pd.DataFrame({"user": users, "item": list(map(spelled, items)), "time": times})
        for user, item in zip(frame["user"], frame["item"], strict=True):
            seen[user].add(item)
        return frame.assign(session=users * 10 + times // 25, time=times // (1 + 24 * (seed == 2)))

    model, _ = fitted(events(300, 20), **columns)
    for step in range(5):
        if random.random() < 0.7:
            model.update(events(random.choice([0, 1, 40]), 22 + 2 * step))
        if step % 2:
            model.publish(tmp_path)
            model = carls.Recommender.load(tmp_path)
        everything = set().union(*seen.values())
        best = model.recommend(list(seen), 100, repeats=False).groupby("user")["item"].agg(set)
        assert {user: everything - best.get(user, set()) for user in seen} == seen

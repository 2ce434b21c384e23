"""`carls.Recommender` with its defaults, beside `implicit`'s ALS tuned on validation data."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import carls_ops as carls
from benchmarks import recommending_tasks as tasks
from benchmarks.recommending_tasks import DAY, Split, Task
from carls_ops._recommending import training

SEEDS = (0, 1, 2)
Figures = dict[str, float]


def _grid(**values: tuple[float, ...]) -> list[Figures]:
    return [dict(zip(values, own, strict=True)) for own in itertools.product(*values.values())]


# A half-life is in days, or on Beauty in a user's events.
GRIDS = {
    "gowalla": _grid(factors=(256,), alpha=(10, 30), regularization=(20, 60)),
    "beauty": _grid(factors=(128,), alpha=(30, 100), regularization=(50,), half_life=(1, 3)),
    "movies": _grid(factors=(16, 64), alpha=(3, 10), regularization=(50,), half_life=(30,)),
    "retail": _grid(factors=(128,), alpha=(5, 20), regularization=(30, 100), half_life=(20, 60)),
}


def _shown(name: str, figures: Figures) -> Figures:
    print(f"  {name}:", ", ".join(f"{what} {own:.4g}" for what, own in figures.items()), flush=True)
    return figures


def _timed(work: Callable[[], Any]) -> Figures:
    start = time.perf_counter(), time.process_time()
    work()
    return {"seconds": time.perf_counter() - start[0], "cpu": time.process_time() - start[1]}


def _answered(model: carls.Recommender, task: Task) -> Figures:
    if task.given is None:
        users = task.wanted["user"].unique()
        return task.figures(model.recommend(users, task.k, repeats=task.repeats))
    baskets = task.given.groupby("user")["item"].agg(list)
    best = model.recommend(None, task.k, items=baskets)
    return task.figures(best.assign(user=baskets.index[best["user"]]))


def _ours(split: Split, title: str = "ours") -> dict[str, Figures]:
    runs = []
    for seed in SEEDS:
        model = carls.Recommender(split.dim, seed=seed)
        times = _timed(lambda: model.fit(split.events, **split.columns))  # noqa: B023
        runs.append({name: _answered(model, task) | times for name, task in split.tasks.items()})
    means = {name: pd.DataFrame(run[name] for run in runs).mean().to_dict() for name in split.tasks}
    return {name: _shown(f"{title}, {name}", own) for name, own in means.items()}


def _als(split: Split, name: str, settings: Figures, python: Path, output: Path) -> Figures:
    task, owner = split.tasks[name], "user" if split.tasks[name].given is None else "session"
    events = split.events.dropna(subset=owner)
    (rows, owners), (items, keys) = events[owner].factorize(), events["item"].factorize()
    if "time" not in events:
        ages = np.zeros(len(events))
    elif pd.api.types.is_datetime64_any_dtype(events["time"]):
        ages = (events["time"].max() - events["time"]) / DAY
    else:
        ages = events.groupby("user").cumcount(ascending=False)
    arrays = {"rows": rows, "items": items, "ages": ages, "item_count": len(keys)}
    if task.given is None:
        users = task.wanted["user"].unique()
        arrays["asked"] = owners.get_indexer(users)
    else:
        given = task.given[task.given["item"].isin(keys)]
        arrays["given_rows"], users = given["user"].factorize()
        arrays["given_items"] = keys.get_indexer(given["item"])
    source, target = output / "als_input.npz", output / "als_output.npz"
    np.savez(source, **arrays, k=task.k, repeats=task.repeats)
    peer = Path(__file__).with_name("implicit_peer.py")
    subprocess.run([python, peer, source, target, json.dumps(settings)], check=True)
    found = np.load(target)
    best = pd.DataFrame({"user": np.repeat(users, task.k), "item": keys[found["best"].ravel()]})
    figures = task.figures(best.assign(rank=best.index % task.k + 1))
    return figures | dict(zip(("seconds", "cpu"), found["seconds"].tolist(), strict=True))


def race(name: str, data: Path, python: Path, output: Path) -> dict[str, Any]:
    validation, test = (getattr(tasks, name)(data, is_test) for is_test in (False, True))
    results = {"ours": _ours(test), "als": {}}
    for task in test.tasks:
        recalls = [_als(validation, task, own, python, output)["recall"] for own in GRIDS[name]]
        settings = GRIDS[name][np.argmax(recalls)]
        figures = _als(test, task, settings, python, output) | settings
        results["als"][task] = _shown(f"ALS, {task}", figures)
    if name == "gowalla":
        short = training.RECIPES["sets"]._replace(most_epochs=5)
        with mock.patch.dict(training.RECIPES, sets=short):
            results["short"] = _ours(test, "ours in 5 epochs")
    return results


def daily(data: Path) -> dict[str, Any]:
    """Updates a model on 30 days. After every fifth, each model predicts the next trading day."""
    lines, columns = tasks.invoices(data), tasks.RETAIL_COLUMNS
    dates = lines["time"].dt.normalize()
    days = dates.unique()[-31:]
    never, updated = (carls.Recommender(seed=0) for _ in range(2))
    for model in (never, updated):
        model.fit(lines[dates < days[0]], **columns)
    recalls, users, seconds = [], [], {"update": [], "refit": []}
    for count, (day, following) in enumerate(itertools.pairwise(days), 1):
        seconds["update"].append(_timed(lambda: updated.update(lines[dates == day]))["seconds"])  # noqa: B023
        if count % 5 == 0:
            events, refit = lines[dates <= day], carls.Recommender(seed=count)
            seconds["refit"].append(_timed(lambda: refit.fit(events, **columns))["seconds"])  # noqa: B023
            task = tasks.customers(events, lines[dates == following])
            models = {"never updated": never, "updated": updated, "refitted": refit}
            recalls.append({name: _answered(own, task)["recall"] for name, own in models.items()})
            users.append(task.wanted["user"].nunique())
    means = pd.DataFrame(recalls).apply(np.average, weights=users).to_dict()
    times = {name: float(np.mean(own)) for name, own in seconds.items()}
    return {"recall": _shown("recall", means), "seconds": _shown("seconds", times)}


def generated(count: int) -> pd.DataFrame:
    """A user has 25 events, mostly on one shelf of 100 items. An item has 10 on average."""
    random, shelves = np.random.default_rng(0), count // 1000
    users = random.integers(count // 25, size=count)
    shelf = np.where(random.random(count) < 0.8, users, random.integers(shelves, size=count))
    items = shelf % shelves * 100 + (100 * random.random(count) ** 1.5).astype(int)
    return pd.DataFrame({"user": users, "item": items, "time": np.arange(count)})


def scale(output: Path) -> dict[str, Any]:
    results = {}
    for count in (5_000_000, 50_000_000):
        generated(count).to_parquet(events := output / "events.parquet")
        archive, start = output / f"archive-{time.time_ns()}", time.perf_counter()
        command = [sys.executable, "-m", "carls_ops", "fit", events, "--time", "time"]
        process = subprocess.Popen([*command, "--archive", archive])
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        figures = {"seconds": time.perf_counter() - start, "gigabytes": usage.ru_maxrss / 1e6}
        figures["cpu"] = usage.ru_utime + usage.ru_stime
        results[count] = _shown(f"{count:,} events", figures)
        events.unlink()
        shutil.rmtree(archive)
    return results


def run(data: Path, python: Path, output: Path, only: str) -> dict[str, Any]:
    jobs = {name: partial(race, name, data, python, output) for name in GRIDS}
    jobs |= {"daily": partial(daily, data), "scale": partial(scale, output)}
    results = {}
    for name in (name for name in jobs if only in name):
        print(name, flush=True)
        results[name] = jobs[name]()
    return results

"""The public data sets, and the protocols under which recommenders are compared on them."""

import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

DAY = pd.Timedelta(days=1)
RETAIL_END = pd.Timestamp("2011-11-12")
RETAIL_COLUMNS = {"time": "time", "session": "session", "text": "text"}


class Task(NamedTuple):
    """To find `wanted` items for users. With `given`, those users are baskets that have begun."""

    wanted: pd.DataFrame
    k: int
    repeats: bool
    given: pd.DataFrame | None = None

    def figures(self, best: pd.DataFrame) -> dict[str, float]:
        """Returns the mean recall and NDCG of a frame of `user`, `rank` and `item`."""
        wanted = self.wanted[["user", "item"]].drop_duplicates()
        sizes, hits = wanted.groupby("user").size(), best.merge(wanted)
        ideal = np.cumsum(1 / np.log2(np.arange(self.k) + 2))[sizes.clip(upper=self.k) - 1]
        gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits["user"]).sum()
        return {
            "recall": (hits.groupby("user").size() / sizes).fillna(0).mean(),
            "ndcg": (gains.reindex(sizes.index, fill_value=0) / ideal).mean(),
        }


class Split(NamedTuple):
    events: pd.DataFrame
    columns: dict[str, str]
    tasks: dict[str, Task]
    dim: int | None = None


def _lists(path: Path) -> pd.DataFrame:
    with gzip.open(path, "rt") as file:
        lines = [(words[0], words[1:]) for words in map(str.split, file)]
    frame = pd.DataFrame(lines, columns=["user", "item"]).explode("item").dropna()
    return frame.astype(int).reset_index(drop=True)


def gowalla(data: Path, is_test: bool) -> Split:
    events, wanted = (_lists(data / f"gowalla/{name}.txt.gz") for name in ("train", "test"))
    if not is_test:
        shuffled = events[events["user"] % 7 == 0].sample(frac=1, random_state=0)
        wanted = shuffled[shuffled.groupby("user").cumcount() % 5 == 1]
        events = events.drop(wanted.index)
    return Split(events, {}, {"users": Task(wanted, 20, False)}, 64)


def _last_items(events: pd.DataFrame, k: int, is_test: bool) -> Split:
    later = events.groupby("user").cumcount(ascending=False) - (not is_test)
    is_wanted = (later == 0) & (events.groupby("user").cumcount() > 0)
    tasks = {"users": Task(events[is_wanted], k, False)}
    return Split(events[(later >= 0) & ~is_wanted], {"time": "time"}, tasks)


def beauty(data: Path, is_test: bool) -> Split:
    events = _lists(data / "beauty/sequences.txt.gz")
    return _last_items(events.assign(time=events.groupby("user").cumcount()), 10, is_test)


def movies(data: Path, is_test: bool) -> Split:
    names, path = ["user", "item", "rating", "time"], data / "movietweetings/ratings.dat"
    events = pd.read_csv(path, sep="::", names=names, dtype={"item": str}, engine="python")
    events["time"] = pd.to_datetime(events["time"], unit="s")
    return _last_items(events.sort_values("time", kind="stable"), 20, is_test)


def invoices(data: Path) -> pd.DataFrame:
    lines = pd.read_csv(
        data / "retail/events.csv.gz", dtype={"InvoiceNo": str}, parse_dates=["InvoiceDate"]
    )
    is_sale = (lines["Quantity"] > 0) & (lines["UnitPrice"] > 0)
    is_sale &= lines["StockCode"].str.match(r"\d{5}") & ~lines["InvoiceNo"].str.startswith("C")
    names = {"CustomerID": "user", "StockCode": "item", "InvoiceDate": "time"}
    lines = lines[is_sale].rename(columns=names | {"InvoiceNo": "session", "Description": "text"})
    return lines.drop_duplicates(["session", "item"])


def customers(events: pd.DataFrame, later: pd.DataFrame) -> Task:
    return Task(later[later["user"].isin(events["user"].dropna())], 20, True)


def retail(data: Path, is_test: bool) -> Split:
    lines, end = invoices(data), RETAIL_END - (0 if is_test else 28) * DAY
    events = lines[lines["time"] < end]
    later = lines[lines["time"].between(end, end + 28 * DAY, "left")]
    known = customers(events, later)
    pairs = (pd.MultiIndex.from_frame(own[["user", "item"]]) for own in (known.wanted, events))
    baskets = later.assign(user=later["session"]).sample(frac=1, random_state=0)
    baskets = baskets[baskets.duplicated("user", keep=False)]
    groups = baskets.groupby("user")["item"]
    is_given = groups.cumcount() < (groups.transform("size") // 2).clip(upper=5)
    tasks = {
        "customers": known,
        "new to them": Task(known.wanted[~next(pairs).isin(next(pairs))], 20, False),
        "baskets": Task(baskets[~is_given], 20, False, baskets[is_given]),
    }
    return Split(events, RETAIL_COLUMNS, tasks)

"""The recommender."""

import io
import os
import random
from typing import Any, NoReturn

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import tensorflow as tf
from typing_extensions import Unpack

from carls_lite import _arguments, _checks, _filters, _frames, _history
from carls_lite._archive.parts import unzipped
from carls_lite._history import History
from carls_ops._archive import Archive
from carls_ops._base.native import kernels
from carls_ops._keras.top_k import TopK
from carls_ops._recommending.columns import Columns, Events
from carls_ops._recommending.log import Log
from carls_ops._recommending.report import Report
from carls_ops._recommending.state import State
from carls_ops._recommending.weighing import NEUTRAL
from carls_ops._table.table import Table

_USERS_AT_ONCE = 1024
Place = Archive | str | os.PathLike[str]


class Recommender(keras.Model):
    """Learns from events which items each user takes next, with nothing to tune.

    >>> import pandas as pd
    >>> baskets = [["tea", "milk", "jam"], ["saw", "nails", "glue"]] * 20
    >>> events = pd.DataFrame({"user": range(40), "item": baskets}).explode("item")
    >>> model = carls.Recommender(seed=0)
    >>> report = model.fit(events)
    >>> model.recommend(None, 1, items=[["tea", "milk"]])["item"].tolist()
    ['jam']

    Args:
        dim: The number of values in an item's row. By default 256 for up to 10,000 items,
            128 for up to a million, and else 64.
        seed: Decides all that is random. By default it is drawn from Python's `random`.
    """

    def __init__(self, dim: int | None = None, *, seed: int | None = None) -> None:
        super().__init__(name="recommender")
        self._dim = None if dim is None else _checks.integer("dim", dim, 1, kernels.MAX_DIM - 1)
        self._seed = (
            random.getrandbits(31) if seed is None else _checks.integer("seed", seed) % 2**31
        )
        self._state: State | None = None

    @property
    def items(self) -> Table:
        """The table of the items. Tag them there, to filter by tags."""
        return self._fitted().tower.items

    def fit(
        self,
        events: Any,
        *,
        user: str | None = "user",
        item: str = "item",
        time: str | None = None,
        session: str | None = None,
        text: str | None = None,
    ) -> Report:
        """Trains a new model, and returns a report that prints how it does beside three baselines.

        It first holds some events out, the latest if there is a time. They decide how much
        popularity, recency and repeats weigh, and give the report's `figures`. Then it learns them.

        Args:
            events: A pandas, Polars or Arrow frame. The other arguments name its columns.
            user: Text or whole numbers. With a `session`, cells or the whole column may be missing.
            item: Text or whole numbers. A row without one is left out.
            time: Dates, or numbers that rise with time. Without it, the rows' order means nothing.
            session: The id of a basket or a visit.
            text: Describes the item, so that it can be found before anybody has taken it.
        """
        columns = Columns(user, item, time, session, text)
        return self._fit(columns, columns.read(events, False))

    def _fit(self, columns: Columns, events: Events) -> Report:
        log = Log.of(events, columns.is_ordered)
        if (owners := len(log.owner_starts) - 1) >= len(log):
            raise ValueError(
                f"Of {len(events.items):,} events with an item, no two have the same user or "
                f"session, so there is nothing to learn from. The columns are {columns.names()}."
            )
        dim = self._dim or (
            256 if len(log.keys) <= 10**4 else 128 if len(log.keys) <= 10**6 else 64
        )
        settings = {"dim": dim, "seed": self._seed, "repeats": log.has_repeats(), **NEUTRAL}
        figures = (state := State(columns, log, settings)).fit()
        self._adopt(state)
        summary = (
            f"Learned {log.kind} from {len(log):,} events, {owners:,} users or sessions and "
            f"{len(log.keys):,} items.\nLeft out {len(events.items) - len(log):,} events that "
            "stand twice, or have neither a user nor a session."
        )
        return Report(summary, figures)

    def update(self, events: Any) -> int:
        """Learns from new events without forgetting, in a small part of the time of `fit`.

        Users and items may be new. An event that it has already is left out. It returns how many
        were new.

        Args:
            events: With the columns that `fit` was given. A row without a user or a session is news
                of an item, which can then be found by its text.
        """
        return self._update(self._fitted().columns.read(events, True))

    def _update(self, events: Events) -> int:
        state = self._fitted()
        log, is_new = state.log.extended(events, state.columns.is_ordered)
        state.update(log, is_new)
        return int(is_new.sum())

    @_filters.spelled_out
    def recommend(
        self,
        users: Any,
        k: int = 10,
        *,
        items: Any = None,
        repeats: bool | None = None,
        **filters: Unpack[_filters.Filters],
    ) -> pd.DataFrame:
        """Returns each user's best items: a frame of `user`, `rank` (from 1), `item` and `score`.

        An unknown user without `items` gets what is popular lately, at score 0.

        Args:
            users: Their ids. With `None`, `items` is all there is, and `user` numbers its lists.
            k: How many for each.
            items: For each user, a list of what they have just seen, oldest first.
            repeats: Whether a user's own items may be recommended. By default they may if users
                repeat items in the data, except for those in the basket that `items` is.
        """
        state, k = self._fitted(), _checks.integer("k", k, 1, kernels.MAX_COUNT)
        repeats = None if repeats is None else _checks.flag("repeats", repeats)
        k = min(k, len(state.log.keys))
        history, asked = state.history, _history.requests(users, items)
        conditions, found = history.conditions("recommend", filters, len(asked)), []
        for start in range(0, len(asked), _USERS_AT_ONCE):
            part = slice(start, start + _USERS_AT_ONCE)
            pasts = [history.past(history.events_of(user), own) for user, own in asked[part]]
            own = {name: lists[part] for name, lists in conditions.items()}
            own |= {name: conditions[name] for name in own if _filters.KINDS[name].is_one_list}
            found.append(state.ranker(pasts).best(k, repeats, own))
        labels = range(len(asked)) if users is None else [user for user, _ in asked]
        return self._frame(found, labels, "user", "item")

    @_filters.spelled_out
    def similar(self, items: Any, k: int = 10, **filters: Unpack[_filters.Filters]) -> pd.DataFrame:
        """Returns each item's nearest: a frame of `item`, `rank`, `similar` and `score`, a cosine.

        An unknown item has no rows in it.
        """
        state, labels = self._fitted(), _arguments.keys("items", items).flat.tolist()
        keys = [state.history.key_of("items", own) for own in labels]
        conditions = state.history.conditions("similar", filters, len(keys))
        found = self.items.neighbors(tf.constant(keys, self.items.key_dtype), k, **conditions)
        return self._frame([found], labels, "item", "similar")

    def _frame(self, parts: list[Any], labels: Any, label: str, key: str) -> pd.DataFrame:
        state = self._fitted()
        none = np.zeros((0, 1), state.history.key_dtype), np.zeros((0, 1), np.float32)
        keys, scores = map(np.concatenate, zip(*parts or [none], strict=True))
        frame = _frames.of_search(keys, scores, pd.Index(labels), False)
        if state.log.keys.type == pa.uint64():
            frame["key"] = frame["key"].astype(np.uint64)
        return frame.rename(columns={"query": label, "key": key})

    def publish(self, archive: Place) -> int:
        """Saves a version with the endpoint `recommend`, and returns its number.

        The version holds all events, which `update` and a server need. A model that was fitted anew
        takes the place of the archive's recommender, whose versions stay as long as any others do.
        """
        state, archive = self._fitted(), opened(archive)
        place = os.path.realpath(archive._directory.path)
        # So a model that missed another's update is refused, whichever Archive it is given.
        archive._known = state.latest_versions.get(place, archive._known)
        dtypes = {"items": self.items.key_dtype, "ages": "int32", "sizes": "float32"}
        inputs = {name: keras.Input([None], dtype=dtypes[name], name=name) for name in dtypes}
        endpoint = keras.Model(inputs, TopK(self.items, 10)(state.tower(inputs)))
        np.savez(buffer := io.BytesIO(), **state.arrays())
        endpoint._attached_files = {_history.FILE: buffer.getbuffer()}
        is_refit = place not in state.latest_versions and _holds_just_a_recommender(archive)
        endpoints = {_history.ENDPOINT: endpoint}
        number = archive.save(state.tower, endpoints=endpoints, replace=is_refit)
        state.latest_versions[place] = number
        return number

    @classmethod
    def load(cls, archive: Place, version: int | str | None = None) -> "Recommender":
        """Returns the model that `publish` saved. `version` is a number or a label."""
        archive = opened(archive)
        with archive._call():
            number, data = _history.published(archive._directory, version)
        arrays = np.load(io.BytesIO(unzipped(data)[_history.FILE]))
        settings = History(arrays).settings
        state = State(Columns(**settings["columns"]), Log.from_arrays(arrays, settings), settings)
        archive.restore(state.tower, number)
        latest = number if version is None else archive._directory.latest()
        archive._known = state.latest_versions[os.path.realpath(archive._directory.path)] = latest
        model = cls(settings["dim"], seed=settings["seed"])
        model._adopt(state)
        return model

    def _adopt(self, state: State) -> None:
        if self._state:
            delattr(self, "tower")  # Keras would keep it among the layers.
        self._state, self.tower = state, state.tower

    def _fitted(self) -> State:
        if self._state is None:
            raise ValueError("This recommender has learned nothing yet. Call fit, or load one.")
        return self._state

    def save_own_variables(self, store: Any) -> NoReturn:
        """Keras's files and pickles would lack the users' events, so they are refused."""
        raise ValueError("A Recommender is saved with publish(archive), and read with load.")


def opened(archive: Place) -> Archive:
    """A directory keeps ten versions, unless it has more already."""
    if isinstance(archive, Archive):
        return archive
    usual = Archive(archive)
    return (
        Archive(archive, keep=None) if len(usual.versions()) > 10 + len(usual.labels()) else usual
    )


def _holds_just_a_recommender(archive: Archive) -> bool:
    last = next(archive._directory.readable(), None)
    return bool(last and [*last.tables, *last.endpoints] == [_history.TABLE, _history.ENDPOINT])

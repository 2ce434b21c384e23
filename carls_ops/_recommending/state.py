"""All that a fitted recommender holds, and the order in which it learns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from carls_lite._history import History, Key, Past
from carls_lite._reranking import Ranker
from carls_ops._recommending import report, weighing, words
from carls_ops._recommending.columns import Columns
from carls_ops._recommending.log import Log
from carls_ops._recommending.tower import Tower
from carls_ops._recommending.training import RECIPES, Trainer

# Events are held out for this share of the steps. Then the rate has fallen to the rest of it.
_FIRST_SHARE, _UPDATE_SHARE = 0.8, 0.05
_ROWS_AT_ONCE = 1 << 16


class State:
    """Between trainings, each bias in the table includes what the item's popularity adds."""

    def __init__(self, columns: Columns, log: Log, settings: dict[str, Any]) -> None:
        self.columns, self.settings = columns, settings
        # Of each archive, when this was loaded from it or published there.
        self.latest_versions: dict[str, int] = {}
        self._random = np.random.default_rng([settings["seed"], len(log)])
        self._take(log)
        rate, negatives, *_ = RECIPES[log.kind]
        dim, has_integers = settings["dim"], self.history.has_integers
        self.tower = Tower(dim, has_integers, rate, negatives, settings["seed"])
        self._trainer = Trainer(self.tower, log.kind, self._random)

    def arrays(self) -> dict[str, Any]:
        return self.log.arrays({**self.settings, "columns": dataclasses.asdict(self.columns)})

    def _take(self, log: Log) -> None:
        self.log = log
        self._counts = np.stack([log.counts_of_latest(share) for share in weighing.SHARES], 1)
        self.history = History(self.arrays())
        keys = log.keys.to_numpy(zero_copy_only=False)
        self._keys = tf.constant(keys.view(np.int64) if self.history.has_integers else keys)

    def ranker(self, pasts: Sequence[Past]) -> Ranker:
        queries = self.tower(self.history.inputs(pasts)).numpy()
        return Ranker(self.history, self.tower.items, queries, pasts)

    def fit(self) -> pd.DataFrame:
        """Returns the figures for the events that it held out."""
        whole, is_held = self.log, self.log.held_out(self._random)
        self._train(whole.at(~is_held), _FIRST_SHARE, (1, 1 - _FIRST_SHARE))
        figures = self._validate(whole.at(is_held)) if is_held.any() else pd.DataFrame()
        self._train(whole, 1 - _FIRST_SHARE, (1 - _FIRST_SHARE, 0))
        return figures

    def update(self, log: Log, is_new: np.ndarray) -> None:
        """If it is interrupted, the table and the events are as they were."""
        table, old = self.tower.items, self.log
        is_removed = (self._counts[:, 0] > 0) & ~table.contains(self._keys).numpy()
        removed, snapshot = (
            np.setdiff1d(np.flatnonzero(is_removed), log.items[is_new]),
            table.snapshot(),
        )
        try:
            self._train(log, _UPDATE_SHARE * is_new.any(), (1 - _FIRST_SHARE, 0), is_new)
            table.remove(tf.gather(self._keys, removed))
        except BaseException:
            table.restore(snapshot)
            self._take(old)
            raise

    def _train(self, log: Log, share: float, rates: Any, is_new: np.ndarray | None = None) -> None:
        table, was_taken = self.tower.items, self._counts[:, 0] > 0
        if is_trained := len(table) > 0:
            self._write(popularity=-1)
        self._take(log)
        if is_trained:  # An item's first events say less of it than its text does.
            words.place(
                table, self._keys, log.texts, np.pad(was_taken, (0, len(log.keys) - len(was_taken)))
            )
        self._write(popularity=0)
        if share:
            self._trainer.train(log, self._keys, share, rates, is_new)
        self._write(popularity=1)

    def _validate(self, held_out: Log) -> pd.DataFrame:
        history, starts = self.history, held_out.owner_starts
        pasts = [history.past(history.owned_by(own)) for own in held_out.owners[starts[:-1]]]
        wanted = list(map(history.keys_of, np.split(held_out.items, starts[1:-1])))
        baskets, rests = self._begun(pasts, wanted) if self.log.kind == "baskets" else ([], [])
        ranker, both = self.ranker(pasts + baskets), wanted + rests
        if np.ptp(self.log.times):  # Else the trained biases know all there is.
            popular = weighing.of_popularity(ranker.candidates(), both, self.log.keys, self._counts)
            self.settings["popular_weights"] = popular
            self._write(popularity=1)
        found, parts = ranker.candidates(), (slice(len(pasts)), slice(len(pasts), None))
        weights = [weighing.of_signs(found[part], both[part]) for part in parts]
        self.settings["weights"] = history.settings["weights"] = weights
        best = ranker.ranked(found[: len(pasts)], 2 * max(report.CUTOFFS))
        counts = self._counts[:, 0], self._counts[:, weighing.RECENT]
        return report.figures(best, pasts, wanted, history, *counts)

    def _begun(self, pasts: list[Past], baskets: list[list[Key]]) -> tuple[list[Past], list[Any]]:
        """Returns a few items of each basket, half with their owners' past, and the rest."""
        begun, rests = [], []
        for place, (past, keys) in enumerate(zip(pasts, baskets, strict=True)):
            keys = [keys[at] for at in self._random.permutation(len(keys))]
            if shown := min(place % 5 + 1, len(keys) // 2):
                begun.append(
                    self.history.past(past.events if place % 2 else slice(0), keys[:shown])
                )
                rests.append(keys[shown:])
        return begun, rests

    def _write(self, popularity: int) -> None:
        """Gives each item a row and a count, and adds so many times its popularity to its bias."""
        table, totals = self.tower.items, self._counts[:, 0]
        # A query of zeros goes by the counts: those of late, and among equals those of all time.
        lately = 100 * self._counts[:, weighing.RECENT] + 99 * totals // totals.max()
        taken, counts = np.flatnonzero(totals), lately if popularity > 0 else totals
        for part in np.array_split(taken, len(taken) // _ROWS_AT_ONCE + 1):
            keys = tf.gather(self._keys, part)
            added = np.log1p(self._counts[part]) @ self.settings["popular_weights"]
            biases = table.biases(keys) + popularity * added
            table.assign(keys, table.lookup(keys, True), counts=counts[part], biases=biases)
        if popularity > 0:
            words.place(table, self._keys, self.log.texts, totals > 0)

"""Ranks the items that a query finds, and the user's own, by more than one query can say.

The model and a server both answer through this module, so that they agree.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from carls_lite._history import History, Key, Past

_FOUND, _MOST_REPEATS, _POPULAR = 100, 200, 20
# A candidate's signs: its score, its popularity, its nearness to single items of the user's, and
# for a repeat the first two again and its habit.
_SCORE, POPULARITY, SIGNS = 0, 1, 16
_NEARNESS, _AGAIN, _HABIT = slice(2, 6), slice(6, 8), slice(8, SIGNS)


class Candidates(NamedTuple):
    """One user's, with a row of signs for each."""

    keys: list[Key]
    signs: np.ndarray


class Ranker(NamedTuple):
    """For a batch of users. The table is one of either package."""

    history: History
    table: Any
    queries: np.ndarray
    pasts: Sequence[Past]

    def best(self, k: int, repeats: bool | None, filters: Mapping[str, Any]) -> Any:
        """Returns keys and scores as `top_k` does. `filters` are a history's `conditions`."""
        return self.ranked(self.candidates(k, repeats, filters), k)

    def ranked(self, found: Sequence[Candidates], k: int) -> tuple[np.ndarray, np.ndarray]:
        keys = np.full((len(found), k), self.history.padding, self.history.key_dtype)
        scores = np.full(keys.shape, -np.inf, np.float32)
        for row, own in enumerate(found):
            values = own.signs @ self.history.settings["weights"][self.pasts[row].is_basket]
            order = np.argsort(-values, kind="stable")[:k]
            keys[row, : len(order)] = [own.keys[at] for at in order]
            scores[row, : len(order)] = values[order]
        return keys, scores

    def candidates(
        self, k: int = 1, repeats: bool | None = None, filters: Mapping[str, Any] = {}
    ) -> list[Candidates]:
        may_repeat = self.history.settings["repeats"] if repeats is None else repeats
        habits = [_habits(past) if may_repeat else {} for past in self.pasts]
        # Only in a sequence is an item taken again at once.
        is_given_done = repeats is None and self.history.settings["kind"] != "sequences"
        left_out = [
            past.keys[len(past.keys) - past.given * is_given_done :] if may_repeat else past.keys
            for past in self.pasts
        ]
        lists, scores = self._searched(max(k, _FOUND), habits, left_out, filters)
        numbers = {self.history.padding: 0}
        places = [
            [
                numbers.setdefault(key, len(numbers))
                for key in own + past.keys[-self.history.longest :]
            ]
            for own, past in zip(lists, self.pasts, strict=True)
        ]
        keys = np.array(list(numbers), self.history.key_dtype)
        rows, counts = np.asarray(self.table.lookup(keys)), np.asarray(self.table.counts(keys))
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
        found = [Candidates(own, np.zeros((len(own), SIGNS), np.float32)) for own in lists]
        for user in np.flatnonzero(self.queries.any(1)).tolist():
            (own_keys, signs), habit = found[user], habits[user]
            own, taken = np.split(np.array(places[user]), [len(own_keys)])
            signs[:, _SCORE], signs[:, POPULARITY] = scores[user], np.log1p(counts[own] / 100)
            signs[:, _NEARNESS] = _nearness(rows, own, taken, self.pasts[user].ages[-len(taken) :])
            if again := [at for at, key in enumerate(own_keys) if key in habit]:
                signs[again, _AGAIN] = signs[again, :2]
                signs[again, _HABIT] = [habit[own_keys[at]] for at in again]
        return found

    def _searched(
        self, k: int, habits: list[Any], left_out: list[list[Key]], filters: Mapping[str, Any]
    ) -> tuple[list[list[Key]], list[np.ndarray]]:
        """Habits and popular items are candidates whatever they score, if the filters pass them."""
        popular = np.asarray(self.table.most_common(_POPULAR).keys).tolist()
        exclude, among = [], []
        for user, (habit, done) in enumerate(zip(habits, left_out, strict=True)):
            sure = {*habit, *popular}.difference(done) if self.queries[user].any() else set()
            exclude.append(
                [*(filters["exclude"][user] if "exclude" in filters else ()), *done, *sure]
            )
            among.append(
                list(sure.intersection(filters["among"][user] if "among" in filters else sure))
            )
        found = self.table.top_k(self.queries, k, **{**filters, "exclude": exclude})
        more = self.table.top_k(
            self.queries, max(1, *map(len, among)), **{**filters, "among": among}
        )
        keys, scores = (np.hstack(parts) for parts in zip(found, more, strict=True))
        pairs = list(zip(keys, scores, scores > -np.inf, strict=True))
        return [own[real].tolist() for own, _, real in pairs], [own[real] for _, own, real in pairs]


def _nearness(rows: np.ndarray, own: np.ndarray, taken: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """One query blurs a user's interests. These are soft maxima of the cosines to each item."""
    cosines = np.where(own[:, None] == taken, np.float32(0), rows[own] @ rows[taken].T)
    weights = np.stack([(ages + 0.3) ** -power for power in (0.3, 2)], 1).astype(np.float32)
    weights /= weights.sum(0)
    return np.hstack([np.log(np.exp(sharp * cosines) @ weights) * 10 / sharp for sharp in (4, 16)])


def _habits(past: Past) -> dict[Key, np.ndarray]:
    """Returns a user's likeliest repeats, each with the signs of how often and how lately."""
    numbers: dict[Key, int] = {}
    own = np.array([numbers.setdefault(key, len(numbers)) for key in past.keys], int)
    ages, latest = np.maximum(past.ages, 1), np.ones(len(numbers))
    latest[own] = ages
    counts = np.array(
        [np.bincount(own, fade ** (ages - 1), len(numbers)) for fade in (1, 0.8, 0.4)]
    )
    of_user = [1, *np.log([ages.max(initial=1), len(numbers) + 5, len(own) + 5])]
    signs = np.stack(np.broadcast_arrays(*of_user, np.log(latest), *np.log1p(counts)), 1)
    keys = list(numbers)
    return {keys[at]: signs[at] for at in np.argsort(-counts.sum(0), kind="stable")[:_MOST_REPEATS]}

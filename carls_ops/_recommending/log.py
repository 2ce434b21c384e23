"""All events that a recommender has learned from, in each user's order."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from carls_lite._history import NO_ITEM
from carls_ops._recommending.columns import TEXT, Events

_FIELDS = ("owners", "items", "times", "sessions")
_MOST_HELD_OUT = 4000


@dataclasses.dataclass(frozen=True)
class Log:
    """Its events are sorted by owner and then by time. Its items are places in `keys`.

    An owner is a user, or a session without one. A visit is what an owner takes at once: all their
    events if `kind` is "sets", one if it is "sequences", and those of one time and session if it is
    "baskets".
    """

    owners: np.ndarray
    items: np.ndarray
    times: np.ndarray
    sessions: np.ndarray
    keys: pa.Array
    texts: pa.Array  # Each key's latest.
    kind: str

    @classmethod
    def of(cls, events: Events, is_ordered: bool) -> "Log":
        none, texts = np.zeros(0, np.int32), pa.array([], TEXT)
        empty = cls(none, none, none, none, pa.array([], events.items.type), texts, "baskets")
        log = empty.extended(events, is_ordered)[0]
        is_one_by_one = len(log) < 1.5 * len(log.visit_starts)
        kind = "sets" if not is_ordered else "sequences" if is_one_by_one else "baskets"
        return dataclasses.replace(log, kind=kind)

    def __len__(self) -> int:
        return len(self.items)

    def at(self, places: np.ndarray) -> "Log":
        return dataclasses.replace(self, **{name: getattr(self, name)[places] for name in _FIELDS})

    def extended(self, events: Events, is_ordered: bool) -> tuple["Log", np.ndarray]:
        """Returns a log with these events too, and which of its events are new.

        One that it has already is left out, so a file may be given twice.
        """
        ids, times = self._in_own_type(events.items), self._in_own_time(events.times)
        keys = pa.chunked_array([self.keys, *ids.chunks]).unique()
        items = pc.index_in(ids, keys).to_numpy()
        new = Log(events.owners, items, times, events.sessions, keys, self.texts, self.kind)
        if new.sessions.any():  # Of one time, the session that is named first goes first.
            new = new.at(np.argsort(pd.factorize(new.sessions)[0], kind="stable"))
        marks = pd.Series(new._marks())
        known = self.at(self.times >= new.times.min(initial=np.inf))._marks()
        # Without a time or a session, a line that stands twice is a repeat.
        is_old = marks.isin(known) | (is_ordered and marks.duplicated())
        new = new.at((new.owners != 0) & ~is_old.to_numpy())
        fields = (np.concatenate([getattr(self, name), getattr(new, name)]) for name in _FIELDS)
        joined = dict(zip(_FIELDS, fields, strict=True))
        texts = self._texts_with(events, items, len(keys))
        log = Log(**joined, keys=keys, texts=texts, kind=self.kind)
        order = np.lexsort([log.times, log.owners])
        return log.at(order), order >= len(self)

    def _in_own_type(self, ids: pa.ChunkedArray) -> pa.ChunkedArray:
        if self.keys.type == TEXT != ids.type and len(ids):
            for key in self.keys.filter(pc.match_substring_regex(self.keys, r"^0\d+$"))[:1]:
                raise ValueError(
                    f"The new items are numbers, but the model has '{key}'. Read ids as text."
                )
        try:
            ids = ids.cast(self.keys.type)
        except pa.ArrowInvalid as error:
            raise ValueError(f"The model's items are integers. {error}") from None
        if ids.type != TEXT and NO_ITEM in ids.to_numpy().view(np.int64):
            raise ValueError("An item's id is 2**63 or -2**63, which is kept for padding.")
        return ids

    def _in_own_time(self, times: np.ndarray) -> np.ndarray:
        """A missing time is the oldest of those beside it, or else the log's latest."""
        known, latest = times[np.isfinite(times)], self.times.max(initial=0)
        low, high = sorted([latest, known.max(initial=0)])
        if low > 0 and high > max(30 * low, 1e8):
            raise ValueError(f"Old and new times are in different units: {low:g} and {high:g}.")
        return np.where(np.isfinite(times), times, known.min() if len(known) else latest)

    def _marks(self) -> np.ndarray:
        fields = pd.DataFrame({name: getattr(self, name) for name in _FIELDS}, copy=False)
        return pd.util.hash_pandas_object(fields, index=False, categorize=False).to_numpy()

    def _texts_with(self, events: Events, items: np.ndarray, count: int) -> pa.Array:
        texts = pa.concat_arrays([self.texts, pa.nulls(count - len(self.texts), self.texts.type)])
        latest, given = np.full(count, -1), np.flatnonzero(events.texts.is_valid())
        latest[items[given]] = given
        new = events.texts.take(pa.array(latest, mask=latest < 0))
        return pc.coalesce(new, texts).combine_chunks()

    @functools.cached_property
    def owner_starts(self) -> np.ndarray:
        return _starts(self.owners)

    @functools.cached_property
    def visit_starts(self) -> np.ndarray:
        """Like `owner_starts`, it ends with the number of events."""
        if self.kind == "baskets":
            return _starts(self.owners, self.times, self.sessions)
        return self.owner_starts if self.kind == "sets" else np.arange(len(self) + 1)

    @functools.cached_property
    def visits(self) -> np.ndarray:
        """The number of each event's visit."""
        sizes = np.diff(self.visit_starts)
        return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)

    def has_repeats(self) -> bool:
        """Owners are in random order, so the first events stand for all."""
        pairs = pd.DataFrame({"owner": self.owners[: 1 << 20], "item": self.items[: 1 << 20]})
        return bool(pairs.duplicated().mean() > 0.02)

    def predictable_visits(self) -> np.ndarray:
        """Returns all but the owners' first ones of a single item."""
        is_later = np.ones(len(self.visit_starts) - 1, bool)
        is_later[self.visits[self.owner_starts[:-1]]] = False
        return np.flatnonzero(is_later | (np.diff(self.visit_starts) > 1))

    @functools.cached_property
    def _some_times(self) -> np.ndarray:
        return np.sort(self.times[:: 1 + len(self) // 20_000])

    def ages(self, places: np.ndarray) -> np.ndarray:
        """Returns the share of all events that came later than each of these."""
        return 1 - self._some_times.searchsorted(self.times[places], "right") / len(
            self._some_times
        )

    def counts_of_latest(self, share: float) -> np.ndarray:
        """Returns how often each item is in the latest events, which are this share of all."""
        since = self._some_times[int((1 - share) * len(self._some_times))] if share < 1 else -np.inf
        return np.bincount(self.items[self.times >= since], minlength=len(self.keys))

    def held_out(self, random: np.random.Generator) -> np.ndarray:
        """Returns which events to judge by: the latest of the owners' last visits.

        If few owners come back, they are a part of some owners' one visit.
        """
        begins, ends = self.owner_starts[:-1], self.owner_starts[1:]
        lasts = self.visit_starts[self.visits[ends - 1]]
        has_several, returns = ends - begins > 1, lasts > begins
        is_by_visit = returns.sum() >= min(200, has_several.sum() / 2)
        owners = random.permutation(np.flatnonzero(returns if is_by_visit else has_several))
        owners = owners[np.argsort(-self.times[ends[owners] - 1], kind="stable")]
        is_held = np.zeros(len(self), bool)
        for owner in owners[: min(_MOST_HELD_OUT, len(owners) // 4)]:
            own = np.arange(lasts[owner], ends[owner])
            is_held[own if is_by_visit else random.permutation(own)[: len(own) // 5 + 1]] = True
        return is_held

    def arrays(self, settings: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Returns what a `History` takes, and what `from_arrays` needs beside that."""
        found = {name: getattr(self, name) for name in (*_FIELDS, "visits")}
        settings = {**settings, "kind": self.kind, "key_type": str(self.keys.type)}
        found["settings"] = np.array(json.dumps(settings))
        found["key_starts"], found["keys"] = _packed(self.keys)
        found["text_starts"], found["texts"] = _packed(self.texts.fill_null(""))
        return found

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> "Log":
        keys = _unpacked(arrays["key_starts"], arrays["keys"], settings["key_type"])
        texts = _unpacked(arrays["text_starts"], arrays["texts"], "large_string")
        fields = {name: arrays[name] for name in _FIELDS}
        return cls(**fields, keys=keys, texts=texts, kind=settings["kind"])


def _starts(*fields: np.ndarray) -> np.ndarray:
    """Returns where each run of equal events starts, and then their number."""
    changes = np.any([field[1:] != field[:-1] for field in fields], 0)
    return np.flatnonzero(np.concatenate([[True], changes, [True]]))


def _packed(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    if values.type != TEXT:
        return np.zeros(0, np.int64), values.to_numpy().view(np.int64)
    _, starts, data = values.buffers()
    offsets = np.frombuffer(starts, np.int64, len(values) + 1)
    return offsets, np.frombuffer(data or b"", np.uint8, offsets[-1])


def _unpacked(starts: np.ndarray, data: np.ndarray, kind: str) -> pa.Array:
    if kind != "large_string":
        return pa.array(data.view(kind))
    return pa.LargeStringArray.from_buffers(len(starts) - 1, *map(pa.py_buffer, (starts, data)))

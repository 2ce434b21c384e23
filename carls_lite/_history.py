"""What a recommender's users have taken, and what they ask for."""

import hashlib
import io
import itertools
import json
import zipfile
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from carls_lite import _arguments, _checks, _filters
from carls_lite._archive.directory import Directory
from carls_lite._archive.parts import zipped
from carls_lite._archive.reading import at_latest
from carls_lite._errors import NotFoundError

ENDPOINT, FILE, TABLE = "recommend", "history.npz", "items"
# Ids of -1 are common, so the table's padding is another number.
NO_ITEM = _checks.INT64_MIN
# The most events that make a query.
LONGEST = {"sets": 512, "baskets": 256, "sequences": 64}
Key = bytes | int


def published(directory: Directory, version: int | str | None) -> tuple[int, bytes]:
    """Returns a version's number, and the file of its recommender's endpoint."""

    def read(number: int) -> tuple[int, bytes]:
        file = directory.read(number).endpoints.get(ENDPOINT) if number else None
        data = directory.read_part(file) if file else zipped({})
        if FILE not in zipfile.ZipFile(io.BytesIO(data)).namelist():
            raise NotFoundError(f"The archive {directory.path} holds no recommender.")
        return number, data

    return at_latest(directory, read) if version is None else read(directory.resolve(version))


def spelling(name: str, value: Any) -> bytes:
    """Returns an id as text, so that 17850, 17850.0 and "17850" are one. None is empty."""
    if isinstance(value, str | bytes):
        return value.encode(errors="surrogateescape") if isinstance(value, str) else value
    if _arguments.is_missing(value):
        return b""
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float | np.integer | np.floating)
        or value % 1
    ):
        raise _checks.wrong_type(f"One of {name}", value, "a string or an integer")
    return b"%d" % int(value)


def fingerprint(text: bytes, kind: bytes = b"user") -> int:
    """Whole numbers beside an empty cell come out of pandas as 17850.0, which is 17850."""
    text = text[:-2] if text.endswith(b".0") and text[:-2].lstrip(b"-").isdigit() else text
    digest = hashlib.blake2b(text, digest_size=8, person=kind).digest()
    return int.from_bytes(digest, "little", signed=True)


def lists_of(name: str, value: Any, count: int | None) -> list[list[Any]]:
    """Returns a list for each of `count` users. A flat list is read as `top_k` reads it."""
    flat, shape, starts = _arguments.keys(name, value)
    is_of_tags = name in _filters.KINDS and _filters.KINDS[name].has_tags
    if starts:
        lists = [flat[begin:end].tolist() for begin, end in itertools.pairwise(starts)]
    elif len(shape) > 1:
        lists = flat.reshape(shape).tolist()
    elif count in (1, None) or len(flat) < 2 or isinstance(value, Set) or is_of_tags:
        lists = [flat.tolist()]
    else:
        lists = flat[:, None].tolist()
    if count is not None and len(lists) not in (1, count):
        raise ValueError(
            f"{name} is for {len(lists)} users, not {count}. One list for all is [[...]]."
        )
    return lists * count if count is not None and len(lists) == 1 else lists


def requests(users: Any, items: Any) -> list[tuple[Any, list[Any]]]:
    """Returns each user with the items that they have just seen."""
    if users is None and items is None:
        raise ValueError("users and items are both None, but at least one must be given.")
    if users is None:
        return [(None, own) for own in lists_of("items", items, None)]
    flat = _arguments.keys("users", users).flat.tolist()
    lists = lists_of("items", [] if items is None else items, len(flat))
    return list(zip(flat, lists, strict=True))


class Past(NamedTuple):
    """One user's items, oldest first. An age counts visits back, and the last `given` are new."""

    events: slice
    keys: list[Key]
    ages: np.ndarray
    given: int
    is_basket: bool


class History:
    """docs/file-format.md defines the arrays."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.settings = json.loads(arrays["settings"].item())
        self._owners, self._items = arrays["owners"], arrays["items"]
        self._visits, self._keys = arrays["visits"], arrays["keys"]
        self.has_integers = self._keys.dtype == np.int64
        self.padding: Key = NO_ITEM if self.has_integers else b""
        self.key_dtype = np.dtype(np.int64 if self.has_integers else object)
        self._key_starts, self.longest = arrays["key_starts"], LONGEST[self.settings["kind"]]

    def keys_of(self, numbers: np.ndarray) -> list[Key]:
        if self.has_integers:
            return self._keys[numbers].tolist()
        spans = self._key_starts[numbers[:, None] + [0, 1]].tolist()
        return [bytes(self._keys.data[begin:end]) for begin, end in spans]

    def key_of(self, name: str, value: Any) -> Key:
        text = spelling(name, value)
        if not self.has_integers:
            return text
        is_integer = text.removeprefix(b"-").isdigit() and len(text) <= 20
        if text and not (is_integer and NO_ITEM <= int(text) < 2**64):
            raise _checks.wrong_type(f"One of {name}", value, "an integer, as all items are")
        return (int(text) - NO_ITEM) % 2**64 + NO_ITEM if text else NO_ITEM

    def events_of(self, user: Any) -> slice:
        return self.owned_by(fingerprint(spelling("users", user)))

    def owned_by(self, owner: int) -> slice:
        return slice(self._owners.searchsorted(owner), self._owners.searchsorted(owner, "right"))

    def past(self, events: slice, items: Sequence[Any] = ()) -> Past:
        """Returns those events, and then the items that were just seen."""
        given = [key for key in (self.key_of("items", own) for own in items) if key != self.padding]
        visits, kind = self._visits[events], self.settings["kind"]
        ages = visits.max(initial=0) - visits + 1
        latest = np.full(len(given), int(kind == "sets"))
        if kind == "sequences":
            ages, latest = ages + len(given), np.arange(len(given), 0, -1)
        keys = self.keys_of(self._items[events]) + given
        return Past(events, keys, np.concatenate([ages, latest]), len(given), 0 in latest)

    def inputs(self, pasts: Sequence[Past]) -> dict[str, np.ndarray]:
        """Returns the padded inputs of the model that makes queries."""
        width = min(max(1, *(len(past.keys) for past in pasts)), self.longest)
        items = np.full((len(pasts), width), self.padding, self.key_dtype)
        ages, sizes = np.zeros(items.shape, np.int32), np.ones(items.shape, np.float32)
        for row, past in enumerate(pasts):
            own = past.ages[-width:]
            items[row, : len(own)], ages[row, : len(own)] = past.keys[-width:], own
            sizes[row, : len(own)] = np.bincount(own)[own]
        return {"items": items, "ages": ages, "sizes": sizes}

    def conditions(self, method: str, filters: Mapping[str, Any], count: int) -> dict[str, Any]:
        """Returns the filters in the table's keys. Most have a list for each user."""
        found: dict[str, Any] = {}
        for name, value in _filters.given(method, filters).items():
            kind = _filters.KINDS[name]
            if kind.is_one_list:
                found[name] = [self.key_of(name, own) for own in _arguments.keys(name, value).flat]
            elif kind.has_tags:
                found[name] = lists_of(name, value, count)
            else:
                lists = lists_of(name, value, count)
                found[name] = [[self.key_of(name, own) for own in keys] for keys in lists]
        return found

"""Reads MovieTweetings (Dooms, De Pessemier and Martens, 2013) as a next-movie task."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
import webencodings

HISTORY = 10
# A user needs this many events for the last one to be held out.
LEAST_EVENTS = 5


@dataclasses.dataclass(frozen=True)
class Examples:
    """For each example, the up to ten movies before it, and the movie itself."""

    history: tf.Tensor
    label: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Task:
    train: Examples
    test: Examples
    # For each test example, all of its user's earlier movies.
    seen: tf.RaggedTensor


def read_fields(path: Path, layout: str) -> Iterator[tuple[str, list[str]]]:
    """Yields where each line is and its fields, from a file of lines laid out as `a::b::c`."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", "strict")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from error
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not line.strip():
            continue
        fields = [field.strip() for field in line.split("::")]
        if len(fields) != len(layout.split("::")) or not all(fields[:2]):
            raise ValueError(f"{path}, line {number}: expected {layout}, but got {line[:80]!r}")
        yield f"{path}, line {number}", fields


def read_ratings(path: Path) -> Iterator[tuple[int, str, str, int]]:
    """Yields the time, the user, the movie and the rating of each line."""
    for where, (user, movie, rating, time) in read_fields(path, "user::movie::rating::time"):
        yield _whole(where, "time", time), user, movie, _whole(where, "rating", rating, 10)


def _whole(where: str, name: str, text: str, most: float = math.inf) -> int:
    if not text.isdecimal():
        raise ValueError(f"{where}: the {name} is {text!r}, but must be a whole number")
    if int(text) > most:
        raise ValueError(f"{where}: the {name} is {text}, but may be {most} at most")
    return int(text)


def read_sequences(ratings: Path) -> list[list[str]]:
    """Returns each user's movies, ordered by time and then id."""
    events = collections.defaultdict(list)
    for where, (user, movie, _, time) in read_fields(ratings, "user::movie::rating::time"):
        events[user].append((_whole(where, "time", time), movie))
    return [[movie for _, movie in sorted(own)] for own in events.values()]


def read_movies(path: Path) -> dict[str, tuple[str, str]]:
    """Returns each movie's title, and its genres joined by `|`."""
    lines = read_fields(path, "movie::title::genres")
    return {movie: (title, genres) for _, (movie, title, genres) in lines}


def make_task(sequences: list[list[str]], validation: bool = False) -> Task:
    """Holds out last events. With `validation` those are dropped, and the ones before held out."""
    if validation:
        sequences = [own[:-1] if len(own) >= LEAST_EVENTS else own for own in sequences]
    train, test = [], []
    for own in sequences:
        held_out = len(own) >= LEAST_EVENTS
        train += [(own, place) for place in range(len(own) - held_out)]
        test += [(own, len(own) - 1)] * held_out
    if not test:
        raise ValueError(f"no user has {LEAST_EVENTS} or more events, so none can be held out")
    seen = tf.ragged.constant([own[:place] for own, place in test])
    return Task(_examples(train), _examples(test), seen)


def _examples(events: list[tuple[list[str], int]]) -> Examples:
    histories = [own[max(0, place - HISTORY) : place] for own, place in events]
    return Examples(
        tf.constant([history + [""] * (HISTORY - len(history)) for history in histories]),
        tf.constant([own[place] for own, place in events]),
    )


def shuffled(examples: Examples, batch: int) -> tf.data.Dataset:
    """Returns one pass over `(history, label)`, in a new order."""
    order = np.random.permutation(len(examples.label))
    columns = tf.gather(examples.history, order), tf.gather(examples.label, order)
    return tf.data.Dataset.from_tensor_slices(columns).batch(batch)


def recall(task: Task, recommended: tf.Tensor) -> float:
    """Returns the share of test examples whose movie is in its row of `recommended`."""
    return float(np.mean(tf.reduce_any(recommended == task.test.label[:, None], 1)))


def most_popular(task: Task, k: int) -> tf.Tensor:
    """Returns, for each test example, the `k` most trained movies that its user has not seen."""
    ranked = [movie for movie, _ in collections.Counter(task.train.label.numpy()).most_common()]
    lists = []
    for seen in map(set, task.seen.to_list()):
        unseen = [movie for movie in ranked[: k + len(seen)] if movie not in seen]
        lists.append((unseen + [b""] * k)[:k])
    return tf.constant(lists)

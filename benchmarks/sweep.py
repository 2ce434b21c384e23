"""Other shapes and options, changed one at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import carls_ops as carls
from benchmarks import harness, lookup, search, training

ROWS = 2**17
DIMS = [{"dim": dim} for dim in (8, 33, 100, 301, 768)]
SIZES = [{"rows": 1000}, {"rows": 30_000}, {"rows": 10_000_000, "dim": 32}]
COMMON = [{}, *DIMS, *SIZES, {"key_dtype": "int64"}]
STEPS = [
    *COMMON,
    *({"batch": batch} for batch in (1, 32, 8192)),
    {"sampler": carls.samplers.frequency},
    {"unique": True},
    {"sampler": carls.samplers.frequency, "unique": True},
]
SEARCHES = [
    *COMMON,
    *({"k": k} for k in (1, 10, 1000, 5000)),
    {"similarity": "cosine"},
    {"excluded": 200},
]


def cells(lite: bool = False) -> dict[str, Callable[[], harness.Race]]:
    """With `lite`, those of lookups and searches, through carls_lite."""
    groups: list[tuple[str, Callable[..., harness.Race], list[dict[str, Any]]]] = [
        (
            "shared",
            partial(training.race, shared=True, negatives=512),
            [*STEPS, {"negatives": 5}, {"negatives": 8192}],
        ),
        (
            "per example",
            partial(training.race, shared=False, negatives=31),
            [*STEPS, {"negatives": 2}, {"negatives": 255}],
        ),
        ("lookup", partial(lookup.race, keys=8192), [*COMMON, {"keys": 1}, {"keys": 256}]),
        ("1 query", partial(search.race, queries=1), SEARCHES),
        ("64 queries", partial(search.race, queries=64), SEARCHES),
        ("8,192 queries", partial(search.race, queries=8192), [{"rows": 1000}, {"rows": 30_000}]),
    ]
    if lite:
        groups = [(name, partial(race, lite=True), changes) for name, race, changes in groups[2:]]
    return {
        ", ".join(
            [
                group,
                *(f"{name} {getattr(value, '__name__', value)}" for name, value in change.items()),
            ]
        ): partial(race, **{"rows": ROWS, **change})
        for group, race, changes in groups
        for change in changes
    }

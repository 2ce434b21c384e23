"""What an index costs while its table trains, grows and is filtered, and what recall it keeps."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import harness
from benchmarks.approximate import our_search, recall_of
from benchmarks.real_tables import Subject

RECALL = 0.95
DRIFT_STEPS = 10_000


def _settled_seconds(subject: Subject, recall: float = RECALL, **filters: Any) -> float:
    search = our_search(subject, recall, **filters)
    return statistics.mean([search()[0] for _ in range(8)][3:])


def _delivered(subject: Subject, recall: float = RECALL, **filters: Any) -> float:
    found = our_search(subject, recall, **filters)()[1]
    return recall_of(found, our_search(subject, 1.0, **filters)()[1])


def _tags(subject: Subject) -> dict[str, float]:
    keys = subject.table.to_tensors()[0]
    chances = np.random.default_rng(0).random(len(keys))
    plain = _settled_seconds(subject)
    results = {}
    for share in (0.5, 0.1, 0.01, 0.0001):
        subject.table.tag(keys[chances < share], tag := f"{share:.2%}")
        results[f"a tag on {tag}: time"] = _settled_seconds(subject, with_tags=tag) / plain
        results[f"a tag on {tag}: recall"] = _delivered(subject, with_tags=tag)
    subject.table.untag(keys)
    return results


def _growth(subject: Subject) -> dict[str, float]:
    keys, rows = subject.table.to_tensors()
    tenth = carls.Table(subject.table.dim)
    tenth.assign(keys[::10], rows[::10])
    smaller = _settled_seconds(dataclasses.replace(subject, table=tenth))
    return {"ten times the rows: time": _settled_seconds(subject) / smaller}


def _in_turns(subject: Subject, recall: float) -> float:
    """Returns the time of 16 queries after a step, over that of as many on a resting table."""
    options = {"similarity": subject.similarity, "recall": recall}
    search = harness.on_batches(
        lambda batch: subject.table.top_k(batch, subject.k, **options),
        [[batch] for batch in subject.queries[:992].reshape(-1, 16, subject.table.dim)],
    )
    search(0)
    after_step = resting = 0.0
    for turn in range(248):
        subject.step()
        after_step += harness.seconds_of(lambda turn=turn: search(turn))
        resting += harness.seconds_of(lambda turn=turn: search(turn + 31))
    return after_step / resting


def _steps(subject: Subject, rounds: int = 4) -> float:
    """Returns a step's time with an index, over that without. A restore drops the index."""
    times: dict[bool, list[float]] = {False: [], True: []}
    for indexed in (False, True) * rounds:
        if indexed:
            subject.table.build_index()
        else:
            subject.table.restore(subject.table.snapshot())
        times[indexed] += [harness.seconds_of(subject.step) for _ in range(60)][10:]
    return statistics.median(times[True]) / statistics.median(times[False])


def _promise(subject: Subject) -> dict[str, float]:
    """Returns the recall that is delivered, less the target, at its worst in each situation."""
    random = np.random.default_rng(1)
    keys, rows = subject.table.to_tensors()
    kinds = {
        "contexts": subject.queries[:500],
        "Gaussian queries": harness.gaussian(random, 500, subject.table.dim),
        "rows as queries": tf.gather(rows, random.integers(len(rows), size=500)).numpy(),
        "opposite queries": -subject.queries[:500],
    }
    results = {}
    for kind, queries in kinds.items():
        margins = []
        for k in (1, 10, 100):
            own = dataclasses.replace(subject, queries=queries, k=k)
            exact = our_search(own, 1.0)()[1]
            margins += [
                recall_of(our_search(own, target)()[1], exact) - target
                for target in (0.99, 0.95, 0.8)
            ]
        results[f"{kind}: worst margin"] = min(margins)

    margins = []
    few = dataclasses.replace(subject, queries=subject.queries[:16])
    for step in range(1, DRIFT_STEPS + 1):
        subject.step()
        if step % 50 == 0:
            our_search(few, RECALL)()
        if step % 2000 == 0:
            margins.append(_delivered(subject) - RECALL)
    results[f"{DRIFT_STEPS:,} more steps: worst margin"] = min(margins)
    drifted = _settled_seconds(subject)
    subject.table.restore(subject.table.snapshot())
    results["then time, over a new index's"] = drifted / _settled_seconds(subject)
    subject.table.remove(keys[::2])
    results["half removed: margin"] = _delivered(subject) - RECALL
    return results


def run(subject: Subject, only: str) -> dict[str, float]:
    parts: dict[str, Callable[[], dict[str, float]]] = {
        "tags": lambda: _tags(subject),
        "growth": lambda: _growth(subject),
        "turns": lambda: {
            f"16 queries after a step, recall {recall}: time": _in_turns(subject, recall)
            for recall in (RECALL, 1.0)
        },
        "steps": lambda: {"a step with an index: time": _steps(subject, 2)},
        "promise": lambda: _promise(subject),
    }
    results: dict[str, float] = {}
    for part in (part for name, part in parts.items() if only in name):
        results |= (found := part())
        for name, value in found.items():
            print(f"{name:52}{value:8.3f}", flush=True)
    return results

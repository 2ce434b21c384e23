"""The README's table of ratios, for the machine that this runs on."""

from collections.abc import Iterable, Mapping
from typing import Any

from benchmarks.harness import OURS

PEERS_IN_TRAINING = ("ScaNN", "IVF-RaBitQ")


def _single_ratios(tables: Mapping[str, Any], peers: Iterable[str]) -> list[float]:
    """Over the best of the peers that reach the recall, where one does."""
    ratios = []
    for table in tables.values():
        for race in table["races"].values():
            rivals = [race[peer] for peer in peers if peer in race]
            if rivals := [own for own in rivals if own["is_enough"]]:
                ratios.append(min(own["mean_us"] for own in rivals) / race[OURS]["mean_us"])
    return ratios


def ratios_of(suites: Mapping[str, Mapping[str, Any]]) -> dict[str, list[float]]:
    def chosen(suite: str, word: str) -> list[float]:
        return [own["ratio"] for name, own in suites.get(suite, {}).items() if word in name]

    return {
        "training step with shared negatives": chosen("workloads", "shared"),
        "with negatives for each example": chosen("workloads", "per example"),
        "exact search": chosen("workloads", "top"),
        "lookup": chosen("workloads", "lookup"),
        "pooled step": chosen("ranking", "step"),
        "its forward pass": chosen("ranking", "forward"),
        "approximate search, in batches": [
            ratio for table in suites.get("recall", {}).values() for ratio in table["ratios"]
        ],
        "one query at a time": _single_ratios(suites.get("single", {}), PEERS_IN_TRAINING),
        "the same beside a graph": _single_ratios(suites.get("single", {}), ["SymphonyQG"]),
    }


def show(suites: Mapping[str, Mapping[str, Any]]) -> None:
    if measured := {job: ratios for job, ratios in ratios_of(suites).items() if ratios}:
        print("\nOur speed on this machine, as a multiple of the fastest peer's")
    for job, ratios in measured.items():
        ends = dict.fromkeys(f"{end(ratios):.2f}" for end in (min, max))
        print(f"  {job:40}{' to '.join(ends)}")

"""Runs the workloads beside their peers, checks the answers and prints the ratios."""

import argparse
import os
import platform
import re
from functools import partial
from pathlib import Path

import carls_ops as carls
from benchmarks import harness, lookup, search, training

WORKLOADS = {
    "step, 1,024 shared negatives": partial(training.race, shared=True, negatives=1024),
    "step, 64 slots per example": partial(training.race, shared=False, negatives=63),
    "top 100, 1 query": partial(search.race, queries=1),
    "top 100, 16 queries": partial(search.race, queries=16),
    "top 100, 256 queries": partial(search.race, queries=256),
    "lookup of 65,536 keys": lookup.race,
}


def cpu_name() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the workloads whose name has this")
    parser.add_argument("--seconds", type=float, default=8, help="least time for each workload")
    args = parser.parse_args()

    build = carls.build_info()
    print(
        f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores, {build['instruction_set']}, "
        f"TensorFlow {build['tensorflow']}\n"
    )
    print(f"{'workload':32}{'ours, ms':>10}{'peer, ms':>10}{'ratio':>8}  fastest peer")
    for name, make_race in WORKLOADS.items():
        if args.only in name:
            result = harness.run(make_race(), args.seconds)
            print(
                f"{name:32}{result.ours:10.2f}{result.peers[result.best_peer]:10.2f}"
                f"{result.ratio:7.1f}x  {result.best_peer}",
                flush=True,
            )


if __name__ == "__main__":
    main()

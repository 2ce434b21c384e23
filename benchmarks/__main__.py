"""Runs workloads beside their peers, checks the answers, and prints and saves the figures."""

import argparse
import json
import os
import platform
import re
from functools import partial
from pathlib import Path
from typing import Any

import carls_ops as carls
from benchmarks import (
    approximate,
    chart,
    convergence,
    disk,
    floors,
    growth,
    harness,
    headlines,
    live_table,
    lookup,
    ranking,
    real_tables,
    recommending,
    remote,
    search,
    serving,
    single,
    training,
    words,
)
from carls_ops._base.native import kernels

WORKLOADS = {
    "step, 1,024 shared negatives": (
        partial(training.race, shared=True, negatives=1024),
        floors.shared_step,
    ),
    "step, 64 slots per example": (
        partial(training.race, shared=False, negatives=63),
        floors.per_example_step,
    ),
    "top 100, 1 query": (partial(search.race, queries=1), partial(floors.search, 1)),
    "top 100, 16 queries": (partial(search.race, queries=16), partial(floors.search, 16)),
    "top 100, 256 queries": (partial(search.race, queries=256), partial(floors.search, 256)),
    "lookup of 65,536 keys": (lookup.race, floors.lookup),
}


def run_workloads(args: argparse.Namespace) -> dict[str, Any]:
    races = {name: race for name, (race, _) in WORKLOADS.items()}
    results = harness.run_all(races, args.only, args.seconds or 8)
    machine = floors.measure()
    for name, result in results.items():
        result["floor_ms"] = 1000 * WORKLOADS[name][1](machine)
    listed = ", ".join(f"{result['floor_ms']:.1f}" for result in results.values())
    print(
        f"floors at {machine.flops / 1e9:.0f} GFLOP/s and {machine.bandwidth / 1e9:.0f} GB/s: "
        f"{listed} ms"
    )
    if results:
        chart.draw(results, describe_machine(), args.output / "speed.svg")
    return results


def run_recall(args: argparse.Namespace) -> dict[str, Any]:
    results = {}
    for similarity in (name for name in real_tables.RECIPES if args.only in name):
        print(f"identifiers, {similarity}")
        subject = real_tables.identifiers(similarity, args.source, args.output)
        results[similarity] = approximate.run(subject, args.scann_python, args.output)
    chart.draw_recall(results, describe_machine(), args.output / "recall.svg")
    return results


def run_single(args: argparse.Namespace) -> dict[str, Any]:
    pythons = {"ScaNN": args.scann_python}
    pythons |= dict.fromkeys(("IVF-RaBitQ", "SymphonyQG"), args.rabitq_python)
    results = {}
    for similarity in real_tables.RECIPES:
        for part, every in (("a tenth", 10), ("whole", 1)):
            if args.only in (name := f"{similarity}, {part}"):
                print(f"identifiers, {name}")
                subject = real_tables.identifiers(similarity, args.source, args.output)
                results[name] = single.run(subject, every, pythons, args.output)
    return results


def run_disk_search(args: argparse.Namespace) -> dict[str, Any]:
    results = {}
    for similarity in (name for name in real_tables.RECIPES if args.only in name):
        print(f"identifiers, {similarity}")
        subject = real_tables.identifiers(similarity, args.source, args.output, disk.QUERIES)
        results[similarity] = disk.run_search(subject, args.output)
    return results


SUITES = {
    "workloads": run_workloads,
    "ranking": lambda args: harness.run_all(
        ranking.workloads(args.fbgemm_python), args.only, args.seconds or 8
    ),
    "ranking-sweep": lambda args: harness.run_all(
        ranking.sweep(args.fbgemm_python), args.only, args.seconds or 2
    ),
    "recall": run_recall,
    "single": run_single,
    "remote": lambda args: remote.run(args.only, args.seconds or 5),
    "serving": lambda args: serving.run(args.output, args.only),
    "day": lambda args: live_table.run(args.output, args.only, args.seconds or 10),
    "growth": lambda args: growth.run(args.seconds or 1.5),
    "disk": lambda args: disk.run_steps(args.output, args.rows),
    "disk-search": run_disk_search,
    "convergence": lambda args: convergence.run(args.only),
    "recommending": lambda args: recommending.run(
        args.data, args.implicit_python, args.output, args.only
    ),
    "words": lambda args: words.run(args.output),
}


def describe_machine() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    build = carls.build_info()
    return (
        f"{found[1] if found else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{build['instruction_set']}, TensorFlow {build['tensorflow']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"of {', '.join(SUITES)}; by default those of the README"
    )
    parser.add_argument("--only", default="", help="run only the races whose name has this")
    parser.add_argument("--seconds", type=float, help="the least time for each race")
    parser.add_argument("--rows", type=int, default=disk.ROWS, help="for `disk`")
    parser.add_argument("--instruction-set", choices=kernels.supported_instruction_sets())
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--scann-python", type=Path, help="a Python with ScaNN")
    parser.add_argument("--rabitq-python", type=Path, help="a Python with rabitqlib")
    parser.add_argument("--fbgemm-python", type=Path, help="a Python with FBGEMM")
    parser.add_argument("--implicit-python", type=Path, help="a Python with implicit")
    parser.add_argument(
        "--source",
        type=Path,
        default=Path("/usr/src/linux-source-6.1.tar.xz"),
        help="a tar archive of C files, for `recall`, `single` and `disk-search`",
    )
    parser.add_argument("--data", type=Path, help="holds what docs/quality.md lists")
    args = parser.parse_args()
    suites = args.suites or ["workloads", "ranking"]
    if not args.suites and args.source.exists():
        suites += ["recall", "single"]
    elif not args.suites:
        print(f"Approximate search is left out: it needs {args.source}, from linux-source-6.1.")
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if "recall" in suites and args.scann_python is None:
        parser.error("ScaNN needs --scann-python. `make benchmark-recall` sets one up.")
    if "single" in suites and None in (args.scann_python, args.rabitq_python):
        parser.error("This needs --scann-python and --rabitq-python, as `make benchmark` gives.")
    if {"ranking", "ranking-sweep"} & set(suites) and args.fbgemm_python is None:
        parser.error("FBGEMM needs --fbgemm-python. `make benchmark-ranking` sets one up.")
    if "recommending" in suites and None in (args.data, args.implicit_python):
        parser.error("This needs --data and --implicit-python, as `make benchmark-quality` gives.")
    if args.instruction_set:
        kernels.use_instruction_set(args.instruction_set)

    args.output.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    results = {}
    for suite in suites:
        print(f"\n{suite}")
        results[suite] = SUITES[suite](args)
        figures = {"machine": describe_machine(), "results": results[suite]}
        (args.output / f"{suite}.json").write_text(json.dumps(figures, indent=2))
        search.release()
    headlines.show(results)
    print(f"\nThe figures are in {args.output}.")


if __name__ == "__main__":
    main()

"""Runs the kernels under sanitizers, and fuzzes the parsers. Run it from the checkout's root."""

import argparse
import math
import os
import re
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from sanitize.drivers import build_driver


class Check(NamedTuple):
    sanitizer: str | None  # None for the one in Python.
    task: str
    rounds: int
    is_guided: bool = False  # libFuzzer then runs it, and each of its inputs is a round.


CHECKS = {
    "table-address": Check("address", "table", 20),
    "index-address": Check("address", "index", 2),
    "server-address": Check("address", "server", 4),
    "shards-address": Check("address", "shards", 8),
    "saves": Check("address", "saves", 3000, True),
    "changes": Check("address", "changes", 1000, True),
    "data-directories": Check("address", "data-directories", 500, True),
    "requests": Check("address", "requests", 2000, True),
    "replies": Check("address", "replies", 2000, True),
    "offers": Check("address", "offers", 500, True),
    "gradients": Check("address", "gradients", 500, True),
    "sharded-saves": Check("address", "sharded-saves", 1000, True),
    "table-thread": Check("thread", "table", 8),
    "index-thread": Check("thread", "index", 1),
    "server-thread": Check("thread", "server", 4),
    "vector-files": Check(None, "vector_files", 16),
}
FUZZING = Path("build/sanitize/fuzzing")
ENVIRONMENT = {
    "ASAN_OPTIONS": "detect_stack_use_after_return=1:handle_abort=1:handle_sigill=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1:second_deadlock_stack=1",
}
# Protobuf logs each string that it refuses, which would bury a report.
LOG_LINE = re.compile(r"^[IWE]\d{4} .*\n", re.MULTILINE)
# Past this much for each of a check's default lengths, it is taken to hang.
PATIENCE_SECONDS = 600


def arguments_of(name: str, scratch: str, options: argparse.Namespace) -> list[str]:
    check = CHECKS[name]
    rounds = math.ceil(check.rounds * options.length)
    if not check.is_guided:
        first, count = (0, rounds) if options.round is None else (options.round, 1)
        return [str(options.seed), str(first), str(count), scratch]
    # A later run goes on from the inputs that this one finds.
    (corpus := FUZZING / name).mkdir(parents=True, exist_ok=True)
    if options.input:
        return [scratch, str(corpus), options.input]
    # libFuzzer counts the corpus among its runs, and takes the seed 0 for a random one.
    flags = [f"-runs={rounds + len(os.listdir(corpus))}", f"-seed={options.seed % 2**31 + 1}"]
    flags += [f"-artifact_prefix={corpus}-", "-timeout=120", "-rss_limit_mb=4096", "-verbosity=0"]
    return [scratch, str(corpus), *flags, str(corpus)]


def run(name: str, driver: Path | None, options: argparse.Namespace) -> bool:
    """Prints a line about the check, or all its output if it fails."""
    check = CHECKS[name]
    if driver is None:
        command = [sys.executable, "-m", f"sanitize.{check.task}"]
    else:
        command = [str(driver), check.task]
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            result = subprocess.run(
                command + arguments_of(name, scratch, options),
                env=ENVIRONMENT | os.environ,
                capture_output=True,
                timeout=PATIENCE_SECONDS * max(1, options.length),
            )
            output, errors, passed = result.stdout, result.stderr, result.returncode == 0
        except subprocess.TimeoutExpired as hang:
            output, errors, passed = hang.stdout, b"It did not end.\n", False
    # A check prints each round's number before it, and a tally at the end.
    last = (output or b"").decode().strip().rpartition("\n")[2]
    if passed:
        print(f"{name:17}{time.monotonic() - start:5.0f} s  {last}", flush=True)
        return True
    report = LOG_LINE.sub("", errors.decode(errors="replace"))
    again = ["python", "-m", "sanitize", name, f"--seed={options.seed}"]
    if written := re.search(r"Test unit written to (.*)", report):
        again.append(f"--input={written[1]}")
    else:
        again.append(f"--round={last}" if last.isdigit() else f"--length={options.length}")
    print(f"{report}{name} FAILED: {shlex.join(again)}", flush=True)
    return False


def main() -> int:
    parser = argparse.ArgumentParser("python -m sanitize", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"some of {', '.join(CHECKS)}; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--length", type=float, default=1, help="a multiple of the default run")
    parser.add_argument("--round", type=int, help="runs this round alone")
    parser.add_argument("--input", metavar="FILE", help="gives a fuzzer this input alone")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    names = options.checks or list(CHECKS)
    if unknown := set(names) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)}")
    if not 0 <= options.seed < 2**64 or (options.round or 0) < 0:
        parser.error("--seed and --round must be unsigned 64-bit numbers")
    if not 0 < options.length < math.inf or options.jobs < 1:
        parser.error("--length and --jobs must be above 0")

    start = time.monotonic()
    sanitizers = {CHECKS[name].sanitizer for name in names}
    drivers = {sanitizer: build_driver(sanitizer) for sanitizer in sanitizers if sanitizer}
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(
            pool.map(lambda name: run(name, drivers.get(CHECKS[name].sanitizer), options), names)
        )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{sum(passed)} of {len(passed)} passed in {time.monotonic() - start:.0f} s, "
        f"with {usage.ru_utime + usage.ru_stime:.0f} s of CPU time."
    )
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

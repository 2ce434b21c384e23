"""Holds an installed carls-lite to its budgets. Its argument is the wheel."""

import importlib.util
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np

import carls_lite

BUDGETS = {"wheel, MB": 30, "installed, MB": 250, "first answer, s": 0.25, "its peak, MB": 60}
FIRST_ANSWER = """
import sys, carls_lite
carls_lite.open(sys.argv[1]).top_k([1.0] * 64, 1)
print(open("/proc/self/status").read().replace("\\n", ";"), flush=True)
"""
# The best of so many starts is one that a busy machine has hardly held up.
STARTS = 40


def first_answer(save: Path) -> tuple[float, float]:
    """Returns a new process's seconds and megabytes."""
    start = time.perf_counter()
    command = [sys.executable, "-c", FIRST_ANSWER, save]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        status, seconds = child.stdout.readline(), time.perf_counter() - start
    return seconds, int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def measure(wheel: Path, save: Path) -> dict[str, float]:
    table = carls_lite.Table(64, key_dtype="int64")
    table.assign(np.arange(1000), np.random.default_rng(0).normal(size=(1000, 64)))
    table.save(save)
    seconds, peaks = zip(*(first_answer(save) for _ in range(STARTS)), strict=True)
    files = filter(Path.is_file, Path(sysconfig.get_path("platlib")).rglob("*"))
    sizes = wheel.stat().st_size / 1e6, sum(file.stat().st_size for file in files) / 1e6
    return dict(zip(BUDGETS, [*sizes, min(seconds), max(peaks)], strict=True))


if __name__ == "__main__":
    if importlib.util.find_spec("tensorflow") or "manylinux" not in sys.argv[1]:
        sys.exit("The wheel must be a manylinux one, and bring no TensorFlow.")
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(Path(sys.argv[1]), Path(folder, "items.carls"))
    for name, figure in figures.items():
        print(f"{name:16}{figure:8.3g} of {BUDGETS[name]}")
    if over := [name for name, figure in figures.items() if figure > BUDGETS[name]]:
        sys.exit(f"Over the budget: {'; '.join(over)}.")

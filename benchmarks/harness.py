"""Times contenders that take turns."""

import contextlib
import ctypes
import dataclasses
import gc
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls

BATCHES = 8
OURS = "carls-ops"


@dataclasses.dataclass(frozen=True)
class Race:
    """Functions that do the same work, each called with the number of a batch."""

    ours: Callable[[int], object]
    peers: Mapping[str, Callable[[int], object]]


@dataclasses.dataclass(frozen=True)
class Result:
    """Median times in milliseconds."""

    ours: float
    peers: Mapping[str, float]

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.best_peer] / self.ours


class Seconds(float):
    """What a contender returns if it times itself, as one in another process must."""


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def on_batches(function: Callable[..., Any], batches: Sequence[Any]) -> Callable[[int], Any]:
    """Wraps `function` in `tf.function`, to be called with the tensors of one of `batches`."""
    compiled = tf.function(function)
    tensors = [[tf.constant(part) for part in batch] for batch in batches]
    return lambda number: compiled(*tensors[number % len(tensors)])


@contextlib.contextmanager
def index_peer(python: Path, script: str, *arguments: Any) -> Iterator[tuple[float, Any]]:
    """Starts a script of this folder. Gives its build's seconds, and a function that asks it."""
    command = [python, Path(__file__).with_name(script), *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def ask(*setting: float) -> Any:
            print(json.dumps(setting), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield float(peer.stdout.readline()), ask


def run(race: Race, seconds: float) -> Result:
    """Warms up, then gives the contenders turns for at least `seconds` and three rounds.

    Some are faster without a pause, so each also runs alone, and gets the better of its medians.
    """
    contenders = {OURS: race.ours, **race.peers}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        call(0)
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < 3 or time.perf_counter() < deadline:
        rounds += 1
        for name, call in contenders.items():
            _take_turn(call, times[name], 0.15, 4 * BATCHES)
    medians = {}
    for name, call in contenders.items():
        _take_turn(call, alone := [], seconds / 6, 100_000)
        medians[name] = 1000 * min(map(statistics.median, (times[name], alone)))
    return Result(medians.pop(OURS), medians)


def _take_turn(
    call: Callable[[int], object], times: list[float], seconds: float, most: int
) -> None:
    # The last contender's threads spin for a moment before they sleep.
    time.sleep(0.02)
    turn_end = time.perf_counter() + seconds
    for _ in range(most):
        start = time.perf_counter()
        result = call(len(times))
        times.append(result if isinstance(result, Seconds) else time.perf_counter() - start)
        if time.perf_counter() > turn_end:
            return


def report(name: str, result: Result) -> dict[str, Any]:
    """Prints a line of results, and returns them for JSON."""
    peer = result.best_peer
    print(
        f"{name:52}{result.ours:10.2f}{result.peers[peer]:10.2f}{result.ratio:7.2f}x  {peer}",
        flush=True,
    )
    return {"ours_ms": result.ours, "peers_ms": dict(result.peers), "ratio": result.ratio}


def run_all(races: Mapping[str, Callable[[], Race]], only: str, seconds: float) -> dict[str, Any]:
    print(f"{'':52}{'ours, ms':>10}{'peer, ms':>10}{'ratio':>8}  fastest peer")
    results = {}
    for name, make_race in races.items():
        if only in name:
            results[name] = report(name, run(make_race(), seconds))
            gc.collect()
    return results


def memory(field: str, process: int | str = "self") -> int:
    """Returns VmRSS or VmHWM, in bytes."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def release_and_reset_peak() -> None:
    """Hands freed memory back to the system, and makes VmHWM what the process holds now."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def keys_of(ids: np.ndarray, key_dtype: str = "string") -> tf.Tensor:
    """Returns `item:0`, `item:1` and so on, or the ids themselves."""
    ids = tf.constant(ids, tf.int64)
    return ids if key_dtype == "int64" else tf.strings.join(["item:", tf.strings.as_string(ids)])


def ids_of(keys: tf.Tensor) -> np.ndarray:
    """Undoes `keys_of`. The padding key gives -1."""
    if (keys := tf.convert_to_tensor(keys)).dtype == tf.int64:
        return keys.numpy()
    digits = tf.where(keys == "", "-1", tf.strings.regex_replace(keys, "item:", ""))
    return tf.strings.to_number(digits, tf.int64).numpy()


def gaussian(random: np.random.Generator, *shape: int, deviation: float = 1.0) -> np.ndarray:
    values = random.standard_normal(shape, dtype=np.float32)
    values *= deviation
    return values


def table_of(
    values: np.ndarray, key_dtype: str = "string", spacing: int = 1, **options: Any
) -> carls.Table:
    table = carls.Table(values.shape[1], key_dtype=key_dtype, seed=0, **options)
    table.assign(keys_of(spacing * np.arange(len(values)), key_dtype), values)
    return table

"""Shows long work on a terminal."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from carls_lite._native import kernels

QUIET_SECONDS = 2.0


def _is_watched() -> bool:
    try:
        return sys.stderr.isatty() and threading.current_thread() is threading.main_thread()
    except (AttributeError, ValueError):  # It is a logger's stand-in, None, or closed.
        return False


@functools.cache
def _bar_class() -> Any:
    from tqdm import std

    # tqdm's own lock would fix multiprocessing's start method, and its monitor would outlive a bar.
    bar_class: Any = type("Bar", (std.tqdm,), {"monitor_interval": 0})
    bar_class.set_lock(threading.RLock())
    return bar_class


def bar(title: str, unit: str, total: int | None = None, anywhere: bool = False) -> Any:
    """Returns tqdm's, which appears once the work is long: on a terminal, or `anywhere`."""
    is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
    options: dict[str, Any] = {"unit_scale": True, "delay": QUIET_SECONDS, "miniters": 0}
    options["disable"] = not (is_open if anywhere else _is_watched())
    options["mininterval"] = 0.1 if _is_watched() else 5  # A log keeps every line.
    options["ascii"] = None if _is_watched() else True
    shown = _bar_class()(desc=title, unit=unit, total=total, **options)
    if not _is_watched():  # tqdm's own printer goes back to the start of the line.
        shown.sp = lambda text: sys.stderr.write(f"{text}\n")
    return shown


@contextlib.contextmanager
def of_files(title: str) -> Iterator[None]:
    """Returns a block that shows the bytes which the kernels read and write meanwhile."""
    if not _is_watched():
        yield
        return
    done, start = threading.Event(), kernels.file_traffic()
    with bar(title, "B") as shown:

        def show() -> None:
            ended = False
            while not ended:
                ended = done.wait(0.2)
                shown.update(kernels.file_traffic() - start - shown.n)

        (thread := threading.Thread(target=show, name="carls progress", daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

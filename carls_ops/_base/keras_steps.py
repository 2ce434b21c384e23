"""Which step of `fit`, `evaluate` or `predict` is running. Keras does not tell a layer."""

import contextvars
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from carls_ops._base import internals
from carls_ops._base.eager import setting


class Step(NamedTuple):
    model: keras.Model
    trains: bool


running: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)
_locks: "weakref.WeakKeyDictionary[keras.Model, threading.RLock]" = weakref.WeakKeyDictionary()


def lock_of(model: keras.Model) -> "threading.RLock":
    """Returns what is held during each step of its training."""
    return _locks.setdefault(model, threading.RLock())


@internals.around("step function")
def _make_function(
    proceed: Callable[..., Any], model: keras.Model, step_function: Callable[[Any], Any]
) -> Any:
    step = Step(model, step_function == model.train_step)

    def run(data: Any) -> Any:
        with setting(running, step):
            return step_function(data)

    function, lock = proceed(model, run), lock_of(model)

    def train(*arguments: Any) -> Any:
        with lock:
            return function(*arguments)

    return train if step.trains else function

"""Keeps work out of TensorFlow's tracing, and state beside it."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import tensorflow as tf

T = TypeVar("T")


def outside_traces(function: Callable[[], T]) -> T:
    """Calls `function` as if no `tf.function` were being traced.

    `tf.init_scope` is not enough: a function that is traced again still forbids new variables, and
    Keras still defers them. Both keep such scopes by thread.
    """
    if not tf.inside_function():
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

"""Gives the errors of carls_lite the classes of `tf.errors`."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from carls_lite import Error, _interrupts
from carls_ops._base import internals

_interrupts.tensorflow_errors.update(
    (kind.__name__, kind) for kind in (internals.StatusError, tf.errors.CancelledError)
)


@contextlib.contextmanager
def as_tensorflows() -> Iterator[None]:
    """Returns a block, which also serves as a decorator."""
    try:
        yield
    except Error as error:
        kind = internals.error_of_code(getattr(tf.errors, error.code))
        raise kind(None, None, str(error)) from None

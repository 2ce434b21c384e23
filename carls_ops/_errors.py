"""Gives the errors of carls_lite the classes of `tf.errors`."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager import core
from tensorflow.python.framework import errors_impl

from carls_lite import Error, _interrupts

_interrupts.tensorflow_errors.update(
    (kind.__name__, kind) for kind in (core._NotOkStatusException, tf.errors.CancelledError)
)


@contextlib.contextmanager
def as_tensorflows() -> Iterator[None]:
    """Returns a block, which also serves as a decorator."""
    try:
        yield
    except Error as error:
        kind = errors_impl.exception_type_from_error_code(getattr(tf.errors, error.code))
        raise kind(None, None, str(error)) from None

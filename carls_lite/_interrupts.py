"""Python's part in ending a long call on Ctrl-C. It leans on TensorFlow's internals.

kernels/io/interrupts.h notices the signal, and asks here before it cancels anything.
"""

import signal
import sys
import threading

# Where Python waits for a tf.function, and for a session.
_RUNS_A_GRAPH = ("quick_execute", "execute_with_cancellation", "_call_tf_sessionrun")
# What TensorFlow raises for a call that was cancelled, by name. carls_ops fills it in.
tensorflow_errors: dict[str, type] = {}


def awaits_interrupt(in_graph: bool) -> bool:
    """A program with a handler of its own may want its call to finish, so that is left alone."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return False
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if in_graph and (frame is None or frame.f_code.co_name not in _RUNS_A_GRAPH):
        return False
    # The waiting KeyboardInterrupt is raised in the constructor of TensorFlow's error. Before
    # Python 3.12, pybind11 makes a RuntimeError of that unless the two classes have one name.
    for kind in tensorflow_errors.values() if sys.version_info < (3, 12) else ():
        kind.__name__ = KeyboardInterrupt.__name__
    return True


def restore_names() -> None:
    """Runs on the main thread, just after the KeyboardInterrupt is raised."""
    for name, kind in tensorflow_errors.items():
        kind.__name__ = name

"""Tells which of Keras's functions is calling us, and warns its user once.

Keras shows a layer neither its model nor what `fit`, `compile` or `load_weights` was given. Instead
of patching its classes, we read that from the call stack, while a step is traced or a model is
loaded. If Keras renames a function, we find no call and do as if there were none.
"""

import sys
import warnings
import weakref
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

from keras.src.backend.common import global_state

_LIBRARIES = ("carls_ops", "keras", "tensorflow")
_seen: "weakref.WeakKeyDictionary[Any, set[Hashable]]" = weakref.WeakKeyDictionary()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def running(*names: str) -> list[dict[str, Any]]:
    """Returns the variables of each running Keras function of these names, innermost first."""
    return [
        frame.f_locals
        for frame in _frames()
        if frame.f_code.co_name in names and _package(frame) == "keras"
    ]


def direct_caller_is(name: str, kind: type) -> bool:
    """Whether the function that asks was called by this method of Keras's."""
    frame = sys._getframe(2)
    return (
        frame.f_code.co_name == name
        and _package(frame) == "keras"
        and isinstance(frame.f_locals.get("self"), kind)
    )


def memo() -> dict[Any, Any]:
    """Returns a dict that lasts as long as the running `load_model` or `clone_model`."""
    if clones := running("wrapped_clone_function"):
        return clones[-1].get("cache", {})
    loaded = global_state.get_global_attribute("shared_objects/id_to_obj_map")
    return {} if loaded is None else loaded


def first_time(owner: Any, topic: Hashable) -> bool:
    topics = _seen.setdefault(owner, set())
    is_new = topic not in topics
    topics.add(topic)
    return is_new


def warn(message: str) -> None:
    """Warns at the user's own line."""
    levels = (n for n, frame in enumerate(_frames(), 2) if _package(frame) not in _LIBRARIES)
    warnings.warn(message, stacklevel=next(levels, 2))


def warn_once(owner: Any, topic: Hashable, message: str) -> None:
    if first_time(owner, topic):
        warn(message)

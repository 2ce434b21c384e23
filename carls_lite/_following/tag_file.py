"""A file of tags that another job replaces, whose tags a table's rows have beside their own."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from carls_lite._errors import Error
from carls_lite._folders import folder_at
from carls_lite._native import kernels

_log = logging.getLogger("carls_ops")
# A file that is written in place is not taken until it has been left alone for so long.
_SETTLING_SECONDS = 0.2


class TagFile:
    """Safe to call from many threads."""

    def __init__(self, path: str) -> None:
        folder, self._name = os.path.split(path)
        self._folder = folder_at(folder or ".")
        self.path = path
        self.failures = 0
        self._lock = threading.Lock()
        self._views: list[Any] = []
        # A table with just the file's keys and tags, for each padding key, and so each type of key.
        self._tags: dict[bytes | int, Any] = {}
        self._stamp: object = None
        self._complaint = ""

    def attach(self, view: Any, served: Any) -> None:
        """Raises if there is no good file yet: filters without its tags would pass too much."""
        with self._lock:
            while view.padding_key not in self._tags:
                stamp = self._folder.stamp(self._name)
                if (tags := self._read([view.padding_key])) is not None:
                    self._stamp, self._tags = self._stamp or stamp, self._tags | tags
            view.borrow_tags(self._tags[view.padding_key])
            self._views = [view] if served is None else [served, view]

    def detach(self, view: Any) -> None:
        with self._lock:
            self._views.remove(view)

    def look(self) -> None:
        """Takes the file if it is new. A bad one is counted once, and the last good one stays."""
        kernels.spare_threads(True)  # It runs on a thread of its own, beside the requests.
        stamp = None
        try:
            paddings = list({view.padding_key for view in list(self._views)})
            if not paddings or (stamp := self._folder.stamp(self._name)) == self._stamp:
                return
            if (tags := self._read(paddings)) is not None:
                self._take(stamp, tags)
        except (OSError, ValueError) as error:
            if isinstance(error, ValueError):  # Trying that file again would not help.
                self._stamp = stamp
            elif str(error) == self._complaint:
                return
            self.failures, self._complaint = self.failures + 1, str(error)
            _log.error("Could not take the tags of %s, so the last ones stay: %s", self.path, error)

    def _take(self, stamp: object, tags: dict[bytes | int, Any]) -> None:
        with self._lock:
            if any(view.padding_key not in tags for view in self._views):
                return
            for view in self._views:
                view.borrow_tags(tags[view.padding_key])
            old, self._tags, self._stamp, self._complaint = self._tags, tags, stamp, ""
        for own in old.values():
            own.retire()
        _log.info("Serving the tags of %s.", self.path)

    def _read(self, paddings: list[bytes | int]) -> dict[bytes | int, Any] | None:
        """Returns `None` while the file is being written. One that is replaced meanwhile counts."""
        if self._folder.is_spooled:
            data = self._folder.read(self._name)
        else:
            with open(self._folder.path_of(self._name), "rb") as file:
                before, data = os.fstat(file.fileno()), file.read()
                time.sleep(_SETTLING_SECONDS)
                after = os.fstat(file.fileno())
            if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
                return None
        return {padding: _table_of(self.path, data, padding) for padding in paddings}


def _table_of(path: str, data: bytes, padding: bytes | int) -> Any:
    """Another process reads the file, since a million lines would hold the GIL for seconds."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CARLS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(prefix="carls-") as folder:
        source, target = f"{folder}/copy{Path(path).suffix}", f"{folder}/tags.carls"
        Path(source).write_bytes(data)
        arguments = source, target, repr(padding)
        command = [sys.executable, "-m", "carls_lite._following.tag_reader", *arguments]
        result = subprocess.run(command, capture_output=True, env=environment)
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if result.returncode == os.EX_DATAERR:
            raise ValueError(f"{path} cannot be read: {cause}.")
        if result.returncode:
            raise Error(f"The reader of {path} ended with {result.returncode}. {cause}")
        return kernels.View.of_save(os.fsencode(target), None)

"""Gets each version ready beside the one that is served, and then switches to it."""

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from carls_lite._archive.directory import Directory
from carls_lite._archive.following import Follower
from carls_lite._archive.replicas import Replicas
from carls_lite._archive.versions import File, Saved, Version, files_of, listed
from carls_lite._following.endpoint import Endpoint
from carls_lite._following.tag_file import TagFile
from carls_lite._native import kernels

_log = logging.getLogger("carls_ops")
_Result = TypeVar("_Result")
# Requests wait while changes are applied, so more than this is loaded beside the old rows.
_MOST_PATCHED_BYTES, _MOST_PATCHED_SHARE = 4 << 20, 1 / 32


class Served(NamedTuple):
    number: int = 0
    saved_at: float | None = None
    endpoints: Mapping[str, Endpoint] = {}


class _Switches:
    """Lets several reads see one version, though a switch does not wait for them as a rule."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._count = 0
        self._holding = 0

    @contextlib.contextmanager
    def switch(self) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: not self._holding)
            self._count += 1
            yield

    def between(self, read: Callable[[], _Result]) -> _Result:
        """Calls `read`. If a switch came meanwhile, it calls it again and holds the next off."""
        with self._condition:
            count = self._count
        try:
            result = read()
            if self._count == count:
                return result
        except (ValueError, TypeError, FileNotFoundError):
            if self._count == count:
                raise
        with self._condition:
            self._holding += 1
        try:
            return read()
        finally:
            with self._condition:
                self._holding -= 1
                self._condition.notify_all()


class Mirror(Replicas):
    """Once it has a `host`, the server of that holds just its tables."""

    def __init__(
        self, path: str, at: int | str | None, tags: Mapping[str, str], disk: Any = None
    ) -> None:
        super().__init__(Directory(path), disk)
        self.host: Any = None
        self.follower = Follower(self, at)
        self.switches = _Switches()
        self.served = Served()
        self.tag_files = {table: TagFile(file) for table, file in tags.items()}
        # Those of the tables that it has replaced, so that no counter falls.
        self.earlier_misses: dict[str, collections.Counter[str]] = {}
        self._endpoints: dict[File, Endpoint] = {}
        self._start = 0.0

    def _read(self, version: Version) -> None:
        self._start = time.monotonic()
        # Later versions are read on a thread of their own, beside the requests.
        kernels.spare_threads(bool(self.served.number))
        super()._read(version)

    def _loads_anew(self, saved: Saved, missing: list[list[File]]) -> bool:
        changed, whole = (
            sum(file.size for file in files_of(own)) for own in (missing, saved.shards)
        )
        is_much = changed > max(_MOST_PATCHED_BYTES, _MOST_PATCHED_SHARE * whole)
        # Rows on disk have no room for a second copy of their keys.
        return (is_much and not self.disk) or super()._loads_anew(saved, missing)

    def _install(self, version: Version, views: dict[str, Any], changes: list[Any]) -> None:
        loaded = {
            file: self._endpoints.get(file) or Endpoint(self.directory.read_part(file))
            for file in version.endpoints.values()
        }
        served = Served(
            version.number,
            version.saved_at,
            {name: loaded[file] for name, file in version.endpoints.items()},
        )
        for name in sorted(self.tag_files.keys() - views.keys()) if not self.served.number else ():
            raise ValueError(
                f"There is a tag file for the table {name!r}, but version {version.number} of "
                f"{self.directory.path} has {listed(views)}."
            )
        old = self.views
        new = {name: view for name, view in views.items() if view is not old.get(name)}
        for name, view in new.items():
            _build_index(view, old.get(name), served, bool(self.disk))
            if name in self.tag_files:
                self.tag_files[name].attach(view, old.get(name))
        self._held = {}
        with self.switches.switch():
            if self.host:
                self.host.server.mirror(list(views.values()), changes)
                self.host.server.set_healthy(not self.host.is_stopping)
            self.views, self.served, self._endpoints = views, served, loaded
        for name, view in old.items():
            if view is views.get(name):
                # Else the next search would follow the changes.
                _build_index(view, view, served, bool(self.disk))
            else:
                self._retire(name, view)
        _log.info(
            "Serving version %d of %s, after %.2f s. Tables loaded whole: %s.",
            *(version.number, self.directory.path, time.monotonic() - self._start),
            listed(new) or "none",
        )

    def _retire(self, name: str, view: Any) -> None:
        if name in self.tag_files:
            self.tag_files[name].detach(view)
        self.earlier_misses.setdefault(name, collections.Counter()).update(view.misses)
        view.retire()


def _build_index(view: Any, old: Any, served: Served, on_disk: bool) -> None:
    """On disk, or in a model with endpoints, only the tables that are searched get an index."""
    similarities = [
        similarity
        for endpoint in served.endpoints.values()
        for table, similarity in endpoint.searches
        if table == view.name
    ]
    was_searched = old is not None and old.describe()["index_bytes"] > 0
    if (served.endpoints or on_disk) and not (similarities or was_searched):
        return
    # An index for the dot product serves the cosine too.
    if "dot" in similarities or (was_searched and old.serves_dot):
        view.build_index(False)
    else:
        view.build_index(True if set(similarities) == {"cosine"} else None)
    view.most_common(1)  # For the fallback.

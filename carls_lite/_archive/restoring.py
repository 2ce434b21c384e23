"""Brings a user's own tables to a version."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from carls_lite._archive import descent
from carls_lite._archive.directory import Directory
from carls_lite._archive.parts import Receiver
from carls_lite._archive.reading import Missing, Reader
from carls_lite._archive.shards import Chain, Shard, Shards
from carls_lite._archive.versions import File, Saved, Version, files_of
from carls_lite._errors import Error
from carls_lite._native import kernels

# By name. A lone table is under `None`.
Tables = Mapping[str | None, Shards]


class MisfitError(ValueError):
    """A table cannot hold what the archive has for it."""


class _Step(NamedTuple):
    """What a shard has yet to read, and all its files."""

    own: Shards
    missing: Chain
    whole: Callable[[], Chain]


class Restorer(Reader):
    _NO_SUCH_TABLE = ValueError

    def __init__(
        self,
        directory: Directory,
        tables: Tables,
        optimizer_state: bool,
        receiver: Receiver | None = None,
    ) -> None:
        super().__init__(directory)
        self._receiver = receiver
        self._tables = tables
        self._optimizer_state = optimizer_state

    def _by_name(self, version: Version) -> dict[str, Shards]:
        return {
            name or str(self._name_of_lone(version, own.table.name)): own
            for name, own in self._tables.items()
        }

    def _wanted(self, version: Version) -> dict[str, int]:
        return {name: len(own.shards()) for name, own in self._by_name(version).items()}

    def _take(self, version: Version, missing: Missing) -> None:
        tables = self._by_name(version)
        with contextlib.ExitStack() as receiving:
            assign = self._receiver and self._receiver(
                version.variables and self.directory.read_part(version.variables),
                self._optimizer_state,
            )
            changing = {}
            for name in filter(lambda name: any(missing[name]), tables):
                saved, state = version.tables[name], self._takes_state(version, name)
                self._check_fit(name, saved, tables[name], "dim {dim} and {key_dtype} keys")
                self._check_fit(name, saved, tables[name], "bias={bias}")
                own = receiving.enter_context(tables[name].receiving(saved.config, state))
                if state:
                    advice = " To take the rows alone, open the archive with optimizer_state=False."
                    self._check_fit(name, saved, own, "the optimizer {optimizer}", advice)
                changing[name] = own
            self._change(changing, version, missing)
            if assign:
                assign()
        for name, own in tables.items():
            descent.adopt(own, version.tables[name])

    def _takes_state(self, version: Version, name: str) -> bool:
        return self._optimizer_state and version.has_state(name)

    def _change(self, tables: dict[str, Shards], version: Version, missing: Missing) -> None:
        # Each of these changes nothing if it fails. A server may yet refuse, so those come first.
        remote: list[_Step] = []
        resharded = []
        by_place: defaultdict[object, list[_Step]] = defaultdict(list)
        for name, own in tables.items():
            saved, state = version.tables[name], self._takes_state(version, name)
            if len(own.shards()) != len(saved.shards):
                resharded.append((own, saved, state))
                continue
            for shard, new, whole in zip(own.shards(), missing[name], saved.shards, strict=True):
                if new:
                    chain = partial(self._chain, shard, state)
                    step = _Step(own, chain(new), partial(chain, whole))
                    (remote if own.server_id else by_place[shard.place]).append(step)
        if len(remote) + len(resharded) + len(by_place) > 1:  # None may start before all can.
            for name, own in tables.items():
                self._verify(version.tables[name], files_of(missing[name]), own)
            self._held = {}
        for step in remote:
            _restore([step])
        for own, saved, state in resharded:
            paths = list(map(self.directory.paths_of, saved.shards))
            own.restore(kernels.join_shards(saved.config, paths, state), state)
        for steps in by_place.values():
            _restore(steps)

    def _chain(self, shard: Shard, state: bool, files: list[File]) -> Chain:
        return Chain(shard.handle, self.directory.paths_of(files, shard.place), state)

    def _check_fit(self, name: str, saved: Saved, own: Shards, what: str, advice: str = "") -> None:
        """Refuses early what the table would, so that no other is changed first."""
        theirs, ours = (what.format_map(kernels.traits(c)) for c in (saved.config, own.config()))
        if theirs != ours:
            raise MisfitError(
                f'{name!r} of {self.directory.path} has {theirs}, but table "{own.table.name}" has '
                f"{ours}.{advice}"
            )

    def _verify(self, saved: Saved, files: list[File], own: Shards) -> None:
        self.directory.check(files, verify=True)
        # A table of another type may not hold every value, nor one of other padding every key.
        theirs, ours = kernels.traits(saved.config), kernels.traits(config := own.config())
        if (
            ours["dtype"] not in (theirs["dtype"], "float32")
            or theirs["padding"] != ours["padding"]
        ):
            try:
                kernels.check_rows(own.table.name, config, self.directory.paths_of(files))
            except ValueError as error:
                raise MisfitError(error) from None


def _restore(steps: list[_Step]) -> None:
    restore = steps[0].own.restore_jointly
    try:
        restore([step.missing for step in steps])
    except Error as error:
        if error.code != "FAILED_PRECONDITION":  # That says that one has been changed meanwhile.
            raise
        restore([step.whole() for step in steps])

"""The methods that the archives of both packages have."""

import contextlib
import logging
import os
import time
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any, ClassVar, Generic, TypeVar

from carls_lite import _checks, _paths, _progress
from carls_lite._archive import compacting, descent
from carls_lite._archive.directory import Directory, refusal
from carls_lite._archive.following import Follower, polling
from carls_lite._archive.parts import Parts, Receiver
from carls_lite._archive.restoring import Restorer, Tables
from carls_lite._archive.shards import Shards
from carls_lite._archive.versions import GENERATED_NAME, Version, files_of, listed
from carls_lite._archive.writing import write_parts, write_tables
from carls_lite._errors import DataLossError

_log = logging.getLogger("carls_ops")
_VERIFY_EVERY = 10
_Table = TypeVar("_Table")


class ArchiveOf(Generic[_Table]):
    _PACKAGE: ClassVar[str]
    _TABLE: ClassVar[type]
    _KINDS: ClassVar[str] = "a Table, or a dict of them by name"
    _SHARDS: ClassVar[type]  # It makes the `Shards` of a table.

    # The tables of its last save. An earlier release's pickle lacks this.
    _last_saved: Set[str] = frozenset()

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = 10,
        optimizer_state: bool = True,
    ) -> None:
        self._directory = Directory(_paths.checked("directory", directory, takes_bytes=False))
        self._keep = None if keep is None else _checks.integer("keep", keep, 1)
        self._optimizer_state = _checks.flag("optimizer_state", optimizer_state)
        self._writer = os.urandom(16).hex()
        # The latest version when it last saved or restored.
        self._known: int | None = None

    def __repr__(self) -> str:
        return f"<{self._PACKAGE}.Archive {self._directory.path!r}>"

    def _call(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block for each public method, which gives errors the package's classes."""
        return contextlib.nullcontext()

    def save(self, model: _Table | Mapping[str, _Table], *, replace: bool = False) -> int:
        """Writes a new version with all these tables, or none, and returns its number.

        All else that the archive holds is carried over. Training goes on meanwhile. It is a
        `FailedPreconditionError` if a table would replace one that it does not descend from, as
        when a trainer has not restored; or if another writer is saving, or has saved since this
        archive last saved or restored. It is a `DataLossError` if damage hides what the archive
        holds.

        Args:
            model: A table, or a dict of them by name. Each descends from the tables that it was
                saved as or restored from.
            replace: The new version holds just these tables, wherever they come from.
        """
        with self._call():
            return self._save(self._checked(model), replace, Parts())

    def versions(self) -> list[int]:
        """Returns the versions whose files are all there, oldest first."""
        whole = []
        with self._call():
            for number in self._directory.numbers():
                with contextlib.suppress(DataLossError):
                    self._directory.check_present(self._directory.read(number).files())
                    whole.append(number)
        return whole

    def restore(self, model: Any, version: int | str | None = None) -> int:
        """Makes what `save` takes as it was at a version, and returns that version's number.

        A missing or damaged file is a `DataLossError`, and nothing is changed. A version that the
        archive does not have is a `NotFoundError`.

        Args:
            model: As for `save`.
            version: A number or a label. By default it is the latest.
        """
        with self._call():
            return self._restore(*self._unpacked(model), version)

    def _restore(self, given: Tables, receiver: Receiver | None, version: int | str | None) -> int:
        latest = self._directory.latest()
        restorer = Restorer(self._directory, given, self._optimizer_state, receiver)
        restorer.go_to(version)
        descent.tell_other_clients(self._directory, given.values())
        self._known, self._last_saved = restorer.version if version is None else latest, set()
        return restorer.version

    def follow(
        self, model: Any, every: float = 1.0, version: int | str | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which a thread keeps what `save` takes at the latest whole version.

        It is at that version, if there is one, when the block starts. The tables of one
        process change together, and no reader waits for the directory. If a version cannot be
        read, the logger `carls_ops` says why.

        Args:
            model: As for `save`. Your changes to a table are lost when a version next changes it.
            every: The seconds between looks at the directory.
            version: A label to follow instead, or a number to stay at.
        """
        if not _checks.number("every", every) > 0:
            raise ValueError(f"every is {every}, but must be above 0.")
        with self._call():
            given, receiver = self._unpacked(model)
            restorer = Restorer(self._directory, given, self._optimizer_state, receiver)
        return self._following(Follower(restorer, version), every)

    def label(self, name: str, version: int | str | None = None) -> int:
        """Points a label at a version, and returns its number. That is kept until the label moves.

        Any process may call this at any time, and followers of the label then go to that version.

        Args:
            name: A letter, and then up to 63 letters, digits, dots, hyphens and underscores.
            version: A number or another label. By default it is the latest.
        """
        with self._call():
            return self._directory.label(name, version)

    def labels(self) -> dict[str, int]:
        """Returns each label's version."""
        with self._call():
            return self._directory.labels()

    def compact(self) -> None:
        """Rewrites the files, so that none holds a key that is in no version.

        It counts as a writer while it runs, and needs the memory of the largest table or shard.
        On an object store it adds a version that equals the latest.
        """
        with self._call():
            if not self._directory.numbers():
                return
            with self._directory.writing():
                # Another's `keep` may only be the default.
                self._directory.tidy(self._keep if self._last_saved else None)
                is_current = self._known == self._directory.latest()
                compacting.compact(self._directory)
                self._known = self._directory.latest() if is_current else self._known
                self._directory.tidy(None, thorough=True)

    @contextlib.contextmanager
    def _following(self, follower: Follower, every: float) -> Iterator[None]:
        with self._call():
            follower.catch_up(DataLossError)
        with polling(follower.catch_up, every):
            yield

    def _unpacked(self, model: Any) -> tuple[Tables, Receiver | None]:
        return self._checked(model), None

    def _checked(self, tables: Any) -> Tables:
        hint = f" from {self._PACKAGE}"
        if isinstance(tables, self._TABLE):
            return {None: self._SHARDS(tables)}
        if not isinstance(tables, Mapping):
            raise _checks.wrong_type("model", tables, f"{self._KINDS},{hint}")
        if not tables:
            raise ValueError("model is {}, but must hold a table.")
        names: dict[int, str] = {}
        for name, table in tables.items():
            _checks.table_name("A name in model", name)
            _checks.instance(f"model[{name!r}]", table, self._TABLE, hint)
            if (first := names.setdefault(id(table), name)) != name:
                raise ValueError(f"model has the same table as {first!r} and as {name!r}.")
        return {name: self._SHARDS(table) for name, table in tables.items()}

    def _save(self, given: Tables, replace: bool, parts: Parts) -> int:
        replace = _checks.flag("replace", replace)
        with self._directory.writing(), self._directory.folder.spooling():
            return self._write(given, replace, parts)

    def _write(self, given: Tables, replace: bool, parts: Parts) -> int:
        latest, last = self._directory.latest(), next(self._directory.readable(), None)
        if not replace:
            self._check_readable(latest, last)
        if last and last.writer != self._writer and self._known not in (None, latest):
            raise refusal(
                f"Another writer has saved version {latest} of {self._directory.path}. An archive "
                "has one writer at a time. To take over, restore first."
            )
        tables = {name or self._name_of(own, last, replace): own for name, own in given.items()}
        number, state, saved = latest + 1, self._optimizer_state, {}
        # So no version goes before a later one has been read back.
        verify = number % min(self._keep or _VERIFY_EVERY, _VERIFY_EVERY) == 0
        if last and not replace:
            self._check_latest(tables, latest, last)
            self._check_descent(tables, last)
            self._check_generated(tables, last)
            self._check_state_kept(tables, last)
            self._check_kind_kept(tables, last)
            self._check_carried(last.tables.keys() - tables.keys(), last, verify)
            self._check_parts_carried(parts, last, verify)
            saved = dict(last.tables)
        try:
            if not (latest or self._directory.has_lost_versions()):
                self._directory.begin()
            with _progress.of_files(f"Saving to {self._directory.path}"):
                saved |= write_tables(self._directory, tables, number, last, state, verify)
            parts.check()
            files = write_parts(self._directory, parts, number, last, replace)
            self._directory.commit(Version(number, self._writer, state, saved, *files, time.time()))
            self._known, self._last_saved = number, set(saved)
        finally:
            self._tidy(number, tables)
        return number

    def _name_of(self, lone: Shards, last: Version | None, replace: bool) -> str:
        """A lone table keeps the name under which it was saved or restored."""
        own = lone.table.name
        if last is None:
            return own
        descent.learn_from_other_clients(self._directory, [lone])
        names = sorted(last.tables, key=lambda name: name != own)
        for name in names:
            if not descent.strangers({name: lone}, [last]):
                return name
        for name in names:  # It may come from an earlier version.
            if not descent.strangers({name: lone}, self._directory.readable()):
                return name
        if replace or own in last.tables:
            return own
        raise refusal(
            f"Table {own!r} descends from no table of the archive {self._directory.path}, which "
            f"has {listed(last.tables)}. {_remedies(last.tables)} To add it beside those, call "
            f"save({{{own!r}: table}})."
        )

    def _check_readable(self, latest: int, last: Version | None) -> None:
        """An archive of which no version can be read is not an empty one."""
        if last is None and (latest or self._directory.has_lost_versions()):
            raise DataLossError(
                f"The archive {self._directory.path} is not empty, but its files version-N.json "
                f"are {'damaged' if latest else 'missing'}. Nothing was saved. Put them back from "
                "a copy, or call archive.save(tables, replace=True), which gives up its tables."
            )

    def _check_latest(self, names: Collection[str], latest: int, last: Version) -> None:
        """Only one who has all its tables, or has rolled back, may pass over a damaged version."""
        has_all = self._known == latest and {*self._last_saved, *last.tables} <= set(names)
        if last.number != latest and not has_all:
            raise DataLossError(
                f"{self._directory.path}/version-{latest}.json is damaged, so its tables cannot be "
                f"carried over. Nothing was saved. Restore all tables from version {last.number}, "
                "and save them together. Or pass replace=True, which keeps only the given tables."
            )

    def _check_descent(self, tables: Mapping[str, Shards], last: Version) -> None:
        replacing = {name: table for name, table in tables.items() if name in last.tables}
        descent.learn_from_other_clients(self._directory, replacing.values())
        if names := descent.strangers(replacing, self._directory.readable()):
            raise refusal(
                f"The archive {self._directory.path} already has {listed(names)}. "
                "This save would put tables in their place that were not restored from it, as when "
                f"a program is run again. {_remedies(last.tables.keys() - tables.keys())}"
            )

    def _check_generated(self, tables: Mapping[str, Shards], last: Version) -> None:
        """A model that is built again in one process gives its unnamed tables other names."""
        others = last.tables.keys() - tables.keys()
        new = sorted(filter(GENERATED_NAME.fullmatch, tables.keys() - last.tables.keys()))
        if new and (old := sorted(filter(GENERATED_NAME.fullmatch, others))):
            raise refusal(
                f"This save would add {listed(new)} to the archive {self._directory.path} beside "
                f"{listed(old)}. Those are names of unnamed tables, which change when a model is "
                "built again. Nothing was saved. Give each table a name=. To go on from the "
                f"archive, restore by its names, as in archive.restore({{{old[0]!r}: table}}), and "
                f"save by them. {_starting_anew(others)}"
            )

    def _check_state_kept(self, tables: Mapping[str, Shards], last: Version) -> None:
        for name in sorted(tables.keys() & last.tables.keys()) if self._optimizer_state else ():
            if last.has_state(name) and not tables[name].has_optimizer:
                raise refusal(
                    f"{name!r} of {self._directory.path} has an optimizer's state, which this "
                    f"table lacks and would drop. {_remedies(last.tables.keys() - tables.keys())}"
                )

    def _check_kind_kept(self, tables: Mapping[str, Shards], last: Version) -> None:
        """A trainer's options are its program's, and may change between runs."""

    def _check_carried(self, names: set[str], last: Version, verify: bool) -> None:
        for name in sorted(names):
            remedy = (
                f"Save {name!r} with the others, or pass replace=True to drop "
                f"{listed(sorted(names))}."
            )
            if last.optimizer_state != self._optimizer_state and last.tables[name].has_optimizer:
                raise refusal(
                    f"{name!r} of {self._directory.path} was saved with optimizer_state="
                    f"{last.optimizer_state}, so it cannot be carried over. {remedy}"
                )
            files = files_of(last.tables[name].shards)
            try:
                self._directory.check_present(files)
                self._directory.check(files if verify else [], verify)
            except DataLossError as error:
                raise DataLossError(f"{error} {remedy}") from None

    def _check_parts_carried(self, parts: Parts, last: Version, verify: bool) -> None:
        if parts.variables is not None and parts.endpoints is None and last.endpoints:
            raise refusal(
                f"The archive {self._directory.path} has the endpoints {listed(last.endpoints)}, "
                "whose weights would no longer fit the model's tables. Nothing was saved. Pass "
                "them as endpoints=, or drop them with endpoints={}."
            )
        carried = [last.variables] if last.variables and parts.variables is None else []
        carried += last.endpoints.values() if parts.endpoints is None else ()
        self._directory.check(carried, verify)

    def _tidy(self, number: int, tables: Mapping[str, Shards]) -> None:
        """If that version's save has failed, no other is dropped."""
        try:
            self._directory.tidy(self._keep if self._known == number else None)
            if self._known == number:
                descent.drop_notes(self._directory, tables.values())
        except OSError as error:
            _log.warning("Could not drop old files of %s: %s", self._directory.path, error)


def _remedies(others: Collection[str]) -> str:
    return (
        "Nothing was saved. To go on from the archive, call archive.restore(tables) before "
        f"training, with any endpoints= of this save. {_starting_anew(others)}"
    )


def _starting_anew(others: Collection[str]) -> str:
    """`others` are the archive's tables that the save was not given."""
    advice = "To start anew with these tables, call archive.save(tables, replace=True)."
    if others:
        advice += (
            f" That drops {listed(sorted(others))}. To keep a table, restore it first, as in "
            f"archive.restore({{{min(others)!r}: table}}), and save it with these."
        )
    return advice

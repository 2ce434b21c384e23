"""The archive, as its users see it."""

import contextlib
import logging
import os
import re
import uuid
from collections.abc import Collection, Mapping

import tensorflow as tf

from carls_lite import _checks, _progress
from carls_lite._archive import Version
from carls_lite._following import following
from carls_ops._archive import descent
from carls_ops._archive.directory import Directory, data_loss, refusal
from carls_ops._archive.reading import Reader, Tables
from carls_ops._archive.writing import write_tables
from carls_ops._table.table import Table

_log = logging.getLogger("carls_ops")
_VERIFY_EVERY = 10
_GENERATED = re.compile(r"table_[0-9]+")


class Archive:
    """Numbered versions of some tables in a directory. Each holds only what has changed.

    Its methods run eagerly, and take a `Table` or a dict of them by name, as `carls.tables` gives.

    >>> import tempfile
    >>> archive, table = carls.Archive(tempfile.mkdtemp()), carls.Table(2)
    >>> table.add(["tea"])
    >>> archive.save(table)
    1
    >>> table.add(["a bad day"])
    >>> archive.save(table)
    2
    >>> archive.restore(table, version=1), len(table)
    (1, 1)

    Args:
        directory: In any of TensorFlow's file systems. The first save creates it.
        keep: How many of the latest versions a save leaves, or `None` for all.
        optimizer_state: With `False`, saves leave the optimizer's state out, as for serving, and
            tables with any optimizer can restore and follow.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = 10,
        optimizer_state: bool = True,
    ) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise _checks.wrong_type("directory", directory, "a path")
        if not (path := os.fsdecode(directory)):
            raise ValueError("directory is '', but must be a path.")
        self._directory = Directory(path)
        self._keep = None if keep is None else _checks.integer("keep", keep, 1)
        self._optimizer_state = _checks.flag("optimizer_state", optimizer_state)
        self._writer = uuid.uuid4().hex
        # The latest version when it last saved or restored.
        self._known: int | None = None
        self._last_saved: set[str] = set()

    def __repr__(self) -> str:
        return f"<carls.Archive {self._directory.path!r}>"

    def save(self, tables: Tables, *, replace: bool = False) -> int:
        """Writes a new version with all these tables, or none, and returns its number.

        The archive's other tables are carried over. Training goes on meanwhile. It is a
        `FailedPreconditionError` if a table would replace one that it does not descend from, as
        when a trainer has not restored; or if another writer is saving, or has saved since this
        archive last saved or restored. It is a `DataLossError` if damage hides what the archive
        holds.

        Args:
            tables: Each descends from the tables that it was saved as or restored from.
            replace: The new version holds just these tables, wherever they come from.
        """
        tables, replace = _checked(tables), _checks.flag("replace", replace)
        with self._directory.writing():
            latest = max(self._directory.numbers(), default=0)
            last = next(self._directory.readable(), None)
            if not replace:
                self._check_readable(latest, last)
            is_own = last is None or last.writer == self._writer
            if not is_own and self._known not in (None, latest):
                raise refusal(
                    f"Another writer has saved version {latest} of {self._directory.path}. An "
                    "archive has one writer at a time. To take over, restore first."
                )
            named = self._by_name(tables, last, replace)
            number, state = latest + 1, self._optimizer_state
            # So no version goes before a later one has been read back.
            verify = number % min(self._keep or _VERIFY_EVERY, _VERIFY_EVERY) == 0
            saved, origins = {}, {}
            if last and not replace:
                self._check_latest(named, latest, last)
                self._check_descent(named, last)
                self._check_generated(named, last)
                self._check_carried(last.tables.keys() - named.keys(), last, verify)
                saved, origins = dict(last.tables), dict(last.origins)
            origins |= {name: descent.origins_of(table) for name, table in named.items()}
            try:
                if not (latest or self._directory.has_lost_versions()):
                    self._directory.begin()
                with _progress.of_files(f"Saving to {self._directory.path}"):
                    saved |= write_tables(self._directory, named, number, last, state, verify)
                self._directory.commit(Version(number, self._writer, state, saved, origins))
                self._known, self._last_saved = number, set(saved)
            finally:
                self._tidy(number, named)
        return number

    def versions(self) -> list[int]:
        """Returns the versions whose files are all there, oldest first."""
        _require_eager()
        whole = []
        for number in self._directory.numbers():
            with contextlib.suppress(tf.errors.DataLossError):
                self._directory.check_present(self._directory.read(number).files())
                whole.append(number)
        return whole

    def restore(self, tables: Tables, version: int | None = None) -> int:
        """Makes these tables what they were at a version, by default the latest, and returns it.

        A missing or damaged file is a `DataLossError`, and no table is changed. A version that the
        archive does not have is a `NotFoundError`.
        """
        tables, numbers = _checked(tables), self._directory.numbers()
        latest = max(numbers, default=0)
        number = latest if version is None else _checks.integer("version", version)
        if number not in numbers:
            wanted = "" if version is None else f" {version}. It has {numbers}"
            message = f"The archive {self._directory.path} has no version{wanted}."
            raise tf.errors.NotFoundError(None, None, message)
        with _progress.of_files(f"Loading {self._directory.path}"):
            Reader(self._directory, tables, self._optimizer_state).read(number)
        for table in [tables] if isinstance(tables, Table) else tables.values():
            descent.tell_other_clients(self._directory, table)
        self._known, self._last_saved = latest, set()
        return number

    def follow(self, tables: Tables, every: float = 1.0) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which a thread keeps these tables at the latest version.

        They are at that version, if there is one, when the block starts. The tables of one
        process change together, and no reader waits for the directory. If a version cannot be
        read, the logger `carls_ops` says why, and the tables stay as they are.

        Args:
            tables: Your own changes to one are lost when a version next changes it.
            every: The seconds between looks at the directory.
        """
        if not _checks.number("every", every) > 0:
            raise ValueError(f"every is {every}, but must be above 0.")
        reader = Reader(self._directory, _checked(tables), self._optimizer_state)
        return following(self._directory, reader.read, every, tf.errors.DataLossError)

    def _by_name(self, tables: Tables, last: Version | None, replace: bool) -> Mapping[str, Table]:
        """A lone table keeps the name under which it was saved or restored."""
        if not isinstance(tables, Table):
            return tables
        if last is None:
            return {tables.name: tables}
        descent.learn_from_other_clients(self._directory, [tables])
        names = sorted(last.tables, key=lambda name: name != tables.name)
        for name in names:
            if not descent.strangers({name: tables}, [last]):
                return {name: tables}
        for name in names:  # It may come from an earlier version.
            if not descent.strangers({name: tables}, self._directory.readable()):
                return {name: tables}
        if replace or tables.name in last.tables:
            return {tables.name: tables}
        raise refusal(
            f"Table {tables.name!r} descends from no table of the archive {self._directory.path}, "
            f"which has {_listed(last.tables)}. {_remedies(last.tables)} To add it beside those, "
            f"call save({{{tables.name!r}: table}})."
        )

    def _check_readable(self, latest: int, last: Version | None) -> None:
        """An archive of which no version can be read is not an empty one."""
        if last is None and (latest or self._directory.has_lost_versions()):
            raise data_loss(
                f"The archive {self._directory.path} is not empty, but its files version-N.json "
                f"are {'damaged' if latest else 'missing'}. Nothing was saved. Put them back from "
                "a copy, or call archive.save(tables, replace=True), which gives up its tables."
            )

    def _check_latest(self, names: Collection[str], latest: int, last: Version) -> None:
        """Only one who has all its tables, or has rolled back, may pass over a damaged version."""
        has_all = self._known == latest and self._last_saved.union(last.tables) <= set(names)
        if last.number != latest and not has_all:
            raise data_loss(
                f"{self._directory.path}/version-{latest}.json is damaged, so its tables cannot be "
                f"carried over. Nothing was saved. Restore all tables from version {last.number}, "
                "and save them together. Or pass replace=True, which keeps only the given tables."
            )

    def _check_descent(self, tables: Mapping[str, Table], last: Version) -> None:
        replacing = {name: table for name, table in tables.items() if name in last.tables}
        descent.learn_from_other_clients(self._directory, replacing.values())
        if names := descent.strangers(replacing, self._directory.readable()):
            raise refusal(
                f"The archive {self._directory.path} already has {_listed(names)}. "
                "This save would put tables in their place that were not restored from it, as when "
                f"a program is run again. {_remedies(last.tables.keys() - tables.keys())}"
            )

    def _check_generated(self, tables: Mapping[str, Table], last: Version) -> None:
        """A model that is built again in one process gives its unnamed tables other names."""
        others = last.tables.keys() - tables.keys()
        new = sorted(filter(_GENERATED.fullmatch, tables.keys() - last.tables.keys()))
        if new and (old := sorted(filter(_GENERATED.fullmatch, others))):
            raise refusal(
                f"This save would add {_listed(new)} to the archive {self._directory.path} beside "
                f"{_listed(old)}. Those are names of unnamed tables, which change when a model is "
                "built again. Nothing was saved. Give each table a name=. To go on from the "
                f"archive, restore by its names, as in archive.restore({{{old[0]!r}: table}}), and "
                f"save by them. {_starting_anew(others)}"
            )

    def _check_carried(self, names: set[str], last: Version, verify: bool) -> None:
        for name in sorted(names):
            remedy = (
                f"Save {name!r} with the others, or pass replace=True to drop "
                f"{_listed(sorted(names))}."
            )
            if last.optimizer_state != self._optimizer_state:
                raise refusal(
                    f"{name!r} of {self._directory.path} was saved with optimizer_state="
                    f"{last.optimizer_state}, so it cannot be carried over. {remedy}"
                )
            files = [file for shard in last.tables[name].shards for file in shard]
            try:
                self._directory.check_present(files)
                self._directory.check(files if verify else [], verify)
            except tf.errors.DataLossError as error:
                raise data_loss(f"{error.message} {remedy}") from None

    def _tidy(self, number: int, tables: Mapping[str, Table]) -> None:
        """If that version's save has failed, no other is dropped."""
        try:
            self._directory.tidy(self._keep if self._known == number else None)
            if self._known == number:
                descent.drop_notes(self._directory, tables.values())
        except tf.errors.OpError as error:
            _log.warning("Could not drop old files of %s: %s", self._directory.path, error.message)


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))


def _remedies(others: Collection[str]) -> str:
    return (
        "Nothing was saved. To go on from the archive, call archive.restore(tables) before "
        f"training. {_starting_anew(others)}"
    )


def _starting_anew(others: Collection[str]) -> str:
    """`others` are the archive's tables that the save was not given."""
    advice = "To start anew with these tables, call archive.save(tables, replace=True)."
    if others:
        advice += (
            f" That drops {_listed(sorted(others))}. To keep a table, restore it first, as in "
            f"archive.restore({{{min(others)!r}: table}}), and save it with these."
        )
    return advice


def _require_eager() -> None:
    if not tf.executing_eagerly():
        raise RuntimeError("An Archive's methods run eagerly, and not in a tf.function.")


def _checked(tables: Tables) -> Tables:
    _require_eager()
    if isinstance(tables, Table):
        return tables
    if not isinstance(tables, Mapping):
        raise _checks.wrong_type("tables", tables, "a Table, or a dict of them by name")
    if not tables:
        raise ValueError("tables is {}, but must hold a table.")
    names: dict[int, str] = {}
    for name, table in tables.items():
        _checks.table_name("A name in tables", name)
        _checks.instance(f"tables[{name!r}]", table, Table)
        if (first := names.setdefault(id(table), name)) != name:
            raise ValueError(f"tables has the same table as {first!r} and as {name!r}.")
    return dict(tables)

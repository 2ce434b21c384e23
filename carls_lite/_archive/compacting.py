"""Rewrites an archive's files, so that they hold only what its versions need."""

from carls_lite._archive.directory import Directory
from carls_lite._archive.versions import File, Version, new_number
from carls_lite._native import kernels


def compact(directory: Directory) -> None:
    """Each step leaves every version whole. The caller tidies afterwards."""
    # The files that stand for each state so far, by its mark.
    chains: dict[int, list[File]] = {}
    versions = [directory.read(number) for number in directory.numbers()]
    rewritten = [_rewritten(directory, version, chains) for version in versions]
    if rewritten != versions and not directory.folder.local:
        # Without a lock, this makes a writer fail that has begun to build on the old files.
        directory.check_present(rewritten[-1].files())
        directory.commit(rewritten[-1]._replace(number=versions[-1].number + 1))
    for old, new in zip(versions, rewritten, strict=True):
        if new != old:
            directory.check_present(new.files())
            directory.rewrite(new)


def _rewritten(directory: Directory, version: Version, chains: dict[int, list[File]]) -> Version:
    def merged(files: list[File], name: str, config: bytes) -> File:
        folder, mark = directory.folder, files[-1].mark
        file = f"{version.number}-0-0-{new_number():x}.carls"
        with folder.spooling():
            directory.check(files, verify=False)
            paths, state = directory.paths_of(files), version.has_state(name)
            kernels.merge_files(name, config, paths, path := folder.to_write(file), mark, state)
            folder.publish(file)
            return File(file, kernels.file_size(path), mark)

    tables = {}
    for name, saved in version.tables.items():
        for files in (own for own in saved.shards if own[-1].mark not in chains):
            # A file holds only keys of the state that it leads to.
            before = chains.get(files[-2].mark) if files[1:] else []
            chains[files[-1].mark] = (
                [merged(files, name, saved.config)] if before is None else [*before, files[-1]]
            )
        tables[name] = saved._replace(shards=[chains[files[-1].mark] for files in saved.shards])
    return version._replace(tables=tables)

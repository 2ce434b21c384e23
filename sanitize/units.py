"""Groups source files into few translation units, since their headers cost more than they do."""

import re
from collections.abc import Iterable
from pathlib import Path

_PRIVATE_BLOCK = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
# clang-format starts a declaration in the first column, and nothing that is inside one.
_DECLARED_NAME = re.compile(
    r"^(?:(?:struct|class|enum class|enum) (\w+)|(?!template|static_assert)\w.*?(\w+)(?:[(\[]| =))",
    re.MULTILINE,
)


def private_names(source: Path) -> set[str]:
    blocks = "".join(_PRIVATE_BLOCK.findall(source.read_text()))
    return {kind or other for kind, other in _DECLARED_NAME.findall(blocks)}


def group(sources: Iterable[Path]) -> list[list[Path]]:
    """Keeps files apart whose unnamed namespaces declare the same name."""
    units: list[tuple[list[Path], set[str]]] = []
    for source in sources:
        names = private_names(source)
        unit = next((unit for unit in units if names.isdisjoint(unit[1])), None)
        if unit is None:
            units.append(unit := ([], set()))
        unit[0].append(source)
        unit[1].update(names)
    return [members for members, _ in units]

"""Keys and results for people: as text, and as pandas frames."""

import importlib
import re
from typing import Any

import numpy as np

from carls_lite import _checks


def extra(name: str) -> Any:
    """Imports pandas or a module of PyArrow."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise ImportError(f"This needs {package}. Run `pip install {package}`.") from error


def column(keys: np.ndarray, as_bytes: bool) -> np.ndarray:
    """Returns flat keys as text, unless they are integers."""
    if _checks.flag("as_bytes", as_bytes) or keys.dtype != object:
        return keys
    try:
        texts = (key.decode() if isinstance(key, bytes) else key for key in keys)
        return np.fromiter(texts, object, len(keys))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"The key {error.object[:80]!r} is not UTF-8. Pass as_bytes=True for keys as bytes."
        ) from None


def of_search(keys: np.ndarray, scores: np.ndarray, index: Any, as_bytes: bool) -> Any:
    pandas = extra("pandas")
    keys, scores = (part.reshape(-1, part.shape[-1]) for part in (keys, scores))
    queries, places = np.nonzero(scores != -np.inf)
    labels = queries
    if index is not None:
        if not isinstance(index, pandas.Index | pandas.Series):
            index = np.array(index, object)
            index = pandas.Index(column(index.reshape(-1), as_bytes).tolist())
        if len(index) != len(keys):
            raise ValueError(f"index has {len(index)} labels, but there are {len(keys)} queries.")
        labels = pandas.Index(index).take(queries).to_flat_index()
    return pandas.DataFrame(
        {
            "query": labels,
            "rank": places + 1,
            "key": column(keys[queries, places], as_bytes),
            "score": scores[queries, places],
        }
    )


def one_line(key: bytes | int) -> str:
    """Returns a key as text for a line of tab-separated values, with escapes where it must."""
    text = key.decode(errors="backslashreplace") if isinstance(key, bytes) else str(key)
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found[0])[1:-1], text)

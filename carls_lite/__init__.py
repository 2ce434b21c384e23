"""Fills, searches and saves the tables of carls-ops with NumPy alone, without TensorFlow."""

from carls_lite._archive.light import Archive
from carls_lite._credentials import Credentials
from carls_lite._errors import DataLossError, Error, NotFoundError
from carls_lite._opening import connect, open
from carls_lite._results import MostCommon, TopKResult
from carls_lite._table import Table

__all__ = [
    "Archive",
    "Credentials",
    "DataLossError",
    "Error",
    "MostCommon",
    "NotFoundError",
    "Table",
    "TopKResult",
    "connect",
    "open",
]

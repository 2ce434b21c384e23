"""The server of the model test."""

import contextlib
import shutil
from pathlib import Path

from servers import free_port

import carls_ops as carls


class Restarting(contextlib.AbstractContextManager):
    """A server with a data directory, which keeps its address when it is started again."""

    def __init__(self, directory, on_disk):
        self._disk = {"rows_dir": Path(directory, "rows"), "max_memory": "64MB"} if on_disk else {}
        self._data, self._port = Path(directory, "data"), free_port()
        self._start()
        self.address = self._server.address

    def _start(self):
        self._server = carls.Server(
            port=self._port, data_dir=self._data, save_every=3600, **self._disk
        )

    def restart(self, killed):
        """If `killed`, it starts from its files as they were before it stopped, and so its log."""
        if killed:
            left = shutil.copytree(self._data, self._data.with_name("left"))
        self._server.stop()
        if killed:
            shutil.rmtree(self._data)
            left.rename(self._data)
        self._start()

    def __exit__(self, *_):
        self._server.stop()

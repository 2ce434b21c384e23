"""What the routes know of the server that they belong to."""

import dataclasses
import time
from typing import Any

from carls_lite._following.mirror import Mirror


@dataclasses.dataclass
class Host:
    mirror: Mirror | None
    server: Any = None  # The kernels', once it has loaded its tables.
    is_stopping: bool = False
    # When it last had a request that was no probe, by `time.monotonic`.
    busy_at: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def version(self) -> int | None:
        """That which a follower serves, or 0."""
        return self.mirror.served.number if self.mirror else None

    def why_not_ready(self) -> str:
        if self.is_stopping:
            return "The server is stopping."
        if self.server is None:
            return "The server is loading its tables."
        return "The archive has no version to serve yet." if self.version == 0 else ""

"""Where a table lives, and the credentials for a server."""

import atexit

from carls_lite._credentials import Credentials, Place
from carls_ops._base.native import kernels

__all__ = ["Credentials", "Place"]

# Python need not destroy a table before it exits.
atexit.register(kernels.send_last_steps)

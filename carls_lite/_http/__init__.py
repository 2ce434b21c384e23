"""A server's tables and metrics over HTTP."""

from carls_lite._http.listener import serving

__all__ = ["serving"]

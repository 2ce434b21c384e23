"""A server's tables, endpoints, probes and metrics over HTTP."""

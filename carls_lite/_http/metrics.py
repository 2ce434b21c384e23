"""A server's figures, for Prometheus."""

import itertools
from collections.abc import Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from carls_lite._archive.replicas import Replicas
from carls_lite._native import kernels

# By their names in a table's stats.
_TABLE_GAUGES = {
    "rows": "The table's rows.",
    "bytes": "The memory of its rows.",
    "index_bytes": "The memory that search keeps beside them.",
    "search_recall": "The estimate for its last search with a recall below 1.",
}


class Metrics:
    def __init__(self, server: Any, replicas: Replicas | None) -> None:
        self._server = server
        self._replicas = replicas
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._requests = prometheus_client.Counter(
            "carls_http_requests", "HTTP requests.", ["route", "status"], registry=registry
        )
        self._seconds = prometheus_client.Histogram(
            "carls_http_request_seconds",
            "From a request's head until its reply is ready.",
            ["route"],
            buckets=kernels.BUCKET_SECONDS,
            registry=registry,
        )
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def note_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_grpc()
        yield from self._of_tables()
        if (age := self._server.seconds_since_sync()) is not None:
            name = "carls_last_durable_write_age_seconds"
            yield GaugeMetricFamily(name, "Since a write last reached the disk.", age)
        if self._replicas:
            version = self._replicas.version
            yield GaugeMetricFamily("carls_followed_version", "The version served, or 0.", version)

    def _of_grpc(self) -> Iterator[Metric]:
        calls = CounterMetricFamily("carls_grpc_calls", "gRPC calls.", labels=["method", "code"])
        times = HistogramMetricFamily("carls_grpc_call_seconds", "Their time.", labels=["method"])
        bounds = [*map(str, kernels.BUCKET_SECONDS), "+Inf"]
        for method, (by_code, by_time, seconds) in self._server.tally().items():
            for code, count in by_code.items():
                calls.add_metric([method, code], count)
            buckets = list(zip(bounds, itertools.accumulate(by_time), strict=True))
            times.add_metric([method], buckets, seconds)
        yield from (calls, times)

    def _of_tables(self) -> Iterator[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"carls_table_{name}", meaning, labels=["table"])
            for name, meaning in _TABLE_GAUGES.items()
        }
        combined = CounterMetricFamily(
            "carls_table_combined_searches", "The searches that shared a scan.", labels=["table"]
        )
        for view in self._server.tables():
            for name, value in view.describe().items():
                gauges[name].add_metric([view.name], value)
            combined.add_metric([view.name], view.combined_searches)
        yield from (*gauges.values(), combined)

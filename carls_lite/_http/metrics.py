"""A server's figures, for Prometheus."""

import functools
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

from carls_lite._following.mirror import Mirror
from carls_lite._http.host import Host
from carls_lite._native import kernels

# By their names in a table's stats.
_TABLE_GAUGES = {
    "rows": "The table's rows.",
    "bytes": "The memory of its rows.",
    "index_bytes": "The memory that search keeps beside them.",
    "search_recall": "The estimate for its last search with a recall below 1.",
}
_TABLE_COUNTERS = {
    "combined_searches": "The searches that shared a scan.",
    "unknown_keys": "The keys without a row that were looked up.",
    "fallbacks": "The queries of zeros that got the popular keys.",
    "empty_results": "The queries for which no key passed.",
}


class Metrics:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._shown: dict[tuple[str, str], int] = {}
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
        self._requests_of = functools.cache(self._requests.labels)
        self._seconds_of = functools.cache(self._seconds.labels)
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def note_request(self, route: str, status: int, seconds: float) -> None:
        self._requests_of(route, status).inc()
        self._seconds_of(route).observe(seconds)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_grpc()
        yield from self._of_tables()
        if (age := self._host.server.seconds_since_sync()) is not None:
            name = "carls_last_durable_write_age_seconds"
            yield GaugeMetricFamily(name, "Since a write last reached the disk.", age)
        if self._host.mirror:
            yield from _of_follower(self._host.mirror)

    def _of_grpc(self) -> Iterator[Metric]:
        calls = CounterMetricFamily("carls_grpc_calls", "gRPC calls.", labels=["method", "code"])
        times = HistogramMetricFamily("carls_grpc_call_seconds", "Their time.", labels=["method"])
        bounds = [*map(str, kernels.BUCKET_SECONDS), "+Inf"]
        for method, (by_code, by_time, seconds) in self._host.server.tally().items():
            for code, count in by_code.items():
                calls.add_metric([method, code], count)
            buckets = list(zip(bounds, itertools.accumulate(by_time), strict=True))
            times.add_metric([method], buckets, seconds)
        yield from (calls, times)

    def _of_tables(self) -> Iterator[Metric]:
        gauges = _by_table(GaugeMetricFamily, _TABLE_GAUGES)
        counters = _by_table(CounterMetricFamily, _TABLE_COUNTERS)
        earlier = self._host.mirror.earlier_misses if self._host.mirror else {}
        for view in self._host.server.tables():
            for name, count in view.misses.items():
                # Just after a switch, `earlier` lacks the old table's.
                key, total = (view.name, name), count + earlier.get(view.name, {}).get(name, 0)
                self._shown[key] = max(total, self._shown.get(key, 0))
                counters[name].add_metric([view.name], self._shown[key])
            for name, value in view.describe().items():
                gauges[name].add_metric([view.name], value)
            counters["combined_searches"].add_metric([view.name], view.combined_searches)
        yield from (*gauges.values(), *counters.values())


def _by_table(kind: Any, texts: dict[str, str]) -> dict[str, Any]:
    return {name: kind(f"carls_table_{name}", texts[name], labels=["table"]) for name in texts}


def _of_follower(mirror: Mirror) -> Iterator[Metric]:
    number, saved_at, _ = mirror.served
    yield GaugeMetricFamily("carls_followed_version", "The version served, or 0.", number)
    if saved_at is not None:
        name = "carls_followed_version_timestamp_seconds"
        yield GaugeMetricFamily(name, "When that version was saved.", saved_at)
    meaning = "The tries to read the archive that have failed."
    yield CounterMetricFamily("carls_follow_failures", meaning, mirror.follower.failures)
    meaning = "The tag files that could not be read."
    failures = CounterMetricFamily("carls_tag_file_failures", meaning, labels=["table"])
    for table, file in mirror.tag_files.items():
        failures.add_metric([table], file.failures)
    yield failures

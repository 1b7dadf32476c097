"""Prometheus metrics. Those about jobs come from the database, so they cover all workers."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vcore_serve.service import Service


class _Totals(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        (counts, stored), alive = self._service.jobs.totals(), self._service.jobs.workers()
        jobs = GaugeMetricFamily("vcore_jobs", "Jobs that are kept", labels=["status"])
        for status, count in counts.items():
            jobs.add_metric([status], count)
        workers = GaugeMetricFamily("vcore_workers", "Workers that take jobs", labels=["model"])
        for model in self._service.models:
            workers.add_metric([model], sum(model in worker.models for worker in alive))
        yield from (jobs, workers, GaugeMetricFamily("vcore_stored_bytes", "Of videos and their inputs", stored))


def registry_of(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Totals(service))
    ProcessCollector(registry=registry)
    return registry


class Timed:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "vcore_request_seconds", "Until a response starts", ["route", "status"], registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", None) or "other"
                self._seconds.labels(route, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, timed)

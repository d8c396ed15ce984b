"""Prometheus metrics: counts alone, with nothing of users' code or keys."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tunepool.protocol.status import PoolStatus


class Metrics(Collector):
    """Served on a thread, from the latest status that the coordinator's loop has left here."""

    def __init__(self, host: str, port: int, status: PoolStatus) -> None:
        self.status = status
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise OSError(f"cannot serve metrics on {host}:{port}: {error}") from error
        self.port = self._server.server_port

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        status, totals = self.status, self.status.totals
        states = {
            "nodes": [node.state for node in status.nodes],
            "devices": [device.state for device in status.devices],
            "workers": [worker.state for worker in status.workers],
            "open_searches": [search.state for search in status.searches],
        }
        for name, found in states.items():
            family = GaugeMetricFamily(f"tunepool_{name}", f"The {name.replace('_', ' ')}, by state", labels=["state"])
            yield _filled(family, Counter(found))
        for name, count in vars(status.queue).items():
            yield GaugeMetricFamily(f"tunepool_queued_{name}", f"The {name} that are queued", count)
        yield GaugeMetricFamily("tunepool_draining", "1 while it is shutting down", status.coordinator.draining)
        yield _filled(
            CounterMetricFamily("tunepool_searches", "Searches that have ended", labels=["end"]), totals.searches
        )
        yield _filled(CounterMetricFamily("tunepool_trials", "The trials of those", labels=["status"]), totals.trials)
        yield CounterMetricFamily(
            "tunepool_worker_restarts", "Workers that crashed, hung or were killed", totals.restarts
        )
        yield CounterMetricFamily("tunepool_workers_recycled", "Workers replaced for their growth", totals.recycled)
        yield CounterMetricFamily("tunepool_nodes_lost", "Nodes that went without leaving", totals.nodes_lost)
        yield CounterMetricFamily("tunepool_refusals", "Peers refused for a version, limit or message", totals.refusals)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, counts: Mapping[str, int]) -> Metric:
    for label, count in counts.items():
        family.add_metric([label], count)
    return family

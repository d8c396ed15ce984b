"""This module serves a daemon's Prometheus metrics. They are only counts, and hold none of users' code or keys."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tunepool.protocol.status import PoolStatus


class Metrics(Collector):
    """This collector serves metrics over HTTP on a thread. The coordinator's loop keeps its `status` up to date."""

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
        """Yield the metrics of the latest status. Prometheus's client calls this for each request."""
        status = self.status
        totals = status.totals
        states = {
            "nodes": [node.state for node in status.nodes],
            "devices": [device.state for device in status.devices],
            "workers": [worker.state for worker in status.workers],
            "open_searches": [search.state for search in status.searches],
        }
        for name, item_states in states.items():
            family = GaugeMetricFamily(f"tunepool_{name}", f"The {name.replace('_', ' ')}, by state", labels=["state"])
            yield _with_counts(family, Counter(item_states))
        for name, count in vars(status.queue).items():
            yield GaugeMetricFamily(f"tunepool_queued_{name}", f"The {name} that are queued", count)
        yield GaugeMetricFamily("tunepool_draining", "1 while the daemon shuts down", status.coordinator.draining)
        searches = CounterMetricFamily("tunepool_searches", "Searches that have ended", labels=["end"])
        yield _with_counts(searches, totals.searches)
        trials = CounterMetricFamily("tunepool_trials", "Trials of the searches that have ended", labels=["status"])
        yield _with_counts(trials, totals.trials)
        for name, description, count in (
            ("tunepool_worker_restarts", "Workers that crashed, hung or were killed", totals.restarts),
            ("tunepool_workers_recycled", "Workers that were replaced because their memory grew", totals.recycled),
            ("tunepool_nodes_lost", "Nodes that disappeared without shutting down", totals.nodes_lost),
            ("tunepool_refusals", "Peers that were refused for a version, a limit or a message", totals.refusals),
        ):
            yield CounterMetricFamily(name, description, count)


def _with_counts(family: GaugeMetricFamily | CounterMetricFamily, counts: Mapping[str, int]) -> Metric:
    """Add a sample for each value of the family's one label, and return the family."""
    for label, count in counts.items():
        family.add_metric([label], count)
    return family

"""A daemon's search may need a device, cores or packages that no node has. It then waits for a node, or fails."""

from collections import defaultdict
from collections.abc import Iterable

from tunepool.coordinator.devices import DeviceDispatcher, has_the_device
from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.search import ActiveSearch
from tunepool.coordinator.workers import Node, WorkerRegistry
from tunepool.protocol import messages as m

NODE_WAIT_SECONDS = 600.0  # how long a search waits for a node that it needs


class NodeWaits:
    """NodeWaits track the searches that lack a node, and tell their clients what is missing."""

    def __init__(self, registry: WorkerRegistry, devices: DeviceDispatcher, effects: list[Effect]) -> None:
        self.since: dict[ActiveSearch, float] = {}  # when each search that waits for a node began to
        self._registry = registry
        self._devices = devices
        self._effects = effects
        self._reported_nodes: defaultdict[ActiveSearch, set[Node]] = defaultdict(set)  # those that lack its packages

    def report_unfit_nodes(self, searches: Iterable[ActiveSearch]) -> None:
        """Tell each client once of every node that its packages keep out of its search."""
        for search in searches:
            for node, mismatch in self._unfit_nodes(search).items():
                if node not in self._reported_nodes[search]:
                    self._reported_nodes[search].add(node)
                    notice = m.Notice(f"the node {node.name} takes no part: {mismatch}", once=True)
                    self._effects.append(Send(search.peer, notice))

    def wait_or_give_up(self, search: ActiveSearch) -> str:
        """Keep track of a search that waits for a node. Return why it fails if it has waited too long, or else ""."""
        lack = self._missing_resource(search)
        if not lack:
            self.since.pop(search, None)
            return ""
        unfit = self._unfit_nodes(search)
        if unfit and not self._may_get_its_node_back(search):
            differences = (f"the node {node.name}: {mismatch}" for node, mismatch in unfit.items())
            return "\n".join([f"no node with {lack} has this client's packages", *differences])
        if search not in self.since:
            self.since[search] = self._registry.now
            self._effects.append(Send(search.peer, m.Notice(f"waiting for a node with {lack}")))
        if self._registry.now - self.since[search] < NODE_WAIT_SECONDS:
            return ""
        return f"no node with {lack} has joined for {NODE_WAIT_SECONDS:g} s"

    def remove_search(self, search: ActiveSearch) -> None:
        self.since.pop(search, None)
        self._reported_nodes.pop(search, None)

    def _may_get_its_node_back(self, search: ActiveSearch) -> bool:
        """Return whether a node with the search's packages has left, or may not have joined this coordinator yet."""
        return search.request.resumes is not None or any(node.leaving for node in search.requirements.fit_nodes)

    def _missing_resource(self, search: ActiveSearch) -> str:
        """Return what a daemon's search needs now and no node offers, or an empty string."""
        if not self._registry.is_daemon or search.requirements.unanswered:
            return ""
        if search.open_batches and not self._devices.has_a_device(search):
            return f"a device of the model {search.request.problem.model}"
        if not self._registry.compilers_for(search) and search.waits_for_a_compile:
            return "cores to compile on"
        return ""

    def _unfit_nodes(self, search: ActiveSearch) -> dict[Node, str]:
        """Return the nodes that would serve a search but for their packages, and how those differ."""
        return {
            node: mismatch
            for node, mismatch in search.requirements.mismatches.items()
            if any(group.device is None or has_the_device(group, search) for group in node.groups)
        }

"""A node takes part in a search only if it has the installed packages that the client's code needs."""

import weakref
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from tunepool.coordinator.effects import Effect, Send
from tunepool.protocol.messages import AskPackages
from tunepool.protocol.types import UNKNOWN_VERSION, Environment

if TYPE_CHECKING:
    from tunepool.coordinator.workers import Node


class Requirements:
    """Requirements are the versions of packages that some searches need, with what each node has said about them."""

    def __init__(self, packages: Mapping[str, str], optional: Collection[str] = ()) -> None:
        self.packages = packages
        self._optional = optional  # a node may lack these, but not have other versions
        self.unanswered: set[Node] = set()
        self.fit_nodes: set[Node] = set()
        self.mismatches: dict[Node, str] = {}  # how each of the other nodes that have answered differs

    def allow(self, node: "Node") -> bool:
        """Return whether the node is known to have all the packages."""
        return not self.packages or node in self.fit_nodes

    def on_versions(self, node: "Node", versions: Mapping[str, str | None]) -> None:
        """Compare a node's versions with those that are needed, if they answer the question that it was asked."""
        if node not in self.unanswered or versions.keys() != self.packages.keys():
            return
        self.unanswered.remove(node)
        differences = []
        for package, needed in self.packages.items():
            found = versions[package]
            if found is None:
                if package not in self._optional:
                    differences.append(f"it lacks {package} {needed}")
            elif found != needed and UNKNOWN_VERSION not in (found, needed):
                differences.append(f"it has {package} {found}, and this client has {package} {needed}")
        if differences:
            self.mismatches[node] = "; ".join(differences)
        else:
            self.fit_nodes.add(node)


class PackageChecks:
    """PackageChecks ask every node about the requirements of every open search.

    Searches of one client with equal needs, such as a sweep's cases, share the answers. These are forgotten when the
    last of them ends, so a package can be installed on a node without restarting it.
    """

    def __init__(self, effects: list[Effect]) -> None:
        self._effects = effects
        self._in_use: weakref.WeakValueDictionary[object, Requirements] = weakref.WeakValueDictionary()

    def requirements_of(self, environment: Environment, nodes: "list[Node]") -> Requirements:
        """Return a new search's requirements, and ask the nodes about them unless that has been done."""
        key = environment.client, frozenset(environment.packages.items()), environment.optional_packages
        requirements = self._in_use.get(key)
        if requirements is None:
            requirements = Requirements(environment.packages, environment.optional_packages)
            self._in_use[key] = requirements
            for node in nodes:
                self._ask(node, requirements)
        return requirements

    def on_node_joined(self, node: "Node") -> None:
        for requirements in self._in_use.values():
            self._ask(node, requirements)

    def on_node_removed(self, node: "Node") -> None:
        for requirements in self._in_use.values():
            requirements.unanswered.discard(node)

    def on_versions(self, node: "Node", versions: Mapping[str, str | None]) -> None:
        for requirements in self._in_use.values():
            requirements.on_versions(node, versions)

    def _ask(self, node: "Node", requirements: Requirements) -> None:
        if requirements.packages:
            requirements.unanswered.add(node)
            self._effects.append(Send(node.peer, AskPackages(tuple(requirements.packages))))

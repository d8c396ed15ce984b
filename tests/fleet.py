"""The simulation for a daemon: work takes time, and nodes come, go, freeze and die."""

import itertools

from simulation import World
from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.machine import Coordinator
from tunepool.protocol import messages as m
from tunepool.protocol.types import Device
from tunepool.runtime.host.env import own_versions

TIMEOUT = 5
_SECONDS = {m.StartWorker: 0.5, m.Load: 0.25, m.Run: 0.25, m.Build: 0.5}


class Fleet(World):
    def __init__(self, seed):
        super().__init__(seed, devices=0)
        self.links.clear()
        self.coordinator = Coordinator(DaemonConfig(heartbeat_timeout=TIMEOUT))
        self.nodes, self.hosts = {}, {}  # what each node offers; the node of each worker
        self.silent_until = {}  # by node or worker
        self.ended_at = {}
        self._numbers = itertools.count()

    def join(self, devices=1, cores=1, model="model"):
        name = f"node{next(self._numbers)}"
        self.nodes[name] = devices, cores
        offer = tuple(Device(f"gpu{n} of {name}", model) for n in range(devices))
        self.say(name, m.NodeJoined(offer, cores, own_versions(), name))
        return name

    def freeze(self, node, seconds):
        self.silent_until[node] = self.now + seconds

    def kill(self, node):
        self._vanish(node)
        self.silent_until[node] = float("inf")

    def run(self, meddle=lambda: None, seconds=3000):
        """Until no search is open. `meddle` is called for each heartbeat."""
        end = self.now + seconds
        while self.now < end:
            self.perform(self.coordinator.step(self.now, self.now))
            if busy := [link for link, queue in self.links.items() if queue and self._is_awake(link[1])]:
                direction, peer = link = self.chance.choice(busy)
                (self.to_coordinator if direction == "from" else self.to_peer)(peer, self.links[link].popleft())
            elif self.coordinator.idle:
                return
            else:
                self.links = type(self.links)(self.links.default_factory, {k: q for k, q in self.links.items() if q})
                self.now += m.HEARTBEAT_SECONDS
                for node in filter(self._is_awake, self.nodes):
                    self.say(node, m.Heartbeat())
                meddle()

    def to_coordinator(self, peer, message):
        if isinstance(message, m.WorkerExited) and message.worker not in self.unreported:
            self.unreported[message.worker] = None  # of a node that has been dismissed
        super().to_coordinator(peer, message)

    def to_peer(self, peer, message):
        worker = getattr(message, "worker", peer)
        self.silent_until[worker] = max(self.silent_until.get(worker, 0), self.now + _SECONDS.get(type(message), 0))
        if isinstance(message, m.StartWorker):
            self.hosts[worker] = peer
        if isinstance(message, m.SearchDone | m.SearchFailed):
            self.ended_at[peer] = self.now
        if isinstance(message, m.Dismissed) and peer in self.nodes:
            offer = self.nodes[peer]
            self._vanish(peer)
            if message.reason != "it has left":
                self.join(*offer)
        elif peer in self.nodes or not peer.startswith("node"):
            super().to_peer(peer, message)

    def _vanish(self, node):
        del self.nodes[node]
        self.processes = {name: process for name, process in self.processes.items() if process.node != node}

    def _is_awake(self, peer):
        return all(self.silent_until.get(each, 0) <= self.now for each in (peer, self.hosts.get(peer)))

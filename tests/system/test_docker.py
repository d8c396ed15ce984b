"""The commands of the Dockerfile, the Compose file and their manual page, as plain processes."""

import graphlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml

import tunepool
from cluster import Service
from support import PATIENCE, act, contents, segfault, statuses
from tunepool.coordinator.config import DRAIN_SECONDS

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", "")
IMAGE = dict(re.findall(r"^([A-Z]+) (.*)", DOCKERFILE, re.MULTILINE))  # This has the last of each instruction.
HEALTH_CHECK = json.loads(IMAGE["HEALTHCHECK"].partition(" CMD ")[2])
OWN_FOLDERS = re.search(r"install --directory .*--mode 0700 (.*)", DOCKERFILE)[1].split()
SERVICES = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]


class Container:
    """A Container imitates one as a folder with the image's folders, and links to only the volumes that it mounts."""

    def __init__(self, host, ports, name, service):
        self.root = host / name
        self._ports = ports
        mounts = {target: source for source, target, *_ in (each.split(":") for each in service.get("volumes", ()))}
        assert mounts.keys() <= set(OWN_FOLDERS), "a volume on any other folder would be root's"
        for folder in OWN_FOLDERS:
            path = self.root / folder[1:]
            path.parent.mkdir(parents=True, exist_ok=True)
            if folder in mounts:
                volume = host / mounts[folder]
                volume.mkdir(mode=0o700, exist_ok=True)
                path.symlink_to(volume)
            else:
                path.mkdir(mode=0o700)
        variables = dict(each.split("=") for each in IMAGE["ENV"].split()) | service.get("environment", {})
        self.env = {name: self.local(value) for name, value in variables.items()} | {"TUNEPOOL_DEVICES": "cpu"}
        command = service.get("command") or json.loads(IMAGE["CMD"])
        if isinstance(command, str):
            command = shlex.split(command)
        self.command = [self.local(word) for word in command]

    def local(self, text):
        """Return the text with the container's variables, paths and ports replaced by their local equivalents."""
        text = re.sub(r"\$\{\w+:-(\w+)\}", r"\1", text).replace("$$", "$")
        text = re.sub("|".join(OWN_FOLDERS), lambda found: f"{self.root}{found[0]}", text)
        return re.sub(
            r"(?:0\.0\.0\.0|coordinator|HOST):(\d+)", lambda found: f"127.0.0.1:{self._ports[found[1]]}", text
        )

    def run(self, command):
        return run(command, self.root, self.env)

    def start(self, stack):
        assert self.command[0] == "tunepool"
        service = Service(self.root, self.command[1:], self.env)
        stack.callback(service.kill)
        return service

    @property
    def secrets(self):
        """Return the names of the secret keys that this container can read."""
        return {path.name for path in self.root.glob("keys/*/*.key_secret")}


def run(command, folder, env):
    """Run a command in the folder, with this environment's `tunepool` first on its PATH."""
    env = os.environ | env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True, timeout=PATIENCE)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def host(stack):
    """Return a temporary folder whose path is short enough to hold a Unix socket."""
    return Path(stack.enter_context(TemporaryDirectory(dir="/tmp")))


@pytest.fixture
def ports(stack):
    """Return a free port for each published one. It stays bound, so that no other test is given it."""
    free = {}
    for published in SERVICES["coordinator"]["ports"]:
        holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        free[published.rpartition(":")[2]] = holder.getsockname()[1]
    return free


def add_client(keys, folder):
    """Add a client with the manual's commands, and return the client's environment variables."""
    section = (ROOT / "docs/docker.md").read_text().partition("## Adding a client")[2]
    script = keys.local(section.split("```")[1].removeprefix("sh")).replace("docker compose run --rm -T keys ", "")
    assert "docker compose" not in script
    done = run(["sh", "-euc", f"{script}\nenv"], folder, {})
    assert done.returncode == 0
    return dict(re.findall(r"^(TUNEPOOL_\w+)=(.*)", done.stdout, re.MULTILINE))


@pytest.mark.slow
def test_a_client_tunes_through_the_services(host, ports, stack, monkeypatch):
    order = graphlib.TopologicalSorter({name: each.get("depends_on", ()) for name, each in SERVICES.items()})
    assert list(order.static_order()) == ["keys", "node", "coordinator"]
    keys, node, coordinator = (Container(host, ports, name, SERVICES[name]) for name in ("keys", "node", "coordinator"))

    assert keys.run(keys.command).returncode == 0
    made = contents(host)
    assert keys.run(keys.command).returncode == 0  # Every `docker compose up` runs it again.
    assert contents(host) == made
    assert coordinator.secrets == {"coordinator.key_secret"}
    assert node.secrets == {"node.key_secret"}

    worker = node.start(stack)
    assert node.run(HEALTH_CHECK).returncode == 1
    server = coordinator.start(stack)
    server.says("listening")
    worker.says("joined")
    assert [each.run(HEALTH_CHECK).returncode for each in (coordinator, node)] == [0, 0]

    for name, value in add_client(keys, host).items():
        monkeypatch.setenv(name, value)
    with tunepool.connect():
        result = tunepool.tune(act, [20, segfault, 1], key="docker")
    assert statuses(result) == ["ok", "crashed", "ok"]
    assert result.best.config == 1

    metrics = HTTPConnection("127.0.0.1", ports["9555"], timeout=PATIENCE)
    stack.callback(metrics.close)
    metrics.request("GET", "/metrics")
    assert b"tunepool_nodes_lost_total 0" in metrics.getresponse().read()

    assert [server.end(), worker.end()] == [0, 0]
    assert any((host / "store").iterdir())


def test_the_image_alone_is_a_healthy_daemon(host, stack):
    container = Container(host, {}, "image", {})
    server = container.start(stack)
    server.says("listening")
    assert container.run(HEALTH_CHECK).returncode == 0
    assert server.end() == 0


def test_containers_are_not_root_and_have_an_init_and_time_to_drain():
    assert int(IMAGE["USER"].partition(":")[0]) == int(re.search(r"useradd .*--uid (\d+)", DOCKERFILE)[1]) != 0
    assert json.loads(IMAGE["ENTRYPOINT"]) == ["tini", "--"]
    assert not any({"user", "entrypoint"} & service.keys() for service in SERVICES.values())
    assert int(SERVICES["coordinator"]["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS

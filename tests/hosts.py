"""A coordinator, two nodes and a client as separate hosts, which share nothing but a network with delay.

Each host has its own network, mount, process and host-name namespaces. They all belong to one user namespace, so they
need no privileges and leave this machine's network alone. They end with the process that made them.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from pathlib import Path

import psutil
from triton.backends.nvidia.compiler import get_ptxas

import tunepool
from cluster import Service, until
from simulated_gpu import H100, launches_in
from support import PATIENCE, Journal, install_package, start_script, tunepool_command
from tunepool.pool.remote import status_of
from tunepool.runtime.host.addresses import endpoint_for

HEARTBEAT_TIMEOUT = 5
_ADDRESSES = {"coordinator": "192.0.2.1", "node1": "192.0.2.2", "node2": "192.0.2.3", "laptop": "192.0.2.4"}
_TESTS = Path(__file__).parent
_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
_NEW_NETWORK = ("unshare", "--map-root-user", "--net")
_NEW_HOST = ("unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc")


def why_unavailable():
    """Return why hosts cannot be made on this machine, or None if they can."""
    for program in ("ip", "nsenter", "unshare"):
        if not shutil.which(program, path=_PATH):
            return f"`{program}` is not installed"
    command = [*_NEW_NETWORK, *_NEW_HOST, "ip", "link", "add", "type", "veth"]
    probe = subprocess.run(command, env={"PATH": _PATH}, capture_output=True, text=True)
    return f"namespaces with a veth cannot be made: {probe.stderr.strip()}" if probe.returncode else None


def _entering(pid, *namespaces):
    """Return the prefix that runs a command in a process's user namespace, and in these others of its namespaces."""
    return ["nsenter", f"--target={pid}", "--user", "--preserve-credentials", *namespaces]


def _start_until_closed(stack, command):
    """Start a program that ends with its stdin, so that it cannot outlive this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return stack.enter_context(subprocess.Popen(command, env={"PATH": _PATH}, text=True, **pipes))


class Network:
    """A Network joins hosts through `switch.py`."""

    def __init__(self, stack):
        self._switch = _start_until_closed(stack, [*_NEW_NETWORK, sys.executable, _TESTS / "switch.py"])
        self.delay(0)  # Once it answers, its namespaces exist.
        self.prefix = _entering(self._switch.pid, "--net")

    def delay(self, seconds):
        """Make each packet take this long from one host to another."""
        self._tell("delay", seconds)

    def plug_in(self, host):
        commands = [
            [*self.prefix, "ip", "link", "add", host.name, "up", "type", "veth", "peer", "eth0", "netns", host.pid],
            [*host.prefix, "ip", "address", "add", f"{_ADDRESSES[host.name]}/24", "dev", "eth0"],
            [*host.prefix, "ip", "link", "set", "eth0", "up"],
            [*host.prefix, "ip", "link", "set", "lo", "up"],
        ]
        for command in commands:
            subprocess.run(list(map(str, command)), env={"PATH": _PATH}, check=True)
        self._tell("plug", host.name)

    @contextmanager
    def cut(self, host):
        """Drop all packets to and from the host within the block. No socket is closed."""
        self._tell("cut", host.name)
        try:
            yield
        finally:
            self._tell("mend", host.name)

    def _tell(self, *command):
        print(*command, file=self._switch.stdin, flush=True)
        assert self._switch.stdout.readline(), "the switch has ended"


class Host:
    """A Host sees its own folder, but no other host's, and has the Python packages at paths of its own.

    Its folder has the same path inside and outside, so a test reads and writes the host's files directly.
    """

    def __init__(self, stack, network, folder, tunepool_copy):
        self.name = folder.name
        self.folder = folder
        self.home = folder / "home"
        self._launch_folder = folder / "launches"
        self.site_packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "venv"}))
        self.variables = {
            "PATH": f"{folder}/venv/bin{os.pathsep}{_PATH}",
            "HOME": self.home,
            "TMPDIR": folder / "tmp",
            "LANG": "C.UTF-8",
            "SIMULATED_GPU_LAUNCHES": self._launch_folder,
        }
        for path in (self.home, folder / "tmp", self._launch_folder):
            path.mkdir(parents=True)
        self._moved = self._make_environment(tunepool_copy)
        self._wrap_ptxas()

        holder = _start_until_closed(stack, [*network.prefix, *_NEW_HOST, "sh", "-euc", self._boot_script()])
        assert holder.stdout.readline(), f"{self.name} could not be made"
        (first_process,) = psutil.Process(holder.pid).children()
        self.pid = first_process.pid
        self.prefix = _entering(self.pid, "--net", "--mount", "--uts", "--ipc", "--pid")
        network.plug_in(self)

    def _make_environment(self, tunepool_copy):
        """Make a virtual environment, and return where each of this process's folders of packages goes in it."""
        venv.create(self.folder / "venv", symlinks=True)
        originals = [Path(entry) for entry in sys.path if any(Path(entry).glob("*.dist-info"))]
        moved = {path: self.folder / f"packages{number}/site-packages" for number, path in enumerate(originals)}
        (self.site_packages / "moved.pth").write_text("".join(f"{path}\n" for path in moved.values()))
        return moved | {tunepool_copy: self.site_packages / "tunepool"}

    def own_path(self, path):
        """Return where this host has a file of an installed package."""
        original = next(folder for folder in self._moved if Path(path).is_relative_to(folder))
        return self._moved[original] / Path(path).relative_to(original)

    def _wrap_ptxas(self):
        """Make each compile on this host add the arguments of its `ptxas` to a journal."""
        wrapper = self.folder / "ptxas"
        ptxas = shlex.quote(str(self.own_path(get_ptxas(H100.arch).path)))
        wrapper.write_text(f'#!/bin/sh\n[ "$1" = --version ] || echo "$*" >> ~/compiles\nexec {ptxas} "$@"\n')
        wrapper.chmod(0o755)
        self.variables |= {"TRITON_PTXAS_PATH": wrapper, "TRITON_PTXAS_BLACKWELL_PATH": wrapper}

    def _boot_script(self):
        """Return the shell script of the host's first process. When that ends, the kernel kills all the others."""
        (self.folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in _ADDRESSES.items()))
        commands = [("hostname", self.name), ("cd", self.folder), ("mount", "--bind", "hosts", "/etc/hosts")]
        for original, path in self._moved.items():
            commands += [("mkdir", "-p", path), ("mount", "--bind", original, path)]
        hidden = {*self._moved, _TESTS.parent, self.folder.parent, Path("/tmp"), Path("/dev/shm")}
        for path in sorted(hidden, reverse=True):  # A folder comes before those that hold it.
            commands.append(("mount", "-t", "tmpfs", "hidden", path))
        # The working folder is now the only way to the host's own files.
        commands += [("mkdir", "-p", self.folder), ("mount", "--no-canonicalize", "--rbind", ".", self.folder)]
        commands += [("echo", "ready"), ("exec", "cat")]
        return "\n".join(shlex.join(map(str, command)) for command in commands)

    def _wrapper(self, variables):
        """Return the prefix that runs a Python command in the home folder, with this host's Python in its place."""
        settings = [f"{name}={value}" for name, value in (self.variables | variables).items()]
        return [*self.prefix, "env", "-i", *settings, "sh", "-c", 'cd && shift && exec python "$@"', "sh"]

    def start_command(self, *arguments):
        """Start a `tunepool` command, and return its Service."""
        return Service(self.folder, arguments, wrapper=self._wrapper({}))

    def start_script(self, source, **variables):
        """Start a Python script in the home folder, and return its process."""
        return start_script(self.home, source, wrapper=self._wrapper(variables))

    @property
    def compiles(self):
        """Return the arguments of each run of `ptxas` on this host."""
        return Journal(self.home, "compiles").read()

    @property
    def launches(self):
        """Return the cubin of each launch on this host's fake GPU."""
        return launches_in(self._launch_folder)

    def forget(self):
        """Empty `compiles` and `launches`, and the store and Triton's cache, which would spare a search work."""
        (self.home / "compiles").write_text("")
        Path(Journal(self._launch_folder).path).write_text("")
        for entry in self.home.glob(".triton/cache/*"):
            shutil.rmtree(entry)
        tunepool_command(self.home / ".cache/tunepool", "results", "clear", "--all")

    def install(self, package, version):
        """Install a package whose `VERSION` is its version, as pip would."""
        install_package(self.site_packages, package, version, source=f"VERSION = {version!r}")


class Hosts:
    """Hosts are a daemon on `coordinator`, the `nodes` that can join it, and a `laptop` that is its client.

    Everything ends when `stack` is closed.
    """

    def __init__(self, stack, folder):
        self._services = {}  # by host
        self._offers = {}  # the devices and cores of each host's node
        stack.callback(self._reap)
        self.network = Network(stack)
        # An editable install has links into the checkout, which the hosts cannot see.
        copy = shutil.copytree(Path(tunepool.__file__).parent, folder / "tunepool")
        self.all = [Host(stack, self.network, folder / name, copy) for name in _ADDRESSES]
        self.coordinator, *self.nodes, self.laptop = self.all
        for module in ("simulated_gpu.py", "support.py"):
            shutil.copy(_TESTS / module, self.laptop.home)
        self._exchange_keys()
        self._serve()

    def _exchange_keys(self):
        allowed = self.coordinator.home / "allowed"
        allowed.mkdir()
        for host in self.all:
            tunepool_command(host.home, "keygen", host.home / host.name)
            host.variables["TUNEPOOL_KEY"] = host.home / f"{host.name}.key_secret"
        for host in (*self.nodes, self.laptop):
            shutil.copy(host.home / f"{host.name}.key", allowed)
            host.variables["TUNEPOOL_SERVER_KEY"] = shutil.copy(self.coordinator.home / "coordinator.key", host.home)
            host.variables["TUNEPOOL_ADDRESS"] = "tcp://coordinator:5555"

    def _serve(self):
        """Start the daemon. Its Unix socket gives this process the status, whichever link is cut."""
        self._socket = f"ipc://{self.coordinator.folder}/run/socket"
        listen = ("--listen", "tcp://0.0.0.0:5555", "--listen", self._socket, "--allow", "allowed")
        options = ("--devices", "none", "--cores", 0, "--heartbeat-timeout", HEARTBEAT_TIMEOUT)
        self._services[self.coordinator] = self.coordinator.start_command("serve", *listen, *options)
        self._services[self.coordinator].says("listening on .*ipc://")

    def offer(self, *offers):
        """Have each node offer a pair of `--devices` and `--cores`. One that already does so keeps running."""
        for host, (devices, cores) in zip(self.nodes, offers, strict=True):
            if self._offers.get(host) != (devices, cores):
                self._end_node(host)
                self._services[host] = host.start_command("worker", "--devices", devices, "--cores", cores)
                self._offers[host] = devices, cores
        for host in self.nodes:
            self._services[host].says("joined")
        until(lambda: self.joined() == self.nodes)

    def _end_node(self, host):
        if host in self._services:
            nsenter, node, *_ = self._services[host].family
            node.terminate()  # nsenter passes no signal on
            assert nsenter.wait(PATIENCE) == 0

    def status(self):
        return status_of(endpoint_for(self._socket))

    def joined(self):
        """Return the hosts whose nodes the daemon has at present."""
        names = [node.name for node in self.status().nodes]
        return [host for host in self.nodes if any(name.startswith(host.name) for name in names)]

    def logs(self):
        return "\n".join(f"--- {host.name}\n{service.log}" for host, service in self._services.items())

    def _reap(self):
        for service in self._services.values():
            service.process.wait(PATIENCE)

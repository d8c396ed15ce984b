"""A user's program with one Triton kernel, to be run many times on one store."""

import json
import textwrap

from support import FAR, PATIENCE, Journal, start_script, tunepool_command

_PRELUDE = """
import logging, os, signal, sys, psutil, support, torch, triton, triton.language as tl, tunepool
from support import FAR

journal = support.Journal(".")

def in_caller():
    return sys.argv[0].endswith("script.py")

def before(name, arguments):
    pass

def hook(arguments):
    name = arguments["NAME"]
    journal.add(name)
    before(name, arguments)
    if DEVICE == "cpu":  # The wall clock is noisy, so the configs must differ widely.
        support.act(arguments["ROUNDS"] * 15)

def work(x, offset, NAME: tl.constexpr, ROUNDS: tl.constexpr, STRAY: tl.constexpr):
    for _ in range(ROUNDS):
        tl.atomic_add(x, 0.0)
    tl.atomic_add(x + tl.load(offset) + STRAY, 1.0)

def main(index=0, unused_index=0):
    configs = [triton.Config(values, pre_hook=hook) for values in CONFIGS]
    kernel = tunepool.autotune(configs, key=[])(triton.jit(work))
    x = torch.zeros(1, device=DEVICE)
    kernel[(1,)](x, torch.tensor([index, unused_index], device=DEVICE))
    pool = "pool" if psutil.Process().children() or tunepool.pool.job._sockets else "no pool"
    os.write(1, f"{kernel.best_config.kwargs['NAME']}, {x.item():g}, {pool}\\n".encode())
"""


class Program:
    """A Program is a script that prints its winner, the kernel's result, and whether it has started a pool."""

    def __init__(self, folder, device):
        self.folder = folder
        self.device = device
        self.home = folder / "home"
        self.environment = {"TUNEPOOL_HOME": str(self.home)}

    def write(self, rounds, crashers=(), body="main()"):
        """Set the script's configs and its main code.

        `rounds` gives the amount of work of each correct config, by name, and `crashers` names the configs that fault.
        `body` may define `before(name, arguments)`, which is called before each launch.
        """
        scale = 1 if self.device == "cpu" else 200
        configs = [{"NAME": name, "ROUNDS": count * scale, "STRAY": 0} for name, count in rounds.items()]
        configs += [{"NAME": name, "ROUNDS": 1, "STRAY": FAR} for name in crashers]
        self.source = f"{_PRELUDE}\nDEVICE, CONFIGS = {self.device!r}, {configs}\n{textwrap.dedent(body)}"

    def start(self, *wrapper):
        """Start the script, as an argument of the `wrapper` command if there is one."""
        self._launches_before = len(Journal(self.folder).read())
        return start_script(self.folder, self.source, env=self.environment, wrapper=wrapper)

    def run(self, *wrapper):
        """Run the script, and return its return code and stdout. Its stderr is kept in `errors`."""
        process = self.start(*wrapper)
        output, self.errors = process.communicate(timeout=PATIENCE)
        print(self.errors)
        return process.returncode, output.strip()

    @property
    def launches(self):
        """Return the name of the config of each launch in the last run."""
        return Journal(self.folder).read()[self._launches_before :]

    def stored(self):
        """Return each stored trial, by its config's name."""
        results = json.loads(tunepool_command(self.home, "results", "show", "--json"))
        trials = [trial for result in results for trial in result["trials"]]
        return {trial["config"].removeprefix("NAME: ").partition(",")[0]: trial for trial in trials}

    def statuses(self):
        """Return the status of each stored trial, by its config's name."""
        return {name: trial["status"] for name, trial in self.stored().items()}

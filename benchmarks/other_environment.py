"""A second Python environment on this host, whose files no process of the first one can open.

It is a virtual environment with the packages of this one. They are mounted at other paths, in a mount namespace that
only its own processes enter. Outside that namespace, those paths are empty folders.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from harness import Variables, clean_environment

PRINT_ORIGINS = """
import importlib.util, sys
for name in sys.argv[1:]:
    print(importlib.util.find_spec(name).origin)
"""


class OtherEnvironment:
    """An OtherEnvironment has its own paths for every package, and its own home and temporary folder."""

    def __init__(self, folder: Path) -> None:
        self.python = str(folder / "venv" / "bin" / "python")
        self._private = folder / "private"
        self._private.mkdir(parents=True)
        venv.create(folder / "venv", symlinks=True)

        # An editable install consists of links, which would lead back to files that both environments can open.
        copy = folder / "copy"
        shutil.copytree(Path(find_spec("tunepool").origin).parent, copy / "tunepool")
        sources = [copy, *_package_folders()]
        self._mounts = {self._private / str(index) / "site-packages": source for index, source in enumerate(sources)}
        (site_packages,) = folder.glob("venv/lib/python*/site-packages")
        (site_packages / "mounted.pth").write_text("".join(f"{target}\n" for target in self._mounts))

    def command(self, *arguments: str) -> list[str]:
        """Return the command that runs this environment's Python with these arguments."""
        steps = [
            ["mount", "-t", "tmpfs", "none", self._private],
            ["mkdir", "-p", self._private / "home", self._private / "tmp", *self._mounts],
            *(["mount", "--rbind", source, target] for target, source in self._mounts.items()),
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        return ["unshare", *as_root, "--mount", "sh", "-c", f'{script} && exec "$@"', "-", self.python, *arguments]

    def variables(self, base: Variables) -> Variables:
        """Return the variables of one of this environment's processes."""
        variables = base | {"HOME": str(self._private / "home"), "TMPDIR": str(self._private / "tmp")}
        variables.pop("PYTHONPATH", None)
        return variables

    def find_hidden(self, packages: Sequence[str]) -> list[Path]:
        """Return where this environment has these packages. Exit unless all of them are hidden from this process."""
        command = self.command("-c", PRINT_ORIGINS, *packages)
        process = subprocess.run(command, env=self.variables(clean_environment()), capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"This benchmark needs a mount namespace, and {', '.join(packages)}:\n{process.stderr}")
        folders = [Path(origin).parent for origin in process.stdout.splitlines()]
        visible = [str(folder) for folder in folders if folder.exists()]
        if visible:
            sys.exit(f"These folders of the other environment can be opened outside it: {', '.join(visible)}")
        return folders


def _package_folders() -> list[Path]:
    """Return the folders of the import path, without the script's own and the standard library's."""
    standard = Path(sysconfig.get_path("stdlib"))
    folders = [Path(entry).absolute() for entry in sys.path[1:]]
    return [folder for folder in folders if folder.is_dir() and folder != standard and folder.name != "lib-dynload"]

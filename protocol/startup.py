"""The command line of a pool's coordinator and node."""

import json
import sys
from dataclasses import asdict, dataclass

from tunepool.protocol.jobs import Device, Target


@dataclass(frozen=True)
class Startup:
    owner: int  # the process whose end is also the pool's
    folder: str  # private; holds the socket, logs and temporary files
    home: str
    devices: tuple[Device, ...]

    @property
    def address(self) -> str:
        return f"ipc://{self.folder}/socket"

    @property
    def handover(self) -> str:
        """Where a coordinator leaves what its successor needs."""
        return f"{self.folder}/handover"

    def command(self, module: str) -> list[str]:
        return [sys.executable, "-m", module, json.dumps(asdict(self))]

    @classmethod
    def from_command_line(cls) -> "Startup":
        fields = json.loads(sys.argv[1])
        devices = tuple(Device(d["id"], d["model"], d["target"] and Target(**d["target"])) for d in fields["devices"])
        return cls(**fields | {"devices": devices})

"""`tunepool keygen`."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from zmq.auth.certs import create_certificates

from tunepool.cli.failure import setup_errors_explained
from tunepool.protocol.endpoints import PUBLIC_SUFFIX, SECRET_SUFFIX


@setup_errors_explained()
def keygen(
    names: Annotated[
        list[Path], typer.Argument(metavar="NAME...", help="Such as keys/coordinator.", show_default=False)
    ],
) -> None:
    """Write NAME.key_secret, which stays with its owner, and NAME.key, which is public. It overwrites nothing."""
    pairs = {name: (Path(f"{name}{PUBLIC_SUFFIX}"), Path(f"{name}{SECRET_SUFFIX}")) for name in names}
    for name, paths in pairs.items():
        if name.name in ("", ".."):
            raise ValueError(f"{name} is a folder: add a name for the key")
        for path in filter(os.path.lexists, paths):
            raise ValueError(f"{path} exists: remove it, or choose another name")
    for name, (public, secret) in pairs.items():
        name.parent.mkdir(parents=True, exist_ok=True)
        # In a private folder, so that the secret is never open to others.
        with tempfile.TemporaryDirectory(dir=name.parent) as folder:
            for made, path, mode in zip(
                create_certificates(folder, "new"), (public, secret), (0o644, 0o600), strict=True
            ):
                os.chmod(made, mode)
                os.rename(made, path)
        typer.echo(f"Wrote {secret} and {public}.")

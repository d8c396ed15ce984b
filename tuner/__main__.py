"""`python -m tunepool` runs the `tunepool` command."""

from tunepool.cli.app import app

app(prog_name="tunepool")

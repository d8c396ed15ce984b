"""`python -m tunepool`."""

from tunepool.cli.app import app

app(prog_name="tunepool")

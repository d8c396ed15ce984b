"""This package is the `tunepool` command. `app.py` lists its subcommands."""

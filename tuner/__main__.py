"""This is the `tunepool` command, which `python -m tunepool` also runs."""

import sys

import typer


def main() -> None:
    """Run the command line. `run` is loaded alone, since the other subcommands' imports would delay its program."""
    if sys.argv[1:2] == ["run"]:
        from tunepool.cli.run import CONTEXT_SETTINGS, run

        alone = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
        alone.command(context_settings=CONTEXT_SETTINGS)(run)
        alone(sys.argv[2:], prog_name="tunepool run")
    else:
        from tunepool.cli.app import app

        app(prog_name="tunepool")


if __name__ == "__main__":
    main()

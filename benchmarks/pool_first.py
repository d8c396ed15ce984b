"""`measure.py`, in a program that opens its pool before it imports torch."""

import runpy
from pathlib import Path

import tunepool

with tunepool.Pool():
    runpy.run_path(str(Path(__file__).with_name("measure.py")), run_name="__main__")

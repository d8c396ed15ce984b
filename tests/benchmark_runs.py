"""Functions that run a benchmark at its tiny size, and read the tables that it prints."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BENCHMARKS = ROOT / "benchmarks"


def run_tiny(name, *options):
    """Run the benchmark, which must succeed, and return its tables by their first heading."""
    # Without this variable a benchmark gives its children an empty cache of bytecode. An empty value means the usual.
    environment = {"PYTHONPYCACHEPREFIX": ""} | os.environ
    paths = [str(ROOT / "tests" / "quick_python"), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, BENCHMARKS / f"{name}.py", "--tiny", *map(str, options)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate()
        finally:
            process.terminate()  # if the test has timed out; unlike a kill, this lets it end its daemon
    print(output)
    assert process.returncode == 0
    return read_tables(output)


def read_tables(text):
    """Return each Markdown table as a list of rows, each of which has its cells by their headings."""
    tables = {}
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        tables[headings[0]] = [dict(zip(headings, row, strict=True)) for row in rows]
    return tables


def column(table, heading):
    return [row[heading] for row in table]


def number(cell):
    """Return the figure that a cell begins with, such as 1234.5 for "1,234.5 us"."""
    return float(re.match(r"[-+]?[\d,.]+", cell)[0].replace(",", ""))


def numbers(table, heading):
    return [number(cell) for cell in column(table, heading)]

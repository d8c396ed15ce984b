"""Prints all that a program can rely on, as JSON. With commit 5f47eb7 it wrote `data/public_surface_5f47eb7.json`."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import typer

import tunepool
from tunepool.cli.app import app

PRIVATE = {"timeline", "built_files"}  # fields of `Result` that are marked so


def parameters_of(function):
    """Return each parameter's name, kind and default. A default that is no plain value counts only as being there."""
    found = []
    for each in inspect.signature(function).parameters.values():
        if each.default is each.empty:
            default = "required"
        elif isinstance(each.default, bool | int | float | str | tuple | None):
            default = repr(each.default)
        else:
            default = "optional"
        found.append([each.name, each.kind.name, default])
    return [each for each in found if each[0] not in PRIVATE]


def python_surface():
    surface = {}
    for module in (tunepool, tunepool.compat, tunepool.export):
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            surface[path] = []
            if inspect.isfunction(value):
                surface[path] = parameters_of(value)
            elif inspect.isclass(value):
                surface |= class_surface(path, value)
    return surface


def class_surface(path, kind):
    surface = {f"{path} is a {base.__name__}": [] for base in kind.__mro__[1:]}
    if dataclasses.is_dataclass(kind):
        surface |= {f"{path}.{each.name}": [] for each in dataclasses.fields(kind) if each.name not in PRIVATE}
    for name, member in vars(kind).items():
        if name in ("__init__", "__enter__", "__iter__", "__contains__") or not name.startswith("_"):
            surface[f"{path}.{name}"] = parameters_of(member) if inspect.isfunction(member) else []
    return {name: parameters for name, parameters in surface.items() if name.rpartition(".")[2] not in PRIVATE}


def command_line_surface(command, path="tunepool"):
    surface = {path: []}
    for parameter in command.params:
        if parameter.param_type_name == "option":
            surface |= {f"{path} {flag}": [] for flag in parameter.opts + parameter.secondary_opts}
    for name, subcommand in getattr(command, "commands", {}).items():
        surface |= command_line_surface(subcommand, f"{path} {name}")
    return surface


def variables():
    sources = "".join(path.read_text() for path in Path(tunepool.__file__).parent.rglob("*.py"))
    return {f"${name}": [] for name in re.findall(r'"(TUNEPOOL_[A-Z_]+)"', sources)}


def surface():
    return python_surface() | command_line_surface(typer.main.get_command(app)) | variables()


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in sorted(surface().items())]
    print("{\n" + ",\n".join(lines) + "\n}")

"""This module writes the text of a reproducer's script."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Status
from tunepool.repros.arguments import Arguments
from tunepool.repros.files import HARNESS, INPUTS, MARK, SCRIPT
from tunepool.repros.function_text import CannotWrite
from tunepool.repros.matching import Likeness, Match, positions_of
from tunepool.repros.source import Source, keyword_argument
from tunepool.runtime.check import Check, ignored_names, tolerance_of, with_paths
from tunepool.runtime.output_names import is_surroundings, path_of
from tunepool.runtime.payload.arguments import leaves_of, on_other_storages
from tunepool.runtime.payload.tensors import as_bytes, copy_of, is_plain_tensor
from tunepool.runtime.triton.kernels import is_interpreted
from tunepool.runtime.triton.launch import Hook, Launch, ZeroArguments
from tunepool.text import printable

_OWN_NAMES = (
    *("os", "Path", "harness", "STORAGES", "reproducer", "inputs", "arguments"),
    *("shared_arguments", "failing_config", "other_config", "run_reference"),
)
_WIDTH = 120
_FACT_COLUMN = 15  # where the header's facts begin, after their names


class Script:
    """A Script is the source of one reproducer, with the values of its inputs."""

    def __init__(self, match: Match) -> None:
        """Write the script. Raise `CannotWrite` or `BadValue` if the failure cannot be shown without the program."""
        self._match = match
        self._failure = failure = match.failure
        self._loaded = loaded = match.loaded
        self._is_interpreted = is_interpreted(loaded.kernel) and not failure.is_compile_only
        self._only_compiles = failure.is_the_compilers and not self._is_interpreted
        self._source = Source(_OWN_NAMES)
        self.caveats: list[str] = []  # how the script may differ from what has failed
        self._note_differences()

        self._kernel = self._source.expression(loaded.kernel)
        self._launches = {"failing_config": self._failing_launch()}
        self._compared_with = ""
        if failure.is_in_the_outputs:
            self._choose_other_config()
        named = [self._named(launch) for launch in self._launches.values()]
        self._arguments = Arguments(self._source, [*named, loaded.call.inputs])
        body = [*self._configs(), *self._changes_to_triton(), *self._main()]
        self.text = "\n\n\n".join(filter(None, [self._preamble(), self._source.definitions, *body])) + "\n"

    def inputs(self) -> dict[str, torch.Tensor] | None:
        """Return the bytes of each storage, or None if the script needs none."""
        return None if self._only_compiles else self._arguments.values()

    # Which launches.

    def _note_differences(self) -> None:
        problem = self._failure.problem
        saved = self._match.saved
        if saved.model != problem.model and not self._failure.is_compile_only:
            self.caveats.append(f"The launch was recorded on {saved.model}, whose heuristics and pruning it has.")
        if problem.triton and saved.triton != problem.triton:
            self.caveats.append(f"The launch was recorded with Triton {saved.triton}.")
        autotuner = self._failure.description.autotuner
        if autotuner is not None and autotuner.source != saved.source:
            self.caveats.append("The recording has another version of the kernel's source than the one that failed.")
        if self._match.likeness < Likeness.LAUNCH and not self.caveats:
            self.caveats.append(
                "The recorded launch may have other shapes, strides or scalars than the one that failed."
            )

    def _failing_launch(self) -> Launch:
        launch = self._loaded.call.launches[self._match.position]
        if isinstance(launch, str):
            raise BadValue(f"the config has no launch, since its heuristics or its grid have raised {launch}")
        return launch

    def _choose_other_config(self) -> None:
        for record in self._failure.to_compare_with():
            for position in positions_of(self._failure, record, self._loaded):
                launch = self._loaded.call.launches[position]
                if isinstance(launch, Launch) and position != self._match.position:
                    self._compared_with = record.label
                    self._launches["other_config"] = launch
                    return

    def _named(self, launch: Launch) -> dict[str, Any]:
        return dict(zip(self._loaded.kernel.arg_names, launch.args, strict=False)) | launch.kwargs

    # The configs.

    def _configs(self) -> list[str]:
        written = {name: self._expressions(self._named(launch)) for name, launch in self._launches.items()}
        tuned = self._failure.values_of(self._failure.record) or {}
        shared = {
            name: expression
            for name, expression in written["failing_config"].items()
            if name not in tuned and all(each.get(name) == expression for each in written.values())
        }
        storages = [f"{name!a}: {storage}" for name, storage in self._arguments.storages().items()]
        parts = [
            "# The memory behind the tensors, with its size in bytes.\n" + _listed("STORAGES = {", storages, "}"),
            _function("shared_arguments", [_listed("return dict(", _keywords(shared), ")")]),
        ]
        for function, launch in self._launches.items():
            own = {name: expression for name, expression in written[function].items() if name not in shared}
            fields = [self._kernel, f"grid={launch.grid}", "arguments=arguments", *self._hooks(launch)]
            statements = [
                _listed("arguments = shared_arguments(inputs) | dict(", _keywords(own), ")"),
                f"return harness.Launch({', '.join(fields)})",
            ]
            parts.append(_function(function, statements))
        return parts

    def _expressions(self, named: Mapping[str, Any]) -> dict[str, str]:
        return {name: self._arguments.expression(name, value) for name, value in named.items()}

    def _hooks(self, launch: Launch) -> list[str]:
        """Return the fields of the script's `Launch` that do what this launch's hooks do."""
        if self._only_compiles:
            return []
        zeroed: list[str] = []
        before = []
        for hook in launch.hooks.before:
            if isinstance(hook, ZeroArguments):
                zeroed += [name for name in hook.names if launch.hook_arguments.get(name) is not None]
                continue
            try:
                before.append(self._code(hook))
            except CannotWrite as error:
                zeroed += self._effect_of(hook, launch, str(error))
        after = self._optional("The post_hook", launch.hooks.after)
        fields = {}
        if zeroed:
            fields["reset_to_zero"] = ascii(list(dict.fromkeys(zeroed)))
        if before:
            fields["pre_hooks"] = f"[{', '.join(before)}]"
        if after:
            fields["post_hook"] = after
        for_hooks = self._arguments_for_hooks(launch) if before or after else {}
        if for_hooks:
            fields["for_hooks"] = f"dict({', '.join(_keywords(for_hooks))})"
        return _keywords(fields)

    def _arguments_for_hooks(self, launch: Launch) -> dict[str, str]:
        """Return the expression of each argument that the hooks get with another value than the kernel does."""
        named = self._named(launch) | {"grid": launch.grid, "warmup": False}
        for_hooks = self._expressions({name: value for name, value in launch.hook_arguments.items() if name in named})
        for_kernel = self._expressions(named)
        return {name: for_hooks[name] for name in sorted(for_hooks) if for_hooks[name] != for_kernel[name]}

    def _code(self, function: object) -> str:
        with self._source.all_or_nothing():
            return self._source.expression(function)

    def _optional(self, what: str, function: object) -> str | None:
        """Return the expression for a function of the user's, or note that it is left out."""
        if function is None:
            return None
        try:
            return self._code(function)
        except CannotWrite as error:
            self.caveats.append(f"{what} is left out: {error}.")
            return None

    def _effect_of(self, hook: Hook, launch: Launch, reason: str) -> list[str]:
        """Run a hook that has no source on copies. Return the arguments that it zeroes, and note any other effect."""
        originals = launch.hook_arguments
        copies = {name: on_other_storages(value, copy_of) for name, value in originals.items()}
        try:
            with torch.no_grad():
                hook(dict(copies))
        except Exception as error:  # it is the user's code, and may need a GPU
            self.caveats.append(f"A pre_hook is left out: {reason}. Here it raises {type(error).__name__}: {error}.")
            return []
        changed = {}
        for (name, copy), (_, original) in zip(leaves_of(copies), leaves_of(originals), strict=True):
            if is_plain_tensor(copy) and not torch.equal(*(as_bytes(t.untyped_storage()) for t in (copy, original))):
                changed[name] = copy is copies[name] and not copy.unsqueeze(-1).view(torch.uint8).any()
        others = [name for name, is_zeroed in changed.items() if not is_zeroed]
        if others:
            self.caveats.append(f"A pre_hook that changes {', '.join(others)} is left out: {reason}.")
        return [name for name, is_zeroed in changed.items() if is_zeroed]

    def _changes_to_triton(self) -> list[str]:
        lines = []
        stages_hook = self._loaded.stages_hook
        written = self._optional("Triton's add_stages_inspection_hook", stages_hook and stages_hook.function)
        if written:
            lines.append(f"triton.knobs.runtime.add_stages_inspection_hook = {written}")
        for hook in () if self._only_compiles else self._loaded.kernel.pre_run_hooks:
            written = self._optional("One of the kernel's pre_run_hooks", hook)
            if written:
                lines.append(f"{self._kernel}.add_pre_run_hook({written})")
        return ["\n".join(lines)]

    # The check.

    def _main(self) -> list[str]:
        failure = self._failure
        status = failure.outcome.status
        options = self._loaded.options
        timeouts = {"timeout": options.timeout, "compile_timeout": options.compile_timeout}
        if failure.record.deadline is not None:
            timeouts["compile_timeout" if status is Status.COMPILE_TIMEOUT else "timeout"] = failure.record.deadline
        fields = ["failing_config", "STORAGES"]
        if self._only_compiles:
            del timeouts["timeout"]
        else:
            fields.append(f"Path(__file__).with_name({INPUTS!a})")
        fields += _keywords(self._expressions(timeouts))

        definitions: list[str] = []
        if self._only_compiles:
            call = f"check_compile({', '.join(self._target())})"
        elif failure.is_in_the_outputs:
            definitions, call = self._check_of_outputs()
        else:
            may_have_strayed = status in (Status.OUT_OF_BOUNDS, Status.CRASHED)
            call = "check_launch(guard_pages=True)" if may_have_strayed else "check_launch()"
        statements = [_listed("reproducer = harness.Reproducer(", fields, ")"), f"reproducer.{call}"]
        return [*definitions, 'if __name__ == "__main__":\n' + _indented(statements)]

    def _target(self) -> list[str]:
        """Return the arguments that name the GPU, unless only a real one can show the failure."""
        failure = self._failure
        # The store has the limit only in Triton's message.
        limit = re.search(r"shared memory, Required: \d+, Hardware limit: (\d+)", failure.outcome.detail)
        if failure.arch is None or (failure.outcome.status is Status.TOO_LARGE and limit is None):
            return []
        arguments = [f"arch={failure.arch}"]
        if limit:
            arguments.append(f"shared_memory={limit[1]}")
        return arguments

    def _check_of_outputs(self) -> tuple[list[str], str]:
        """Return the definitions that a comparison of the outputs needs, and the call that makes it."""
        check = self._loaded.options.check or Check()
        reference = self._optional("The reference", check.reference)
        if reference is None and not self._compared_with and not self._failure.outcome.varies:
            raise BadValue(" ".join(["no config has passed on this launch, to compare this one with.", *self.caveats]))
        definitions = []
        fields = ["other=other_config"] if self._compared_with else []
        if reference is not None:
            definitions.append(self._call_of_reference(reference, check))
            fields.append("reference=run_reference")
            self._compared_with = "the reference"
        rules = self._rules_of(check)
        if rules:
            fields.append(f"check=harness.Check({', '.join(rules)})")
        if self._failure.outcome.varies:
            fields += ["launches=1000", "seconds=10"]
        return definitions, f"check_outputs({', '.join(fields)})"

    def _call_of_reference(self, reference: str, check: Check) -> str:
        """Return a function that calls the reference with the arguments that it gets in a search."""
        assert check.reference is not None
        call = self._loaded.call
        accepted = inspect.signature(check.reference).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        names = self._loaded.kernel.arg_names
        by_position = self._expressions(dict(zip(names, call.args, strict=False)))
        by_name = [name for name in names[len(call.args) :] if name in call.inputs and (takes_any or name in accepted)]
        keywords = _keywords(self._expressions({name: call.inputs[name] for name in by_name}))
        return _function("run_reference", [_listed(f"{reference}(", [*by_position.values(), *keywords], ")")])

    def _rules_of(self, check: Check) -> list[str]:
        """Return the fields of the script's `Check`, in which outputs go by the names of its tensors."""
        names = self._loaded.kernel.arg_names
        check = with_paths(check, names, skips_unknown=True)
        undecided = [output for output in self._failure.undecided_outputs() if not is_surroundings(output)]
        ignored = {re.split(r"[.\[]", path)[0] for path in (*ignored_names(check, names), *map(path_of, undecided))}
        tensors = self._arguments.arguments_of
        rules: dict[str, Any] = {"ignore": [tensor for tensor, arguments in tensors.items() if arguments & ignored]}
        for field in ("rtol", "atol"):
            given = {tensor: tolerance_of(tensor.partition(" ")[0], getattr(check, field)) for tensor in tensors}
            rules[field] = {tensor: value for tensor, value in given.items() if value is not None}
        written = self._expressions({name: value for name, value in rules.items() if value})
        compare = self._optional("The check's compare", check.compare)
        if compare:
            written["compare"] = compare
        return _keywords(written)

    # The top of the file.

    def _preamble(self) -> str:
        variables = dict(self._match.saved.variables)
        interpret = variables.pop("TRITON_INTERPRET", None)
        if self._is_interpreted:
            variables["TRITON_INTERPRET"] = interpret or "1"
        lines = [self._header(), "", "import os"]
        if not self._only_compiles:
            lines.append("from pathlib import Path")
        lines += ["", "# Triton reads some of its variables when it is imported."]
        lines += [f"os.environ[{name!a}] = {value!a}" for name, value in sorted(variables.items())]
        if not self._is_interpreted:
            lines.append('os.environ.pop("TRITON_INTERPRET", None)')
        lines += ["", self._source.imports, "", f"import {HARNESS.removesuffix('.py')} as harness"]
        return "\n".join(lines)

    def _header(self) -> str:
        failure = self._failure
        problem = failure.problem
        saved = self._match.saved
        status = "disagreement" if failure.outcome.status is Status.OK else failure.outcome.status.value
        facts = {
            "Kernel": f"{saved.name}, of {saved.module}",
            "Launch": problem.key if failure.is_audited else saved.key,
            "Config": failure.record.label,
            "Compared with": self._compared_with,
            "Device": "the CPU, under Triton's interpreter" if self._is_interpreted else problem.model,
            "Versions": f"Triton {problem.triton or saved.triton}, Python {saved.python}. "
            f"This script was written with torch {torch.__version__}",
            "Failure": f"{status}\n{failure.outcome.detail}",
        }
        # Python looks for an encoding in the first two lines, so those must hold no text of the user's.
        lines = [MARK, ""]
        for name, fact in facts.items():
            if fact:
                first, *others = fact.rstrip().split("\n")
                lines.append(f"{name}:".ljust(_FACT_COLUMN) + first)
                lines += [" " * _FACT_COLUMN + line for line in others]
        lines += ["", f"It needs only torch and Triton, and {HARNESS} beside it.", "", f"    python {SCRIPT}", ""]
        lines.append("exits with 1 if the failure shows, with 0 if it does not, and with 2 if it cannot run.")
        if not (self._only_compiles or self._is_interpreted):
            lines += [
                "compute-sanitizer sees a stray access only without torch's caching allocator:",
                "",
                f"    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python {SCRIPT} --once",
            ]
        if not self._only_compiles:
            lines += ["", f"{INPUTS} IS YOUR DATA: it has the whole storage behind each tensor, such as weights,"]
            lines += ["prompts and uninitialized memory. Think before you attach it to a public report."]
        for caveat in dict.fromkeys(self.caveats):
            lines += ["", *textwrap.wrap(f"Note: {caveat}", _WIDTH - 2)]
        return "\n".join(f"# {printable(line)}".rstrip() for line in lines)


def _keywords(expressions: Mapping[str, str]) -> list[str]:
    return [keyword_argument(name, expression) for name, expression in expressions.items()]


def _indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def _listed(opening: str, items: list[str], closing: str) -> str:
    """Return items between brackets: on one line if they fit, and otherwise each on its own."""
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= _WIDTH - 4:
        return line
    return "\n".join([opening, _indented(f"{item}," for item in items), closing])


def _function(name: str, statements: list[str]) -> str:
    return f"def {name}(inputs):\n{_indented(statements)}"

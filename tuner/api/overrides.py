"""Overrides, which are options that replace a kernel's own. They come from `install`, or from a settings file."""

import dataclasses
import difflib
import pkgutil
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunepool.api.buckets import Bucketing, bucketings
from tunepool.audit.accepted import Acceptance, acceptances
from tunepool.options import Options, SearchPolicy
from tunepool.protocol.errors import BadValue
from tunepool.runtime.check import DEFAULT_CHECK, Check, can_exist, outputs_named, with_paths

_CHECK_FIELDS = tuple(field.name for field in dataclasses.fields(Check))
_POLICY_FIELDS = tuple(field.name for field in dataclasses.fields(SearchPolicy))
_TIMING_FIELDS = ("timeout", "compile_timeout", "timer", "race", "skip_spills", "force")
_OPTION_FIELDS = (*_TIMING_FIELDS, "pool", "baseline")
_INSTALL_FIELDS = ("buckets", "check", *_POLICY_FIELDS, *_OPTION_FIELDS)
_TABLE_FIELDS = (*_CHECK_FIELDS, "check", "buckets", *_POLICY_FIELDS, *_TIMING_FIELDS, "skip", "accept")
_FUNCTION_FIELDS = ("reference", "compare")
_TOLERANCE_FIELDS = ("rtol", "atol")
_BOOLEAN_FIELDS = ("check", "skip", "race", "skip_spills", "force")
_FUNCTION_NAME = re.compile(r"[\w.]+:[\w.]+")


class Overrides:
    """Overrides are the options of one call of `install`, or of one table in a settings file.

    Each option is valid by itself. They apply to many kernels, so they may name arguments that only some kernels have.
    """

    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        self.origin = origin  # how a message refers to them
        self._fields = fields
        # These are the outputs and arguments that no kernel has had yet, as pairs of a field and the name in it.
        self.unused_names = set(outputs_named(self._check_of_outputs()))
        self.unused_names |= {("buckets", name) for name in fields.get("buckets", ())}

    @classmethod
    def from_install(cls, options: Mapping[str, Any]) -> "Overrides":
        """Validate the keyword arguments of `install`, and return them with the same fields as a table has."""
        for name in options:
            if name not in _INSTALL_FIELDS:
                raise TypeError(f"install() has no option {name!r}{_suggestion(name, _INSTALL_FIELDS)}")
        Options.from_keywords(**_select(options, ("check", *_POLICY_FIELDS, *_OPTION_FIELDS)))  # it raises if need be
        buckets = options.get("buckets") or {}
        fields = {**options, "buckets": bucketings(buckets, buckets)}
        if "check" in options:
            check = options["check"]
            fields["check"] = check is not None
            if check is not None:
                fields |= {name: value for name, value in vars(check).items() if value is not None}
        return cls(fields, "install()")

    @classmethod
    def from_table(cls, table: Mapping[str, Any], origin: str) -> "Overrides":
        """Validate a table of a settings file, and return its options."""
        try:
            for name, value in table.items():
                _validate_field(name, value)
            _validate_combination(table)
            return cls(table, origin)
        except (TypeError, ValueError, ImportError) as error:
            raise BadValue(f"{origin}: {error}") from None

    def skips(self, otherwise: bool) -> bool:
        """Return whether the kernel is left to Triton, or `otherwise` if these overrides do not say."""
        return bool(self._fields.get("skip", otherwise))

    def acceptances(self) -> list[Acceptance]:
        """Return the findings that do not fail an audit."""
        return acceptances(self._fields.get("accept", []))

    def buckets_for(self, key: Sequence[str]) -> dict[str, Bucketing]:
        """Return the buckets of the arguments that are in this kernel's key."""
        given = _select(self._fields.get("buckets", {}), key)
        self.unused_names -= {("buckets", name) for name in given}
        return bucketings({name: self._resolve("buckets", value) for name, value in given.items()}, key)

    def policy_fields(self) -> dict[str, Any]:
        """Return the fields of `SearchPolicy` that are set. A strategy and its budget may come from two tables."""
        return _select(self._fields, _POLICY_FIELDS)

    def apply_to(self, options: Options, arg_names: Sequence[str]) -> Options:
        """Return a kernel's options with these overrides applied, except those of `policy_fields`."""
        check = self._override_check(options.check, arg_names)
        return replace(options, check=check, **_select(self._fields, _OPTION_FIELDS))

    def _check_of_outputs(self) -> Check:
        """Return a check with only the fields that can name outputs."""
        return Check(**_select(self._fields, (*_TOLERANCE_FIELDS, "ignore")))

    def _override_check(self, check: Check | None, arg_names: Sequence[str]) -> Check | None:
        """Return a kernel's check with these overrides applied. The outputs that the kernel lacks are left out."""
        if self._fields.get("check") is False:
            return None
        if not _select(self._fields, ("check", *_CHECK_FIELDS)):
            return check
        check = check or DEFAULT_CHECK
        given = self._check_of_outputs()
        self.unused_names -= {(field, name) for field, name in outputs_named(given) if can_exist(name, arg_names)}
        given = with_paths(given, arg_names, skips_unknown=True)

        functions = _select(self._fields, _FUNCTION_FIELDS)
        changes = {name: self._resolve(name, value) for name, value in functions.items()}
        tolerances = {name: getattr(given, name) for name in _TOLERANCE_FIELDS}
        tolerances = {name: value for name, value in tolerances.items() if value not in (None, {})}
        # A check has either `compare` or tolerances, so overriding one removes the other.
        if "compare" in changes:
            changes |= {"rtol": None, "atol": None}
        elif tolerances:
            changes |= {"compare": None, **tolerances}
        return replace(check, ignore=list({*check.ignore, *given.ignore}), **changes)

    def _resolve(self, field: str, value: Any) -> Any:
        """Return the function that a string names, or any other value as it is.

        The function is imported only when a kernel needs it, since its module may import the kernel's.
        """
        if not isinstance(value, str):
            return value
        try:
            function: Callable[..., Any] = pkgutil.resolve_name(value)
        except Exception as error:  # the module is the user's, and may raise anything
            raise BadValue(f"{self.origin}: {field} names {value!r}, which cannot be imported: {error}") from error
        if not callable(function):
            raise BadValue(f"{self.origin}: {field} names {value!r}, which is not a function")
        return function


def _select(fields: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the fields that have one of these names."""
    return {name: value for name, value in fields.items() if name in names}


def _suggestion(unknown: str, known: Sequence[str]) -> str:
    """Return the end of a message about an unknown name: the closest known name, or else all of them."""
    close = difflib.get_close_matches(unknown.lower(), known, n=1)
    if close:
        return f". Did you mean {close[0]}?"
    return f". There are: {', '.join(known)}"


def _validate_field(name: str, value: Any) -> None:
    """Raise if one field of a table is unknown or wrong."""
    if name not in _TABLE_FIELDS:
        # TOML reads [kernels.a.b] as the field b of the table a.
        advice = ". A name with dots needs quotes" if isinstance(value, dict) else ""
        raise ValueError(f"unknown field {name!r}{advice}{_suggestion(name, _TABLE_FIELDS)}")
    if name in _BOOLEAN_FIELDS:
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be true or false, not {value!r}")
    elif name in _FUNCTION_FIELDS:
        _validate_function_name(name, value)
    elif name in _CHECK_FIELDS:
        Check(**{name: value})
    elif name in _POLICY_FIELDS:
        with_a_budget: dict[str, Any] = {"max_trials": 1, name: value}  # the real budget may be in another table
        SearchPolicy(**with_a_budget)
    elif name in _TIMING_FIELDS:
        Options(**{name: value})
    elif name == "accept":
        acceptances(value)
    else:
        _validate_buckets(value)


def _validate_combination(table: Mapping[str, Any]) -> None:
    """Raise if one field of a table would take away the effect of another."""
    if table.get("check") is False:
        for name in table:
            if name in _CHECK_FIELDS:
                raise ValueError(f"{name} has no effect beside check = false")
    if "compare" in table:
        for name in table:
            if name in _TOLERANCE_FIELDS:
                raise ValueError(f"{name} has no effect beside compare: give one or the other")


def _validate_buckets(buckets: object) -> None:
    if not isinstance(buckets, dict):
        raise TypeError(f"buckets must be a table by argument name, such as {{ M = [16, 128] }}, not {buckets!r}")
    for name, value in buckets.items():
        if isinstance(value, str):
            _validate_function_name(f"the buckets of {name!r}", value)
        else:
            bucketings({name: value}, [name])


def _validate_function_name(field: str, value: object) -> None:
    if not (isinstance(value, str) and _FUNCTION_NAME.fullmatch(value)):
        raise TypeError(f'{field} must name a function as "module:function", not {value!r}')

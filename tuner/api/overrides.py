"""Options that are laid over a kernel's own: those of `install`, or of one table in a settings file."""

import dataclasses
import difflib
import pkgutil
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunepool.api.buckets import Bucketing, bucketings
from tunepool.options import Options, SearchPolicy
from tunepool.protocol.errors import BadValue
from tunepool.runtime.check import DEFAULT_CHECK, Check, can_exist, outputs_named, with_paths

_CHECK_FIELDS = tuple(each.name for each in dataclasses.fields(Check))
_POLICY_FIELDS = tuple(each.name for each in dataclasses.fields(SearchPolicy))
_TIMING_FIELDS = "timeout", "compile_timeout", "timer", "race", "force"
_OPTION_FIELDS = *_TIMING_FIELDS, "pool", "baseline"
_FIELDS_OF_INSTALL = "buckets", "check", *_POLICY_FIELDS, *_OPTION_FIELDS
_FIELDS_OF_A_TABLE = *_CHECK_FIELDS, "check", "buckets", *_POLICY_FIELDS, *_TIMING_FIELDS, "skip"
_FUNCTION_FIELDS = "reference", "compare"
_SWITCHES = "check", "skip", "race", "force"
_FUNCTION_NAME = re.compile(r"[\w.]+:[\w.]+")


class Overrides:
    """Some options, each of which is valid by itself. They may name arguments that only some kernels have."""

    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        self.origin = origin  # how a message names them
        self._fields = fields
        # The arguments and outputs that no kernel has had yet, each after the field that names it.
        self.unused_names = {*outputs_named(self._check()), *(("buckets", name) for name in fields.get("buckets", ()))}

    @classmethod
    def of_install(cls, options: Mapping[str, Any]) -> "Overrides":
        for name in options.keys() - _FIELDS_OF_INSTALL:
            raise TypeError(f"install() has no option {name!r}{_suggestion(name, _FIELDS_OF_INSTALL)}")
        Options.from_keywords(**_among(options, ("check", *_POLICY_FIELDS, *_OPTION_FIELDS)))
        buckets = options.get("buckets") or {}
        fields = {**options, "buckets": bucketings(buckets, buckets)}
        if "check" in options:
            fields["check"] = options["check"] is not None
        if options.get("check") is not None:
            fields |= {name: value for name, value in vars(options["check"]).items() if value is not None}
        return cls(fields, "install()")

    @classmethod
    def of_table(cls, table: Mapping[str, Any], origin: str) -> "Overrides":
        try:
            for name, value in table.items():
                _validate(name, value)
            for name in _among(table, _CHECK_FIELDS) if table.get("check") is False else ():
                raise ValueError(f"{name} has no effect beside check = false")
            for name in _among(table, ("rtol", "atol")) if "compare" in table else ():
                raise ValueError(f"{name} has no effect beside compare: give one or the other")
            return cls(table, origin)
        except (TypeError, ValueError, ImportError) as error:
            raise BadValue(f"{origin}: {error}") from None

    def skips(self, otherwise: bool) -> bool:
        return bool(self._fields.get("skip", otherwise))

    def buckets_for(self, key: Sequence[str]) -> dict[str, Bucketing]:
        given = _among(self._fields.get("buckets", {}), key)
        self.unused_names -= {("buckets", name) for name in given}
        return bucketings({name: self._imported("buckets", each) for name, each in given.items()}, key)

    def policy_fields(self) -> dict[str, Any]:
        """Return them one by one, since a strategy and its budget may come from two tables."""
        return _among(self._fields, _POLICY_FIELDS)

    def laid_over(self, options: Options, arg_names: Sequence[str]) -> Options:
        """Return a kernel's options with all of these but the policy."""
        return replace(
            options, check=self._check_over(options.check, arg_names), **_among(self._fields, _OPTION_FIELDS)
        )

    def _check(self) -> Check:
        """Return the fields that name outputs."""
        return Check(**_among(self._fields, ("rtol", "atol", "ignore")))

    def _check_over(self, earlier: Check | None, arg_names: Sequence[str]) -> Check | None:
        if self._fields.get("check") is False:
            return None
        if not _among(self._fields, ("check", *_CHECK_FIELDS)):
            return earlier
        self.unused_names -= {pair for pair in outputs_named(self._check()) if can_exist(pair[1], arg_names)}
        own, earlier = with_paths(self._check(), arg_names, skips_unknown=True), earlier or DEFAULT_CHECK
        changes = {name: self._imported(name, each) for name, each in _among(self._fields, _FUNCTION_FIELDS).items()}
        tolerances = {name: given for name in ("rtol", "atol") if (given := getattr(own, name)) not in (None, {})}
        if "compare" in changes:
            changes |= {"rtol": None, "atol": None}
        elif tolerances:
            changes |= {"compare": None, **tolerances}
        return replace(earlier, ignore=list({*earlier.ignore, *own.ignore}), **changes)

    def _imported(self, field: str, value: Any) -> Any:
        """Return the function that a text names. It is imported only now, since its module may import the kernel's."""
        if not isinstance(value, str):
            return value
        try:
            function: Callable[..., Any] = pkgutil.resolve_name(value)
        except Exception as error:  # the module is the user's, and may raise anything
            raise BadValue(f"{self.origin}: {field} names {value!r}, which cannot be imported: {error}") from error
        if not callable(function):
            raise BadValue(f"{self.origin}: {field} names {value!r}, which is not a function")
        return function


def _among(fields: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in names}


def _suggestion(unknown: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(unknown.lower(), known, n=1)
    return f". Did you mean {close[0]}?" if close else f". There are: {', '.join(known)}"


def _validate(name: str, value: Any) -> None:
    """Raise if one field of a table is unknown or wrong."""
    if name not in _FIELDS_OF_A_TABLE:
        # TOML reads [kernels.a.b] as the field b of the table a.
        advice = ". A name with dots needs quotes" if isinstance(value, dict) else ""
        raise ValueError(f"unknown field {name!r}{advice}{_suggestion(name, _FIELDS_OF_A_TABLE)}")
    if name in _SWITCHES:
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be true or false, not {value!r}")
    elif name in _FUNCTION_FIELDS:
        _validate_function_name(name, value)
    elif name in _CHECK_FIELDS:
        Check(**{name: value})
    elif name in _POLICY_FIELDS:
        with_a_budget: dict[str, Any] = {"max_trials": 1, name: value}
        SearchPolicy(**with_a_budget)
    elif name in _TIMING_FIELDS:
        Options(**{name: value})
    else:
        _validate_buckets(value)


def _validate_buckets(buckets: object) -> None:
    if not isinstance(buckets, dict):
        raise TypeError(f"buckets must be a table by argument name, such as {{ M = [16, 128] }}, not {buckets!r}")
    for name, given in buckets.items():
        if isinstance(given, str):
            _validate_function_name(f"the buckets of {name!r}", given)
        else:
            bucketings({name: given}, [name])


def _validate_function_name(field: str, value: object) -> None:
    if not (isinstance(value, str) and _FUNCTION_NAME.fullmatch(value)):
        raise TypeError(f'{field} must name a function as "module:function", not {value!r}')

"""Choosing, at each call, between our function and the original."""

import inspect
import threading
import warnings
from inspect import Parameter
from typing import Any

from .alias import CallsWith, Reason

# Written out for each signature, since passing twenty keywords on through `**kwargs` takes two microseconds.
_SOURCE = """
def make(_ours, _defaults, _holds, _narrower, _leave, _with_care, _hand_back):
    def call({parameters}):
        if {is_left}:
            return _leave(({values}), _more, _unknown)
        if {is_unusual}:
            return _with_care(({values}), _more, _unknown)
        try:
            return _ours({arguments})
        except NotImplementedError as _error:
            _reason = _reason_of(_error)
        return _hand_back(_reason, ({values}), _more, _unknown)
    return call
"""
_NOT_GIVEN = object()


class _Thread(threading.local):
    # An original may pass its call on to other replaced functions, which need not warn again.
    is_in_original = False


_THREAD = _Thread()


def parameters_of(function: Any) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a compiled function need not have a signature
        return []


def positional_names(function: Any) -> list[str]:
    return _positional(parameters_of(function))


def lacked_keywords(original: Any, ours: Any) -> list[str]:
    """The original's parameters that make a call go back to it."""
    mine = parameters_of(ours)
    if any(one.kind == one.VAR_KEYWORD for one in mine):
        return []
    return [one.name for one in _named(parameters_of(original)) if one.name not in [one.name for one in mine]]


def reasons_that_apply(original: Any, left: tuple[Reason, ...]) -> tuple[Reason, ...]:
    """Only some forks have a given argument."""
    names = [one.name for one in parameters_of(original)]
    return tuple(reason for reason in left if not isinstance(reason, CallsWith) or reason.argument in names)


def chooser(title: str, original: Any, ours: Any, left: tuple[Reason, ...]) -> Any:
    from torch.compiler import assume_constant_result, is_compiling

    mine, theirs = parameters_of(ours), positional_names(original)
    # An argument that is left out means what the original says, which a new release or a fork may change.
    defaults = {one.name: one.default for one in (*mine, *parameters_of(original)) if one.default is not one.empty}
    named = [one.replace(default=defaults.get(one.name, one.empty)) for one in _named(mine)]
    names = tuple(one.name for one in named)
    # Up to here, a position means the same to both. Later arguments reach ours by the original's names for them.
    agreed = next(
        (i for i, (one, other) in enumerate(zip(_positional(mine), theirs, strict=False)) if one != other),
        len(_positional(mine)),
    )
    later_names = tuple(theirs[agreed:])
    takes_any_position = agreed == len(_positional(mine)) and any(one.kind == one.VAR_POSITIONAL for one in mine)
    takes_any_keyword = any(one.kind == one.VAR_KEYWORD for one in mine)
    warned: set[str] = set()
    verdicts: dict[int, bool] = {}

    # torch.compile runs these two as it traces, and keeps them out of the graph.
    @assume_constant_result
    def warn(reason: str) -> None:
        kind = reason.partition(", got")[0]
        if kind not in warned and not _THREAD.is_in_original:
            warned.add(kind)
            warnings.warn(f"dropin hands this call of {title} to the original: {reason}", stacklevel=1)

    @assume_constant_result
    def holds(number: int) -> bool:
        if number not in verdicts:
            verdicts[number] = left[number]() is not None
        return verdicts[number]

    def as_given(values: tuple, more: tuple, unknown: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        leading = 0
        while leading < agreed and values[leading] is not _NOT_GIVEN:
            leading += 1
        rest = zip(names[leading:], values[leading:], strict=True)
        return (*values[:leading], *more), {**{name: x for name, x in rest if x is not _NOT_GIVEN}, **unknown}

    def leave(values: tuple, more: tuple, unknown: dict[str, Any]) -> Any:
        args, kwargs = as_given(values, more, unknown)
        return original(*args, **kwargs)

    def with_care(values: tuple, more: tuple, unknown: dict[str, Any]) -> Any:
        args, kwargs = as_given(values, more, unknown)
        if more and not takes_any_position:
            # The original may also take these, or else will say what is wrong with them.
            if len(more) > len(later_names) or any(name in kwargs for name in later_names[: len(more)]):
                return hand_back(f"ours takes {agreed} arguments by position, got {len(args)}", values, more, unknown)
            args, kwargs = args[:agreed], {**dict(zip(later_names, more, strict=False)), **kwargs}
        lacked = [name for name in kwargs if name not in names and not takes_any_keyword]
        if lacked:
            return hand_back(f"ours takes no {', '.join(lacked)}", values, more, unknown)
        omitted = [name for name in names[min(len(args), agreed) :] if name not in kwargs]
        if needed := [name for name in omitted if name not in defaults]:
            return hand_back(f"ours needs {', '.join(needed)}", values, more, unknown)
        try:
            return ours(*args, **kwargs, **{name: defaults[name] for name in omitted})
        except NotImplementedError as error:
            reason = _reason_of(error)
        return hand_back(reason, values, more, unknown)

    def hand_back(reason: str, values: tuple, more: tuple, unknown: dict[str, Any]) -> Any:
        args, kwargs = as_given(values, more, unknown)
        warn(reason)
        if is_compiling() or _THREAD.is_in_original:
            return original(*args, **kwargs)
        _THREAD.is_in_original = True
        try:
            return original(*args, **kwargs)
        finally:
            _THREAD.is_in_original = False

    scope: dict[str, Any] = {}
    exec(_source(named, agreed, left), globals(), scope)
    narrower = tuple(getattr(reason, "narrower", None) for reason in left)
    return scope["make"](ours, tuple(one.default for one in named), holds, narrower, leave, with_care, hand_back)


def _condition(number: int, reason: Reason, named: list[Parameter]) -> str:
    holds = f"_holds({number})"
    if not isinstance(reason, CallsWith):
        return holds
    narrower = f" and _narrower[{number}]({named[0].name})" if reason.narrower else ""
    return f"({reason.argument} is not _NOT_GIVEN and {reason.argument} is not None and {holds}{narrower})"


def _source(named: list[Parameter], agreed: int, left: tuple[Reason, ...]) -> str:
    parameters = [f"{one.name}=_NOT_GIVEN" for one in named]
    missing = [f"{one.name} is _NOT_GIVEN" for one in named if one.default is one.empty]
    arguments = [
        (f"{one.name}=" if one.kind == one.KEYWORD_ONLY else "")
        + (one.name if one.default is one.empty else f"_defaults[{i}] if {one.name} is _NOT_GIVEN else {one.name}")
        for i, one in enumerate(named)
    ]
    return _SOURCE.format(
        parameters=", ".join([*parameters[:agreed], "*_more", *parameters[agreed:], "**_unknown"]),
        is_left=" or ".join(_condition(number, reason, named) for number, reason in enumerate(left)) or "False",
        is_unusual=" or ".join(["_more", "_unknown", *missing]),
        values="".join(f"{one.name}, " for one in named),
        arguments=", ".join(arguments),
    )


def _reason_of(error: Exception) -> str:
    """From `args`, which torch.compile can trace."""
    return f"{error.args[0]}" if error.args else "ours does not implement it"


def _named(parameters: list[Parameter]) -> list[Parameter]:
    return [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]


def _positional(parameters: list[Parameter]) -> list[str]:
    return [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]

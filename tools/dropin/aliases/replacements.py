"""The function that takes an installed original's place, and hands back the calls that ours cannot take."""

import inspect
import threading
import warnings
from collections.abc import Callable
from functools import WRAPPER_ASSIGNMENTS
from types import FunctionType
from typing import Any, NamedTuple

from .alias import Reason


class Replacement(NamedTuple):
    original: Callable[..., Any]
    ours: Callable[..., Any]
    left: Reason | None
    # What `ours` was made from. Modules that share an original and a recipe share its replacement.
    recipe: object


_REPLACEMENTS: dict[Callable[..., Any], Replacement] = {}


class _Thread(threading.local):
    # An original may pass its call on to other replaced functions, which need not warn again.
    is_in_original = False


_THREAD = _Thread()


def replacement_of(function: Any) -> Replacement | None:
    return _REPLACEMENTS.get(function) if isinstance(function, FunctionType) else None


def replace(
    path: str, name: str, original: Any, ours: Any, left: Reason | None = None, recipe: object = None
) -> Callable[..., Any]:
    for function, made in _REPLACEMENTS.items():
        if made.original is original and recipe is not None and made.recipe == recipe:
            return function
    function = _chooser(f"{path}.{name}", original, ours, left)
    # torch.compile counts its recompilations by code object.
    function.__code__ = function.__code__.replace(co_name=name)
    for attribute in dir(original):
        if attribute in WRAPPER_ASSIGNMENTS or not attribute.startswith("_"):
            setattr(function, attribute, getattr(original, attribute))
    function.__module__, function.__name__, function.__qualname__, function.__wrapped__ = path, name, name, original
    _REPLACEMENTS[function] = Replacement(original, ours, left, recipe)
    return function


def parameters_of(function: Any) -> tuple[list[str], list[str] | None]:
    """The names that a function takes by position, and by keyword. None stands for any keyword."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a compiled function need not have a signature
        return [], None
    positional = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    if any(one.kind == one.VAR_KEYWORD for one in parameters):
        return positional, None
    return positional, [one.name for one in parameters if one.kind != one.VAR_POSITIONAL]


def agreed_positions(original: Any, ours: Any) -> int:
    """How many leading arguments have the same name in both. Later ones are passed to ours by the original's names."""
    theirs, _ = parameters_of(original)
    mine, _ = parameters_of(ours)
    for position, (their_name, my_name) in enumerate(zip(theirs, mine, strict=False)):
        if their_name != my_name:
            return position
    takes_more = any(one.kind == one.VAR_POSITIONAL for one in inspect.signature(ours).parameters.values())
    return 1 << 30 if takes_more else len(mine)


def _chooser(title: str, original: Any, ours: Any, left: Reason | None) -> Any:
    from torch.compiler import assume_constant_result, is_compiling

    agreed = agreed_positions(original, ours)
    later_names = tuple(parameters_of(original)[0][agreed:])
    known = parameters_of(ours)[1]
    keywords = None if known is None else frozenset(known)
    warned: set[str] = set()
    verdict: list[bool] = []

    # torch.compile runs these two as it traces, and keeps them out of the graph.
    @assume_constant_result
    def warn(reason: str) -> None:
        kind = reason.partition(", got")[0]
        if kind not in warned and not _THREAD.is_in_original:
            warned.add(kind)
            warnings.warn(f"dropin hands this call of {title} to the original: {reason}", stacklevel=4)

    @assume_constant_result
    def is_left() -> bool:
        if not verdict:
            verdict.append(left is not None and left() is not None)
        return verdict[0]

    def unknown_keyword(kwargs: dict[str, Any]) -> str | None:
        unknown = [] if keywords is None else [name for name in kwargs if name not in keywords]
        return f"ours takes no {', '.join(unknown)}" if unknown else None

    def call_with_care(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For positions that differ, and for torch.compile, which cannot catch a call that fails to bind."""
        if len(args) > agreed + len(later_names) or any(name in kwargs for name in later_names[: len(args[agreed:])]):
            return hand_back(f"ours takes {agreed} arguments by position, got {len(args)}", args, kwargs)
        named = {**dict(zip(later_names, args[agreed:], strict=False)), **kwargs}
        reason = unknown_keyword(named)
        if reason is None:
            try:
                return ours(*args[:agreed], **named)
            except NotImplementedError as error:
                reason = _message(error, is_compiling())
        return hand_back(reason, args, kwargs)

    def hand_back(reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        warn(reason)
        if is_compiling() or _THREAD.is_in_original:
            return original(*args, **kwargs)
        _THREAD.is_in_original = True
        try:
            return original(*args, **kwargs)
        finally:
            _THREAD.is_in_original = False

    def call(*args: Any, **kwargs: Any) -> Any:
        if left is not None and is_left():
            return original(*args, **kwargs)
        if len(args) > agreed or is_compiling():
            return call_with_care(args, kwargs)
        try:
            return ours(*args, **kwargs)
        except NotImplementedError as error:
            reason = str(error)
        except TypeError:
            if not (reason := unknown_keyword(kwargs) or ""):
                raise
        return hand_back(reason, args, kwargs)

    return call


def _message(error: Exception, is_traced: bool) -> str:
    return error.args[0] if is_traced and error.args else str(error)

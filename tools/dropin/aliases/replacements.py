"""The functions that have taken installed originals' places, and look like them."""

from collections.abc import Callable
from functools import WRAPPER_ASSIGNMENTS
from types import FunctionType
from typing import Any, NamedTuple

from .alias import Reason
from .handing_back import chooser, reasons_that_apply


class Replacement(NamedTuple):
    original: Callable[..., Any]
    ours: Callable[..., Any]
    left: tuple[Reason, ...]
    # What `ours` was made from. Modules that share an original and a recipe share its replacement.
    recipe: object


_REPLACEMENTS: dict[Callable[..., Any], Replacement] = {}


def replacement_of(function: Any) -> Replacement | None:
    return _REPLACEMENTS.get(function) if isinstance(function, FunctionType) else None


def replace(
    path: str, name: str, original: Any, ours: Any, left: tuple[Reason, ...] = (), recipe: object = None
) -> Callable[..., Any]:
    for function, made in _REPLACEMENTS.items():
        if made.original is original and recipe is not None and made.recipe == recipe:
            return function
    left = reasons_that_apply(original, left)
    function = chooser(f"{path}.{name}", original, ours, left)
    function.__code__ = function.__code__.replace(co_name=name)
    for attribute in dir(original):
        if attribute in WRAPPER_ASSIGNMENTS or not attribute.startswith("_"):
            setattr(function, attribute, getattr(original, attribute))
    function.__module__, function.__name__, function.__qualname__, function.__wrapped__ = path, name, name, original
    _REPLACEMENTS[function] = Replacement(original, ours, left, recipe)
    return function

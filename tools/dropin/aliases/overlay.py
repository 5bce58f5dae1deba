"""Putting a kernel's functions into a module."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from ..cached import load
from ..requirements import RequirementError
from .alias import Alias
from .replacements import replace, replacement_of

# For each installed module that was changed, the names that it lacked.
ABSENT: dict[str, list[str]] = {}


def fill_stand_in(module: ModuleType, path: str, aliases: Mapping[str, Alias]) -> None:
    alias = aliases[path]
    if isinstance(alias.stand_in, str):
        # The module itself, so that patching one of its functions reaches the others.
        sys.modules[path] = getattr(load(alias.kernel), alias.stand_in)
    else:
        _overlay(module, path, aliases, load(alias.kernel))


def change_installed(module: ModuleType, path: str, aliases: Mapping[str, Alias], importers: Iterable[str]) -> None:
    """`importers` names the modules that may already have run `from path import function`."""
    try:
        kernel = load(aliases[path].kernel)
    except RequirementError as error:
        warnings.warn(f"dropin leaves {path} as it is: {error}", stacklevel=1)
        return
    ABSENT[path] = [name for name in (*aliases[path].names, *aliases[path].overrides) if not hasattr(module, name)]
    if replaced := _overlay(module, path, aliases, kernel):
        _rebind(replaced, importers)


def _overlay(module: ModuleType, path: str, aliases: Mapping[str, Alias], kernel: ModuleType) -> dict[str, Any]:
    """Returns, by name, each original with what took its place."""
    alias, replaced = aliases[path], {}
    for name in (*alias.names, *alias.overrides):
        original = _current(module, path, name, aliases)
        if name in alias.overrides:
            new = alias.overrides[name](kernel, original)
        else:
            new = _function(kernel, alias, path, name, original)
        setattr(module, name, new)
        if callable(original) and new is not original:
            replaced[name] = (original, new)
    for name in kernel.__all__ if alias.whole else alias.defaults:
        vars(module).setdefault(name, getattr(kernel, name))
    if alias.hook:
        alias.hook(module)
    return replaced


def _current(module: ModuleType, path: str, name: str, aliases: Mapping[str, Alias]) -> Any:
    # The first import of a submodule would replace the function of the same name.
    if f"{path}.{name}" in aliases:
        return getattr(import_module(f"{path}.{name}"), name)
    return getattr(module, name, None)


def _function(kernel: ModuleType, alias: Alias, path: str, name: str, original: Any) -> Any:
    adapter, left = alias.adapters.get(name), alias.left.get(name, ())
    recipe = (kernel, name, adapter, left)
    if earlier := replacement_of(original):  # re-exported from another aliased module
        if earlier.recipe == recipe:
            return original
        original = earlier.original
    if not callable(original) or original is vars(kernel).get(name):  # the latter, re-exported from a stand-in
        original = None
    ours = adapter(kernel, original) if adapter else getattr(kernel, name)
    if original is None:
        return ours
    return replace(path, name, alias.guards[name](original) if name in alias.guards else original, ours, left, recipe)


def _rebind(replaced: dict[str, Any], importers: Iterable[str]) -> None:
    by_identity = {id(original): new for original, new in replaced.values()}
    # One placeholder may stand for several functions.
    by_name = {(name, id(original)): new for name, (original, new) in replaced.items()}
    for path in importers:
        module = sys.modules.get(path)
        if not issubclass(type(module), ModuleType) or path.partition(".")[0] == "dropin":
            continue
        # Any ordinary look at a lazy module would import it.
        names = object.__getattribute__(module, "__dict__")
        for name, value in list(names.items()):
            # Where a re-exported function is defined, its neighbours use it in ways of their own.
            if id(value) in by_identity and getattr(value, "__module__", None) != path:
                names[name] = by_name.get((name, id(value)), by_identity[id(value)])

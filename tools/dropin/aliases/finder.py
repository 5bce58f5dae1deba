"""The import hook that gives each aliased module to `overlay`."""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import overlay
from .alias import Alias


class Finder(MetaPathFinder):
    def __init__(self, packages: Iterable[str]) -> None:
        self.aliases: dict[str, Alias] = {}
        self.packages = frozenset(packages)

    def add(self, aliases: Mapping[str, Alias]) -> None:
        added = aliases.keys() - self.aliases.keys()
        self.aliases.update(aliases)
        if aliases and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        # Only the frameworks' own: a program that took an original beforehand may mean to compare with it.
        importers = [name for name in list(sys.modules) if name.partition(".")[0] in self.packages]
        # Children first, as in an import, since a package re-exports what they define.
        for path in sorted(added & sys.modules.keys(), reverse=True):
            if sys.modules[path] is not None:
                overlay.change_installed(sys.modules[path], path, self.aliases, importers)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.aliases and not self.stands_in_for(name):
            return None
        spec = self._installed(name, path, target)
        if spec is not None and name not in self.aliases:
            return spec
        if spec is not None and spec.loader is not None:
            spec.loader = _Overlaid(self, spec.loader)
            return spec
        if not self.stands_in_for(name):
            return spec
        # Any alias may be a package, since a later `install` can add modules under it.
        stand_in = ModuleSpec(name, StandIn(self), is_package=True)
        if spec is not None and spec.submodule_search_locations is not None:
            stand_in.submodule_search_locations = spec.submodule_search_locations
        return stand_in

    def stands_in_for(self, name: str) -> bool:
        prefix = f"{name}."
        return any(
            alias.stand_in and f"{path}.".startswith(prefix) and not any(map(self._installed, alias.would_mislead))
            for path, alias in self.aliases.items()
        )

    def _installed(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        return next(filter(None, found), None)


class StandIn(Loader):
    """For a module that is not installed."""

    def __init__(self, finder: Finder) -> None:
        self.finder = finder

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__

        def import_child(name: str) -> ModuleType:
            """An upstream's package imports its modules, so its users reach them as attributes."""
            for child, alias in self.finder.aliases.items():
                if alias.re_exported and name in alias.names and child.rpartition(".")[0] == path:
                    return getattr(import_module(child), name)
            if not self.finder.stands_in_for(f"{path}.{name}"):
                raise AttributeError(f"module {path!r}, a stand-in made by dropin.install(), has no attribute {name!r}")
            return import_module(f"{path}.{name}")

        vars(module)["__getattr__"] = import_child
        if path in self.finder.aliases:
            overlay.fill_stand_in(module, path, self.finder.aliases)


class _Overlaid(Loader):
    """Runs an installed module, then replaces its functions. The module's own calls then reach ours too."""

    def __init__(self, finder: Finder, original: Loader) -> None:
        self.finder = finder
        self.original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.original.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        path, blank, imported = module.__name__, dict(vars(module)), set(sys.modules)
        try:
            self.original.exec_module(module)
        except Exception as error:  # a binary for another torch fails in many ways
            if not self.finder.aliases[path].whole:
                raise
            warnings.warn(f"dropin stands in for all of {path}, which failed to load: {error!r}", stacklevel=1)
            vars(module).clear()
            vars(module).update(blank)
            vars(module).setdefault("__path__", [])
            StandIn(self.finder).exec_module(module)
        else:
            # In a circular import, these may have taken a function before it was replaced.
            overlay.change_installed(module, path, self.finder.aliases, importers=sys.modules.keys() - imported)

"""Making the upstreams' import paths lead to these kernels."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .cached import load
from .upstreams import ALIASES

_TRANSFORMERS = "transformers"


def install(*names: str) -> None:
    """Give the upstreams' modules these kernels' functions, whether or not the upstreams are installed.

    Args:
        names: kernels, such as "flash-mla", or import paths, such as "flashinfer". With none, all of them.
            "transformers", which counts only when named, makes `from_pretrained` keep NVFP4 checkpoints in 4 bits.

    Call it before those modules are imported. Later it still changes them, but not what was imported from them.
    """
    paths = {path for name in names if name != _TRANSFORMERS for path in _paths_of(name)} if names else set(ALIASES)
    if _TRANSFORMERS in names:
        from .adapters.transformers.nvfp4.registration import register

        register()
    added = paths - _FINDER.paths
    _FINDER.paths |= added
    if paths and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    for path in sorted(added & sys.modules.keys()):
        _overlay(sys.modules[path], path)


def _paths_of(name: str) -> list[str]:
    paths = [path for path, alias in ALIASES.items() if name == alias.kernel or f"{path}.".startswith(f"{name}.")]
    if not paths:
        known = sorted({name for path, alias in ALIASES.items() for name in (alias.kernel, path.partition(".")[0])})
        raise ValueError(f"names must be among {', '.join(known)}, their modules, or {_TRANSFORMERS}, got {name!r}")
    return paths


def _overlay(module: ModuleType, path: str) -> None:
    alias = ALIASES[path]
    kernel = load(alias.kernel)
    for name in kernel.__all__ if alias.names is None else alias.names:
        # The first import of a submodule would replace the function of the same name.
        if f"{path}.{name}" in _FINDER.paths:
            import_module(f"{path}.{name}")
        setattr(module, name, getattr(kernel, name))
    for name in alias.defaults:
        vars(module).setdefault(name, getattr(kernel, name))


def _import_child(path: str, name: str) -> ModuleType:
    """An upstream's package imports its modules, so its users reach them as attributes."""
    child = f"{path}.{name}"
    if not any(f"{other}.".startswith(f"{child}.") for other in _FINDER.paths):
        raise AttributeError(f"module {path!r}, a stand-in made by dropin.install(), has no attribute {name!r}")
    return import_module(child)


class _StandIn(Loader):
    """For a module that is not installed."""

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__
        vars(module)["__getattr__"] = partial(_import_child, path)
        if path not in _FINDER.paths:
            return
        alias = ALIASES[path]
        if alias.stand_in:
            # The module itself, so that patching one of its functions reaches the others.
            sys.modules[path] = getattr(load(alias.kernel), alias.stand_in)
        else:
            _overlay(module, path)


class _Overlaid(Loader):
    """Runs an installed module, then replaces its functions. The module's own calls then reach ours too."""

    def __init__(self, original: Loader) -> None:
        self.original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.original.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self.original.exec_module(module)
        _overlay(module, module.__name__)


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.paths: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_parent = any(other.startswith(f"{name}.") for other in self.paths)
        if not is_parent and name not in self.paths:
            return None
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, found), None)
        if spec is not None and name not in self.paths:
            return spec
        if spec is not None and spec.loader is not None and ALIASES[name].names is not None:
            spec.loader = _Overlaid(spec.loader)
            return spec
        # Any alias may be a package, since a later `install` can add modules under it.
        stand_in = ModuleSpec(name, _StandIn(), is_package=True)
        if spec is not None and spec.submodule_search_locations is not None:
            stand_in.submodule_search_locations = spec.submodule_search_locations
        return stand_in


_FINDER = _Finder()

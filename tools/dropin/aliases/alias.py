"""An entry in an upstream's table. The package's docstring has an example."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

# From the kernel and the original, or None, to what takes the original's place.
Maker = Callable[[ModuleType, Any], Any]
# The reason to leave every call to the original, or None.
Reason = Callable[[], str | None]


@dataclass(frozen=True)
class CallsWith:
    """A reason that holds only for the calls that give this argument, and whose first argument passes `narrower`."""

    argument: str
    reason: Reason
    narrower: Callable[[Any], bool] | None = None

    def __call__(self) -> str | None:
        return self.reason()


class Alias(NamedTuple):
    kernel: str
    names: tuple[str, ...] = ()
    # Only added if the module lacks them, since the framework, and the calls that we hand back, rely on its own.
    defaults: tuple[str, ...] = ()
    adapters: Mapping[str, Maker] = {}
    left: Mapping[str, tuple[Reason, ...]] = {}
    # What a call that goes to the original passes through: `(original) -> function`.
    guards: Mapping[str, Callable[[Any], Any]] = {}
    overrides: Mapping[str, Maker] = {}
    hook: Callable[[ModuleType], None] | None = None
    # Whether a module that is not installed is made up, with its parents. A string names the kernel's submodule that
    # then is the whole module.
    stand_in: bool | str = False
    # Packages beside which it is never made up.
    would_mislead: tuple[str, ...] = ()
    # A parent that is made up has these names too.
    re_exported: bool = False
    # Each release has only some of the names, so `dropin doctor` misses none.
    varies: bool = False
    # The kernel can be the whole module: all its exports are defaults, and it stands in if the original fails to load.
    whole: bool = False
    # The path that later releases have instead, so that `dropin doctor` misses this one only if both are absent.
    moved_to: str | None = None


def imported_later(module: str, name: str) -> Callable[..., Any]:
    """A function in `dropin.adapters`, whose modules import torch and their framework."""
    return lambda *args: getattr(import_module(f"dropin.adapters.{module}"), name)(*args)


def cuda_major() -> int:
    """The first digit of the current NVIDIA GPU's capability, or 0. It starts CUDA."""
    import torch

    return torch.cuda.get_device_capability()[0] if torch.version.cuda and torch.cuda.is_available() else 0

"""The servers' entry points. Each server runs its own in every process that it starts."""

import os
import sys
from importlib.util import find_spec

from .aliases import ALIASES, install_paths, paths_of

SWITCH = "DROPIN_KERNELS"


def for_sglang() -> None:
    # SGLang imports these two only to call them. It takes any other package's presence as a promise of all of it.
    _install_if_asked(made_up=("flash_mla", "vsa"))


def for_vllm() -> None:
    _install_if_asked(made_up=())


def chosen_paths() -> list[str]:
    """What the switch asks for: nothing, everything, or a list of `install`'s kernels and import paths."""
    value = os.environ.get(SWITCH, "").strip()
    if value.lower() in ("", "0", "false", "off"):
        return []
    if value.lower() in ("1", "true", "on", "all"):
        return list(ALIASES)
    wanted = f"{SWITCH} must be 0, 1, or names between commas"
    return [path for name in value.replace(",", " ").split() for path in paths_of(name, wanted)]


def is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None


def _install_if_asked(made_up: tuple[str, ...]) -> None:
    packages = {path: path.partition(".")[0] for path in chosen_paths()}
    if paths := [path for path, package in packages.items() if package in made_up or is_installed(package)]:
        install_paths(paths)

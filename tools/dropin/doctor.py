"""`dropin doctor`: what would run in this environment, and what each installed framework would get."""

import os
import platform
import warnings
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import distributions, entry_points, packages_distributions, version
from pathlib import Path
from textwrap import shorten
from types import ModuleType
from typing import Any

import torch

from .aliases import ALIASES, PACKAGES, install_paths, overlay
from .aliases.alias import Alias, CallsWith
from .aliases.handing_back import lacked_keywords
from .aliases.replacements import replacement_of
from .cached import load
from .plugins import SWITCH, chosen_paths, is_installed
from .project import kernel_names
from .requirements import RequirementError

_LIBRARIES = ("dropin-kernels", "torch", "triton", "kernels", "transformers", "diffusers")
_GROUPS = ("sglang.srt.plugins", "sglang.multimodal_gen.plugins", "vllm.general_plugins")


def doctor() -> None:
    for line in _report():
        print(line, flush=True)


def _report() -> Iterator[str]:
    found = {name: one.version for name in _LIBRARIES for one in list(distributions(name=name))[:1]}
    yield f"Python {platform.python_version()}, {', '.join(f'{name} {number}' for name, number in found.items())}"
    yield f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}"
    yield f"Plugins: {_plugins()}"
    yield ""
    try:
        for name in kernel_names():
            yield f"{name}: {_paths(load(name))}"
    except RequirementError as error:
        yield f"The kernels cannot run, so every framework is left as it is: {error}"
        return

    installed = [package for package in PACKAGES if is_installed(package)]
    chosen = _reported_paths()
    # As in SGLang's workers, since its wrapper of FlashMLA cannot be imported without one.
    install_paths(path for path in chosen if path.partition(".")[0] in (*installed, "flash_mla"))
    owners = packages_distributions()
    for package in installed:
        yield ""
        yield f"{package}: {', '.join(f'{owner} {version(owner)}' for owner in owners.get(package, ())) or 'found'}"
        for path in (path for path in ALIASES if path.partition(".")[0] == package):
            yield from _module_report(path, ALIASES[path]) if path in chosen else [f"  {path}: not in {SWITCH}"]
    yield ""
    yield f"Not installed: {', '.join(package for package in PACKAGES if package not in installed) or 'none'}"


def _reported_paths() -> list[str]:
    """With the switch off or wrong, all that it could turn on."""
    try:
        return chosen_paths() or list(ALIASES)
    except ValueError:
        return list(ALIASES)


def _plugins() -> str:
    declared = {group for group in _GROUPS for point in entry_points(group=group) if point.module == "dropin.plugins"}
    if len(declared) < len(_GROUPS):
        return "NOT DECLARED, since this version of the package was not installed by pip"
    try:
        return f"on ({SWITCH}={os.environ[SWITCH]})" if chosen_paths() else f"off; set {SWITCH}=1"
    except ValueError as error:
        return f"WRONG: {error}"


def _paths(kernel: ModuleType) -> str:
    """The fastest path that this machine has. `explain` tells whether one call takes it."""
    runtime, folder = kernel._runtime, Path(str(kernel.__file__)).parent
    if not (runtime.INTERPRETED or torch.cuda.is_available()):
        return "no path, with no GPU and TRITON_INTERPRET unset"
    device = runtime.device.describe_device(torch.device("cpu" if runtime.INTERPRETED else "cuda:0"))
    # Blackwell's path is opt-in for each call, so it is not counted on.
    faster = [path for path in ("hopper", "ampere") if any(folder.glob(f"*/{path}/plan.py"))]
    if not faster:
        return "portable, its only path"
    try:
        reasons = {path: runtime.paths.unavailable(path, device) for path in faster}
    except ValueError as error:
        return f"no path: {error}"
    declined = "".join(f"; not {path}, as {reason}" for path, reason in reasons.items())
    return next((path for path, reason in reasons.items() if reason is None), f"portable{declined}")


def _module_report(path: str, alias: Alias) -> Iterator[str]:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "dropin ")
            module = import_module(path)
    except Exception as error:  # a framework may need a GPU, or packages that are absent, and fails in its own way
        if isinstance(error, ModuleNotFoundError) and f"{path}.".startswith(f"{error.name}."):
            yield from _absence(path, alias)
        else:
            yield f"  {path}: CANNOT BE IMPORTED: {type(error).__name__}: {shorten(str(error), 160)}"
        return
    yield from (f"  {warning.message}" for warning in caught if str(warning.message).startswith("dropin "))
    if path not in overlay.ABSENT:
        yield from [f"  {path}: ours, whole"] if alias.whole else _absence(path, alias)
        return
    yield f"  {path}"
    for name in (*alias.names, *alias.overrides):
        if name in overlay.ABSENT[path]:
            # Forks of a library that we can replace whole each have some of its functions.
            is_expected = alias.whole or alias.varies
            yield f"    {name}: {'added' if is_expected else 'MISSED, since the module has no such name'}"
        else:
            yield f"    {name}: {'overridden' if name in alias.overrides else _fate(getattr(module, name))}"
    if alias.hook:
        yield "    hooked"


def _absence(path: str, alias: Alias) -> Iterator[str]:
    if alias.moved_to is None and not any(other.moved_to == path and _exists(old) for old, other in ALIASES.items()):
        yield f"  {path}: MISSED, since there is no such module"


def _exists(path: str) -> bool:
    try:
        import_module(path)
    except ImportError:
        return False
    return path in overlay.ABSENT


def _fate(function: Any) -> str:
    made = replacement_of(function)
    if made is None:
        return "ours"
    fate = "replaced"
    for left in made.left:
        if reason := left():
            if not isinstance(left, CallsWith):
                return f"left, as {reason}"
            fate = f"left with {left.argument}, as {reason}; otherwise replaced"
    lacked = lacked_keywords(made.original, made.ours)
    return f"{fate}, but HANDED BACK with {', '.join(lacked)}" if lacked else fate

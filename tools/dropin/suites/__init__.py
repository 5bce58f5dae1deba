"""One package per kernel, with its cases for `dropin check` (checks.py) and `dropin bench` (benchmarks.py)."""

import re
import sys
from importlib import import_module
from typing import Any

from ..project import kernel_names, python_name


def select(module: str, pattern: re.Pattern[str], *arguments: object) -> dict[str, Any]:
    return matching(pattern, kernel_cases(module, *arguments))


def kernel_cases(module: str, *arguments: object) -> dict[str, Any]:
    """What each kernel's `module.cases(*arguments)` returns, by "kernel/case" name."""
    return {
        f"{kernel}/{name}": case
        for kernel in kernel_names()
        for name, case in import_module(f"{__name__}.{python_name(kernel)}.{module}").cases(*arguments).items()
    }


def matching(pattern: re.Pattern[str], cases: dict[str, Any]) -> dict[str, Any]:
    selected = {name: case for name, case in cases.items() if pattern.search(name)}
    if not selected:
        sys.exit("\n  ".join([f"no case matches {pattern.pattern!r}; there are:", *cases]))
    return selected

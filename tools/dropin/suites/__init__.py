"""One package per kernel, with its cases for `dropin check` (checks.py) and `dropin bench` (benchmarks.py)."""

from importlib import import_module
from types import ModuleType

from ..project import python_name


def suite_module(kernel_name: str, module: str) -> ModuleType:
    return import_module(f"{__name__}.{python_name(kernel_name)}.{module}")

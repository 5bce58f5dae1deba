"""Loading layers that another build of this kernel pickled.

A pickle names its class's module, and the loader names that after the build: `_nvfp4_cuda_d5841d69439f.modules`.
"""

import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_BUILD = re.compile(r"_nvfp4_[a-z]+_[0-9a-f]+(\.modules|\.moe(\.module)?|\.sharing(\.\w+)?)?")


class _OtherBuilds:
    """Stands last among Python's finders, so a build that is loaded keeps its own class."""

    def __init__(self) -> None:
        self.classes: dict[str, type] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _BUILD.fullmatch(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.classes)


_FINDER = _OtherBuilds()


def accept_other_builds(*classes: type) -> None:
    _FINDER.classes |= {each.__name__: each for each in classes}
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)

"""The versions that are checked on use. pip is not told of torch's, since it would replace a GPU build to comply."""

from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

from packaging.specifiers import SpecifierSet
from packaging.version import Version

_OLDEST = {"torch": (2, 10), "triton": (3, 6)}
_OLDEST_FRAMEWORKS = {"transformers": "5.27.1", "diffusers": "0.43"}
_KERNELS_FOR_RELEASES = ">=0.19.3,<0.20"


class RequirementError(ImportError):
    """The message is one line, and says what to install."""


def require_torch_and_triton() -> None:
    """This imports Triton, which reads TRITON_INTERPRET then."""
    if not find_spec("triton"):
        raise RequirementError(
            "Triton is not installed. A GPU build of torch brings its own; "
            "beside a CPU build, run: pip install 'triton>=3.6,<3.10'"
        )
    for package, (major, minor) in _OLDEST.items():
        found = import_module(package).__version__
        # By release alone, since vendors ship builds such as 2.10.0a0.
        if Version(found).release < (major, minor):
            raise RequirementError(f"the kernels need {package} {major}.{minor} or later, but {found} is installed")


def require_framework(name: str) -> None:
    """An older one has other hooks, and the same call may compute something else in it."""
    found = import_module(name).__version__ if find_spec(name) else None
    oldest = _OLDEST_FRAMEWORKS[name]
    if found is None or Version(found).release < Version(oldest).release:
        raise RequirementError(
            f"dropin needs {name} {oldest} or later, but {found or 'none'} is installed; "
            f"run: pip install '{name}>={oldest}' accelerate"
        )


def require_manifest_parser() -> None:
    """Not a dependency, since SGLang holds `kernels` lower."""
    found = version("kernels")
    if not SpecifierSet(_KERNELS_FOR_RELEASES).contains(found, prereleases=True):
        raise RequirementError(
            f"building for release and publishing need kernels{_KERNELS_FOR_RELEASES}, but {found} is "
            "installed; install the extra `release` in an environment of its own, or use `make build`"
        )

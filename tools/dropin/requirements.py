"""What the kernels need of torch and Triton. pip is not told, since it would replace a user's GPU build to comply."""

from importlib import import_module
from importlib.util import find_spec

from packaging.version import Version

_OLDEST = {"torch": (2, 10), "triton": (3, 6)}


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

"""Makes the Makefile's environment: `python tools/make_venv.py FOLDER [PIN...]`.

With no pins, it borrows the torch of the Python that runs it, if there is one. It never changes that Python's packages.
With `--requirement FILE` in place of pins, it makes the environment of a framework's tests.
"""

import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

# A GPU build of torch pins its own Triton; a CPU build gets the newest that the Gluon path supports.
TRITON = "triton>=3.6,<3.10"
DEFAULT_PINS = ["torch==2.13.0", TRITON]
# pip writes no script for a package that is borrowed, and the Makefile runs these.
SCRIPTS = ["mypy", "pytest", "ruff"]


def make_venv(folder: Path, pins: list[str]) -> None:
    folder = folder.resolve()
    # An active environment is only brought up to date: it would otherwise borrow from itself.
    if folder != Path(sys.prefix).resolve():
        venv.create(folder, symlinks=True, with_pip=True)
        link = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}), "borrowed.pth")
        if pins:
            link.unlink(missing_ok=True)
        elif find_spec("torch") and not _has(folder, "torch"):
            _install(folder, *SCRIPTS)
            # `--system-site-packages` would miss a torch that is itself in a virtual environment.
            sites = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
            link.write_text("".join(f"import site; site.addsitedir({path!a})\n" for path in sites))
    _install(folder, *(pins or ([] if _has(folder, "torch") else DEFAULT_PINS)), "--editable", ".[test,lint]")
    if not _has(folder, "triton"):
        _install(folder, TRITON)


def make_framework_venv(folder: Path, requirements: str) -> None:
    """Only this package gets its dependencies: a server's own are many gigabytes, so the file names those needed."""
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    _install(folder, "--constraint", requirements, *DEFAULT_PINS, "pytest", "--editable", ".")
    _install(folder, "--no-deps", "--requirement", requirements)


def _has(folder: Path, module: str) -> bool:
    script = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return subprocess.call([folder / "bin/python", "-c", script]) == 0


def _install(folder: Path, *arguments: str) -> None:
    print("pip install", *arguments, flush=True)
    if status := subprocess.call([folder / "bin/python", "-m", "pip", "install", *arguments]):
        sys.exit(status)


if __name__ == "__main__":
    if sys.argv[2:3] == ["--requirement"]:
        make_framework_venv(Path(sys.argv[1]), sys.argv[3])
    else:
        make_venv(Path(sys.argv[1]), sys.argv[2:])

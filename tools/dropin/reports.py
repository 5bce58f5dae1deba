"""What every report of `dropin bench` starts with, and how it is saved."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from .files import require_writable, write_whole
from .loading import choose_device
from .paths import name_card


def require_outputs(json_path: Path | None, chart_path: Path | None) -> None:
    """Before the long run. matplotlib is optional, and so is imported only for a chart."""
    if json_path:
        require_writable("--json", json_path)
    if chart_path:
        from .chart import require_drawable

        require_drawable(chart_path)


def new_report() -> dict[str, Any]:
    if choose_device() != "cuda":
        sys.exit("dropin bench needs a GPU, with TRITON_INTERPRET unset; dropin check runs without one")
    versions = {package: import_module(package).__version__ for package in ("torch", "triton")}
    return {"device": name_card(), "versions": versions}


def save_report(report: dict[str, Any], path: Path | None) -> None:
    if path:
        write_whole(path, f"{json.dumps(report, indent=1)}\n".encode())

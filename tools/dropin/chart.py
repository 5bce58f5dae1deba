"""The chart of a `dropin bench` report: our speed against each peer, with one panel for each kernel."""

import io
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .files import require_writable, write_whole

# Case -> peer -> the peer's time over ours.
Ratios = dict[str, dict[str, float]]

# Each format's metadata has no date, so that the same report gives the same file.
_FORMATS: dict[str, dict[str, None]] = {".svg": {"Date": None}, ".png": {}, ".pdf": {"CreationDate": None}}
_ROW_INCHES = 0.21
_MARKERS = "osD^v"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")  # distinct with any colour vision


def ratios_by_kernel(report: dict[str, Any]) -> dict[str, Ratios]:
    """Of the cases that have a peer, and a right result."""
    kernels: dict[str, Ratios] = defaultdict(dict)
    for name, record in report["cases"].items():
        if "speedup" in record:
            if not record["peers"]:
                raise ValueError(f"{name} has a speed-up, but no peer")
            kernel, _, case = name.partition("/")
            kernels[kernel][case] = {peer: timed["us"] / record["us"] for peer, timed in record["peers"].items()}
    return kernels


def require_drawable(path: Path) -> None:
    require_writable("--chart", path)
    if path.suffix.lower() not in _FORMATS:
        sys.exit(f"--chart must end in one of {', '.join(_FORMATS)}, got {path}")


def draw_chart(report: dict[str, Any], path: Path) -> None:
    kernels = ratios_by_kernel(report)
    if not kernels:
        sys.exit(f"no case ran beside a peer, so {path} was not drawn")
    heights = [len(cases) + 0.6 for cases in kernels.values()]
    figure = Figure(figsize=(9, _ROW_INCHES * (sum(heights) + len(heights)) + 0.9), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (kernel, cases) in zip(panels, kernels.items(), strict=True):
        _draw_panel(panel, kernel, cases)
    versions = ", ".join(f"{package} {version}" for package, version in report["versions"].items())
    panels[-1].set_xlabel(
        f"The peer's time over ours. Bars and figures are for the fastest peer.\n{report['device']}, {versions}"
    )
    image, suffix = io.BytesIO(), path.suffix.lower()
    # Text stays text, and ids are the same at every run.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dropin"}):
        figure.savefig(image, format=suffix[1:], metadata=_FORMATS[suffix])
    write_whole(path, image.getvalue())


def _draw_panel(panel: Axes, kernel: str, cases: Ratios) -> None:
    least = [min(ratios.values()) for ratios in cases.values()]
    panel.barh(range(len(cases)), [ratio - 1 for ratio in least], left=1, height=0.6, color="0.82")
    for row, ratio in enumerate(least):
        panel.text(0.01, row, f"{ratio:.2f}", transform=panel.get_yaxis_transform(), va="center", fontsize=8)
    peers = dict.fromkeys(peer for ratios in cases.values() for peer in ratios)
    for peer, marker, colour in zip(peers, _MARKERS, _COLOURS, strict=False):
        points = {row: ratios[peer] for row, ratios in enumerate(cases.values()) if peer in ratios}
        panel.scatter(list(points.values()), list(points), 22, colour, marker=marker, label=peer, zorder=2)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}x")
    panel.update_datalim([(0.85 * min(1, *least), 0)])  # room for the figures
    panel.set_yticks(range(len(cases)), list(cases), fontsize=8)
    panel.set_ylim(len(cases) - 0.2, -0.8)
    panel.set_title(kernel, loc="left", fontsize=10, fontweight="bold", pad=3)
    panel.grid(axis="x", color="0.9")
    panel.set_axisbelow(True)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False, borderpad=0)

"""The charts of `dropin bench`: our speed against each peer, or the curves of a sweep."""

import io
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .files import require_writable, write_whole
from .sweep import Points, flags

# Case -> peer -> the peer's time over ours.
Ratios = dict[str, dict[str, float]]

# Each format's metadata has no date, so that the same report gives the same file.
_FORMATS: dict[str, dict[str, None]] = {".svg": {"Date": None}, ".png": {}, ".pdf": {"CreationDate": None}}
_ROW_INCHES = 0.21
_CURVES_IN_A_ROW = 4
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
    panels[-1].set_xlabel(f"The peer's time over ours. Bars and figures are for the fastest peer.\n{_setup(report)}")
    _save(figure, path)


def draw_curves(report: dict[str, Any], path: Path) -> None:
    curves = report["curves"]
    columns = min(len(curves), _CURVES_IN_A_ROW)
    rows = -(-len(curves) // columns)
    figure = Figure(figsize=(4 * columns, 2.6 * rows + 0.5), layout="constrained")
    for position, (name, points) in enumerate(curves.items(), 1):
        _draw_curve(figure.add_subplot(rows, columns, position), name, points)
    figure.supxlabel(f"Microseconds. A ring marks a flagged call.\n{_setup(report)}", fontsize=9)
    _save(figure, path)


def _setup(report: dict[str, Any]) -> str:
    return ", ".join([report["device"], *(f"{package} {version}" for package, version in report["versions"].items())])


def _save(figure: Figure, path: Path) -> None:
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


def _draw_curve(panel: Axes, name: str, points: Points) -> None:
    """The points are evenly spaced, since an awkward size lies right beside a round one."""
    lines: dict[str, dict[int, float]] = defaultdict(dict)
    for position, point in enumerate(points.values()):
        for entrant, timed in {"ours": point, **point["peers"]}.items():
            lines[entrant][position] = timed["us"]
        if flags(point):
            panel.scatter(position, point["us"], 110, facecolors="none", edgecolors="black")
    for (entrant, times), marker, colour in zip(lines.items(), _MARKERS, _COLOURS, strict=False):
        panel.plot(list(times), list(times.values()), color=colour, marker=marker, markersize=3, label=entrant)
    panel.set_yscale("log")
    panel.set_xticks(range(len(points)), list(points), fontsize=7, rotation=45, ha="right")
    panel.tick_params(axis="y", which="both", labelsize=7)
    panel.set_title(name, loc="left", fontsize=9, fontweight="bold")
    panel.legend(fontsize=7, frameon=False)

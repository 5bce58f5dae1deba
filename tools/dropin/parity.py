"""The one comparison between a kernel and its reference."""

from dataclasses import dataclass

import torch
from torch import Tensor

_FLOAT64_EXPONENT = 0x7FF << 52


class ParityError(AssertionError):
    """A kernel's result is wrong."""


@dataclass(frozen=True)
class Tolerance:
    """Upstream's own tolerance for one output, which the project's bound never exceeds.

    Upstream passes an element that is within `absolute` or within `relative`, and the whole output
    if 1 - 2 sum(xy) / sum(x^2 + y^2) is at most `cosine`.
    """

    dtype: torch.dtype
    absolute: float
    relative: float
    cosine: float
    may_be_infinite: bool = False


def compare(name: str, actual: Tensor, exact: Tensor, rough: Tensor, tolerance: Tolerance) -> float:
    """Return the largest share of its allowance that any element uses, or raise ParityError.

    `exact` is the reference in float64 and `rough` the reference in the input's precision. The allowance is
    twice the largest error of `rough` plus four output ulps, capped by `tolerance`.
    """
    _require_form(name, actual, exact.shape, tolerance.dtype)
    actual, finite = actual.double(), exact.isfinite()
    same_special = (actual == exact) | (actual.isnan() & exact.isnan())
    _require_none(name, "differ in infinities or NaN", ~(finite & actual.isfinite() | same_special), actual, exact)
    if not finite.any():
        return 0.0

    rough_error = (rough.double() - exact).abs().nan_to_num(nan=0.0, posinf=0.0).max()
    actual, exact = actual.where(finite, 0.0), exact.where(finite, 0.0)
    limits = torch.finfo(tolerance.dtype)
    binades = (bits(exact) & _FLOAT64_EXPONENT).view(torch.float64)
    ulps = binades.clamp(min=limits.tiny) * limits.eps
    upstream = (exact.abs() * tolerance.relative).clamp(min=tolerance.absolute)
    shares = (actual - exact).abs() / torch.minimum(2 * rough_error + 4 * ulps, upstream)
    worst = shares.max().item()
    _require_none(name, f"are beyond the allowance, by up to {worst:.3g} times", shares > 1, actual, exact)

    difference, energy = (actual - exact).square().sum().item(), (actual.square() + exact.square()).sum().item()
    if difference > tolerance.cosine * energy:
        raise ParityError(f"{name}: cosine distance {difference / energy:.3g} exceeds {tolerance.cosine:.3g}")
    return worst


def compare_exactly(name: str, actual: Tensor, expected: Tensor) -> None:
    """Require equal bits, except that any NaN matches any other."""
    _require_form(name, actual, expected.shape, expected.dtype)
    differs = (bits(actual) != bits(expected)) & ~(actual.isnan() & expected.isnan())
    _require_none(name, "differ", differs, actual, expected)


def bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _require_form(name: str, actual: Tensor, shape: torch.Size, dtype: torch.dtype) -> None:
    if (actual.shape, actual.dtype) != (shape, dtype):
        raise ParityError(f"{name}: expected {dtype} {list(shape)}, got {actual.dtype} {list(actual.shape)}")


def _require_none(name: str, fault: str, wrong: Tensor, actual: Tensor, expected: Tensor) -> None:
    if not wrong.any():
        return
    places = wrong.nonzero()
    first = tuple(places[0].tolist())
    # Which rows, heads or channels are wrong usually points at the fault.
    spans = ", ".join(f"{axis.unique().numel()} in {axis.min().item()}..{axis.max().item()}" for axis in places.T)
    raise ParityError(
        f"{name}: {len(places)} of {wrong.numel()} elements {fault}; first at {list(first)}: "
        f"got {actual[first].item()!r}, expected {expected[first].item()!r}; indices per dimension: {spans}"
    )

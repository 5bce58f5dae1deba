# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Each token's weighted sum of its routes' results, in the order of its choices."""

import triton
import triton.language as tl

from .._runtime import Operand, Options, Plan, unaligned
from ..quantization.scales import grid_of_tiles
from .layer import Layer, Routes, is_here
from .overlap import follow

_CHANNELS = tl.constexpr(512)
_AT_ONCE = tl.constexpr(8)  # loads in flight


@triton.jit
def sum_routes(
    routes: Routes,
    mix: tl.tensor,
    rows: tl.tensor,
    results: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    OVERLAPS: tl.constexpr,
) -> None:
    """Without `rows`, the results are in the routes' own order."""
    follow(OVERLAPS)
    across = tl.cdiv(hidden, _CHANNELS)
    token, channel = tl.program_id(0) // across, tl.program_id(0) % across * _CHANNELS + tl.arange(0, _CHANNELS)
    sums = tl.zeros([_CHANNELS], tl.float32)
    for first in range(0, routes.k, _AT_ONCE):
        for i in tl.static_range(_AT_ONCE):
            route, is_real = token * routes.k + first + i, first + i < routes.k
            row = route if rows is None else tl.load(rows + route, is_real, 0)
            weight = tl.load(mix + route, is_real, 0.0).to(tl.float32)
            counts = is_here(routes, tl.load(routes.ids + route, is_real, -1))
            values = tl.load(results + row.to(tl.int64) * hidden + channel, counts & (channel < hidden), 0.0)
            sums += tl.where(counts, weight, 0.0) * values.to(tl.float32)
    tl.store(out + token.to(tl.int64) * hidden + channel, sums, channel < hidden)


def add_sum(plan: Plan, call: Layer, rows: Operand | None, results: Operand) -> None:
    plan.launch(
        sum_routes,
        grid_of_tiles(call.out.shape, 1, _CHANNELS.value),
        Options(warps=2, overlaps=plan.device.overlaps),
        routes=Routes.of(call),
        mix=unaligned(call.mix),
        rows=rows,
        results=results,
        out=call.out,
        hidden=call.up.depth,
        OVERLAPS=plan.device.overlaps,
    )

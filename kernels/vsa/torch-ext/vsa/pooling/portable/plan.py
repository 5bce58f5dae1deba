"""Launches of the pooling kernels."""

from ..._runtime import Options, Plan, Strided, cdiv, next_power_of_2
from ..op import Average, Divide, Spread
from .kernels import average_blocks, divide_rows, spread_gradient

_DIVIDED_AT_ONCE = 1024


def build(plan: Plan, call: Average | Divide) -> None:
    if isinstance(call, Divide):
        _divide(plan, call)
        return
    (batch, heads, _, dim), (blocks,) = call.x.shape, call.sizes.shape
    # One warp needs no shared memory to sum, and has 16 KB in flight.
    channels = min(next_power_of_2(dim), 128)
    plan.launch(
        spread_gradient if isinstance(call, Spread) else average_blocks,
        (batch * heads * blocks, cdiv(dim, channels)),
        Options(warps=1, stages=1),
        x=Strided.of_rows(call.x),
        sizes=call.sizes,
        result=call.result,
        heads=heads,
        blocks=blocks,
        BLOCK=call.block,
        DIM=dim,
        ROWS=min(next_power_of_2(call.block), 128 // call.x.element_size()),
        CHANNELS=channels,
    )


def _divide(plan: Plan, call: Divide) -> None:
    heads, blocks, dim = call.rows.shape
    channels = next_power_of_2(dim)
    rows = cdiv(_DIVIDED_AT_ONCE, channels)
    plan.launch(
        divide_rows,
        (cdiv(heads * blocks, rows),),
        Options(warps=4),
        x=call.rows,
        sizes=call.sizes,
        factor=call.factor,
        rows=heads * blocks,
        blocks=blocks,
        DIM=dim,
        ROWS=rows,
        CHANNELS=channels,
    )

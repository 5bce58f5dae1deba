"""Launches of the pooling kernels."""

from ..._runtime import Options, Plan, cdiv, next_power_of_2
from ...rows import Rows
from ..op import Average, Spread
from .kernels import average_blocks, spread_gradient


def build(plan: Plan, call: Average) -> None:
    (batch, heads, _, dim), (blocks,) = call.x.shape, call.sizes.shape
    # One warp needs no shared memory to sum, and has 16 KB in flight.
    channels = min(next_power_of_2(dim), 128)
    plan.launch(
        spread_gradient if isinstance(call, Spread) else average_blocks,
        (batch * heads * blocks, cdiv(dim, channels)),
        Options(warps=1, stages=1),
        x=Rows.of(call.x),
        sizes=call.sizes,
        result=call.result,
        heads=heads,
        blocks=blocks,
        BLOCK=call.block,
        DIM=dim,
        ROWS=min(next_power_of_2(call.block), 128 // call.x.element_size()),
        CHANNELS=channels,
    )

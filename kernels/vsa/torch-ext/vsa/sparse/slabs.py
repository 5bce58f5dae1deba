"""Planning and attending a slab of blocks at a time, which bounds the plans' memory."""

from typing import Any, NamedTuple

import torch

from .._runtime import Operand, Options, Plan, cdiv, varying
from ..scratch import Layout
from .plans import TILE, Extent, Plans, Slab, plan_width

MOST_PLAN_BYTES = 512 << 20


def plans_layout(blocks: int, block: int, most_blocks_met: int, most_bytes: int | None = None) -> Layout:
    """The plans of one slab, where `blocks` are shared evenly among as few as fit."""
    width = plan_width(most_blocks_met * block // TILE.value)
    room = MOST_PLAN_BYTES if most_bytes is None else min(most_bytes, MOST_PLAN_BYTES)
    slabs = cdiv(blocks, max(room // (4 * width), 1))
    return (cdiv(blocks, slabs) if blocks else 1, width), torch.int32


def extent_of(x: Operand, block: int) -> Extent:
    return Extent(x.shape[1], x.shape[2] // TILE.value, block // TILE.value)


class Walk(NamedTuple):
    """How each tile of one side finds the rows of the other."""

    own: Operand
    block: int
    plans: Operand
    planner: Any
    planner_arguments: dict[str, Any]

    def launch(self, plan: Plan, kernel: Any, options: Options, /, **arguments: Any) -> None:
        """Give `kernel` a program for each tile."""
        batch, heads, slots, _ = self.own.shape
        blocks, extent = batch * heads * slots // self.block, extent_of(self.own, self.block)
        most, width = self.plans.shape
        for first in range(0, blocks, most):
            count, slab = min(most, blocks - first), Slab(Plans(self.plans, width), varying(first), varying(extent))
            plan.launch(self.planner, (count,), Options(warps=1), slab=slab, **self.planner_arguments)
            plan.launch(kernel, (count * extent.tiles_per_block,), options, slab=slab, **arguments)

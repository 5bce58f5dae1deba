"""Planning and attending a slab of blocks at a time, which bounds the plans' memory."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .plan import TILE, Plans, plan_width

MOST_PLAN_BYTES = 512 << 20


class Bound(NamedTuple):
    """A kernel, with its arguments but for those that name the slab."""

    kernel: Any
    arguments: tuple
    options: dict[str, int]


def run_in_slabs(planner: Bound, attention: Bound, own: Tensor, block: int, most_blocks_met: int) -> None:
    """Give `attention` a program for each tile of `own`, whose blocks meet up to `most_blocks_met` others."""
    batch, heads, slots, _ = own.shape
    blocks, tiles_per_block = batch * heads * slots // block, block // TILE.value
    width = plan_width(most_blocks_met * tiles_per_block)
    slabs = -(-blocks // max(MOST_PLAN_BYTES // (4 * width), 1))
    slab = -(-blocks // slabs)
    plans = Plans(own.new_empty((slab, width), dtype=torch.int32), width)
    for first in range(0, blocks, slab):
        count = min(slab, blocks - first)
        planner.kernel[(count,)](
            plans, first, *planner.arguments, tiles_per_block, enable_fp_fusion=True, **planner.options
        )
        attention.kernel[(count * tiles_per_block,)](
            plans, first, heads, slots // TILE.value, tiles_per_block, *attention.arguments,
            enable_fp_fusion=True, **attention.options,
        )  # fmt: skip

"""The mean of each block, and its gradient. A program has one block and up to CHANNELS of its channels."""

import triton
import triton.language as tl

from ...rows import Rows, row_at


@triton.jit(do_not_specialize=["heads", "blocks"], do_not_specialize_on_alignment=["sizes"])
def average_blocks(
    x: Rows, sizes: tl.tensor, result: tl.tensor, heads: tl.tensor, blocks: tl.tensor,
    BLOCK: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0)
    block, channel = number % blocks, tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    batch, head = number // blocks // heads, number // blocks % heads
    size = tl.load(sizes + block)
    total = tl.zeros([CHANNELS], tl.float32)
    for first in range(0, BLOCK, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        inside = ((row < BLOCK) | (BLOCK % ROWS == 0)) & ((channel[None, :] < DIM) | (DIM % CHANNELS == 0))
        starts = row_at(x, (batch, head, block.to(tl.int64) * BLOCK + row), DIM)
        total += tl.sum(tl.load(starts + channel[None, :], inside, 0.0).to(tl.float32), 0)
    tl.store(result + number.to(tl.int64) * DIM + channel, tl.div_rn(total, size.to(tl.float32)), channel < DIM)


@triton.jit(do_not_specialize=["heads", "blocks"], do_not_specialize_on_alignment=["sizes"])
def spread_gradient(
    x: Rows, sizes: tl.tensor, result: tl.tensor, heads: tl.tensor, blocks: tl.tensor,
    BLOCK: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    start = row_at(x, (number // blocks // heads, number // blocks % heads, number % blocks), DIM)
    share = tl.load(start + channel, channel < DIM, 0.0).to(tl.float32)
    share = tl.div_rn(share, tl.load(sizes + number % blocks).to(tl.float32))
    for first in range(0, BLOCK, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        tl.store(result + (number.to(tl.int64) * BLOCK + row) * DIM + channel, share, (row < BLOCK) & (channel < DIM))

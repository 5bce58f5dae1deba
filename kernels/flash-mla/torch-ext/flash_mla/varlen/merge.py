"""Joining the parts of loops that were cut up, always in the same order."""

import triton
import triton.language as tl

MOST_PARTS = tl.constexpr(64)
_AT_ONCE = tl.constexpr(8)  # loads in flight


@triton.jit(do_not_specialize=["parts", "tokens", "heads"])
def merge_parts(
    partials: tl.tensor,
    result: tl.tensor,
    partial_lse: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Sum [parts, tokens, heads, DIM], weighted by the softmax of `partial_lse` [parts, heads, tokens] unless None."""
    count, rows = tokens * heads, tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    offsets, real = rows * DIM + channels, (rows < count) & (channels < DIM)
    log_offsets = rows % heads * tokens + rows // heads
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    if lse is not None:
        each = tl.arange(0, MOST_PARTS)[None, :]
        logs = tl.load(partial_lse + each * count + log_offsets, (rows < count) & (each < parts), float("-inf"))
        base = tl.max(logs, 1, keep_dims=True)
        base = tl.where(base == float("-inf"), 0.0, base)
        mass = tl.sum(tl.exp(logs - base), 1, keep_dims=True)
        tl.store(lse + log_offsets, base + tl.log(mass), rows < count)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, parts, _AT_ONCE):
        for i in tl.static_range(_AT_ONCE):
            part = first + i
            term = tl.load(partials + part * count * DIM + offsets, real & (part < parts), 0.0)
            if lse is not None:
                log = tl.load(partial_lse + part * count + log_offsets, (rows < count) & (part < parts), float("-inf"))
                term *= tl.exp(log - base)
            total += term
    if lse is not None:
        total *= tl.where(mass == 0, 0.0, 1 / mass)
    tl.store(result + offsets, total, real)

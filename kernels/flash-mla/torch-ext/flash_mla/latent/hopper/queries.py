"""Widening FP8 queries to float16, for the kernel that takes 16-bit ones. torch's own copy takes twice as long."""

import triton
import triton.language as tl

from ..._runtime import Strided, address

ELEMENTS = tl.constexpr(2048)


@triton.jit(do_not_specialize=["kv_heads", "rows", "lines"])
def widen_queries(
    codes: Strided, widened: tl.tensor, kv_heads: tl.tensor, rows: tl.tensor, lines: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    """`codes` is [batch, kv_heads, rows, HEAD_DIM], and has so many lines of channels."""
    tl.extra.cuda.gdc_launch_dependents()
    run = tl.program_id(0) * (ELEMENTS // 64) + tl.arange(0, ELEMENTS // 64)[:, None]
    line, channel = run // (HEAD_DIM // 64), tl.arange(0, 64)[None, :]
    starts = address(codes, (line // rows // kv_heads, line // rows % kv_heads, line % rows))
    x = tl.load(starts + run % (HEAD_DIM // 64) * 64 + channel, line < lines)
    tl.store(widened + run.to(tl.int64) * 64 + channel, x.to(tl.float8e4nv, bitcast=True).to(tl.float16), line < lines)

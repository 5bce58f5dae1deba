"""Putting each token's keys in order; see `rounds`."""

import triton
import triton.language as tl

from .rounds import KEY_BLOCK


@triton.jit(do_not_specialize=["indices", "index_stride", "topk", "lengths", "has_lengths", "s_kv"])
def order_indices(
    indices: tl.tensor,
    index_stride: tl.tensor,
    topk: tl.tensor,
    lengths: tl.tensor,
    has_lengths: tl.tensor,
    s_kv: tl.tensor,
    ordered: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """List and count a token's valid indices. The rest of the last one's block is -1.

    Of every BLOCK, those into the first eighth of kv come first, then those into the next, and so on.
    """
    token = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + token, has_lengths != 0, topk), topk)
    ordered += token * tl.cdiv(topk, KEY_BLOCK) * KEY_BLOCK
    count = 0
    for start in range(0, length, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        slots = tl.load(indices + token * index_stride + positions, positions < length, -1)
        is_valid = (slots >= 0) & (slots < s_kv)
        eighths = tl.minimum(slots * (8.0 / tl.maximum(s_kv, 1)), 7.0).to(tl.int32)
        places, shifts = tl.zeros_like(slots), ((eighths & 3) * 16).to(tl.int64)
        for half in tl.static_range(2):
            # One word counts four eighths, in 16 bits each. Multiplying adds the earlier ones' sizes to each.
            inside = is_valid & (eighths >> 2 == half)
            ones = inside.to(tl.int64) << shifts
            sizes = tl.sum(ones)
            ranks = (tl.cumsum(ones, 0) + sizes * 0x0001_0001_0001_0000 >> shifts).to(tl.int32) & 0xFFFF
            places = tl.where(inside, count + ranks - 1, places)
            count += (sizes * 0x0001_0001_0001_0001 >> 48).to(tl.int32)
        tl.store(ordered + places, slots, is_valid)
    rest = count // KEY_BLOCK * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
    tl.store(ordered + rest, -1, (rest >= count) & (count % KEY_BLOCK != 0))
    tl.store(counts + token, count)

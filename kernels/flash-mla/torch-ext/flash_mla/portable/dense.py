"""Launches of dense decode."""

import torch
from torch import Tensor

from .._runtime import Device, cdiv
from ..formats import VALUE_DIM
from ..scope import PagedKeys
from .dense_kernels import attend_part, merge_parts, plan_parts
from .tiles import choose_spare_parts, choose_tiles, rows_per_program


def attend_dense(
    q: Tensor,
    keys: PagedKeys,
    scale: float,
    causal_tokens: int,
    out: Tensor,
    lse: Tensor,
    may_split: bool,
    device: Device,
) -> None:
    batch, kv_heads, rows, head_dim = q.shape
    cache, table, lengths = keys
    tiles = choose_tiles(rows, False, device)
    request_tiles, request_lines = kv_heads * cdiv(rows, tiles.heads), kv_heads * rows
    spare = choose_spare_parts(request_tiles * tiles.heads, keys.longest, device) if may_split else 0

    # Without spare parts these are never accessed.
    spares_before, partial_sums, partial_stats = lengths, lse, lse
    if spare:
        spares_before = lengths.new_empty(batch + 1, dtype=torch.int32)
        partial_sums = lse.new_empty((2 * spare * request_lines, VALUE_DIM))
        partial_stats = lse.new_empty((2 * spare * request_lines, 2))
        plan_parts[(1,)](lengths, keys.longest, batch, spare, spares_before, BLOCK=1024, enable_fp_fusion=True)
    attend_part[((batch + spare) * request_tiles,)](
        q, *q.stride()[:3], batch, kv_heads, rows, causal_tokens, scale,
        cache, *cache.stride()[:3], *cache.shape[:2], table, table.stride(0), lengths, keys.longest,
        spare, spares_before, partial_sums, partial_stats, out, lse,
        HEAD_DIM=head_dim, BLOCK_ROWS=tiles.heads, BLOCK_KEYS=tiles.keys,
        num_warps=tiles.warps, num_stages=tiles.stages, enable_fp_fusion=True,
    )  # fmt: skip
    if spare:
        lines = rows_per_program(1, device)
        merge_parts[(batch * cdiv(request_lines, lines),)](
            spares_before, partial_sums, partial_stats, request_lines, out, lse,
            BLOCK_LINES=lines, BLOCK_SPLITS=8, enable_fp_fusion=True,
        )  # fmt: skip

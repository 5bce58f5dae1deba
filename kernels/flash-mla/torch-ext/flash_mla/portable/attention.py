"""Launches of sparse attention."""

import torch
from torch import Tensor

from .._runtime import Device
from ..formats import VALUE_DIM
from ..scope import KeyScope
from .attention_kernels import attend_split, merge_splits
from .records import is_word_aligned
from .tiles import choose_splits, choose_tiles, converts_fp8, rows_per_program


def _scope_arguments(scope: KeyScope, topk: int) -> tuple[Tensor | int, ...]:
    cache, indices, lengths = scope
    blocks, page_size = cache.shape[:2]
    row_stride = cache.stride(1) if page_size > 1 and cache.dtype != torch.uint8 else 0
    return (
        cache, cache.stride(0), row_stride, page_size, blocks * page_size,
        indices, indices.stride(0), indices.stride(1), topk,
        indices if lengths is None else lengths, int(lengths is not None),
    )  # fmt: skip


def attend(
    q: Tensor,
    scopes: tuple[KeyScope, ...],
    scale: float,
    sink: Tensor | None,
    out: Tensor,
    max_logits: Tensor | None,
    lse: Tensor,
    may_split: bool,
    device: Device,
) -> None:
    """An absent tensor is passed as another of its dtype and never read, so that it compiles no new variant."""
    batch, s_q, heads, head_dim = q.shape
    main, extra = scopes[0], scopes[-1]
    topk, extra_topk = main.indices.shape[2], extra.indices.shape[2] if len(scopes) == 2 else 0
    quantized = main.cache.dtype == torch.uint8
    tiles = choose_tiles(heads, quantized, device)
    tile_count = batch * s_q * -(-heads // tiles.heads)
    splits = choose_splits(tile_count, topk + extra_topk, device) if may_split else 1

    partial_sums = partial_stats = lse
    if splits > 1:
        partial_sums = lse.new_empty((lse.numel(), splits, VALUE_DIM))
        partial_stats = lse.new_empty((lse.numel(), splits, 2))
    results = (out, max_logits, lse, lse if sink is None else sink, int(sink is not None))

    attend_split[(tile_count, splits)](
        q, *q.stride()[:3], s_q, heads, scale,
        *_scope_arguments(main, topk), *_scope_arguments(extra, extra_topk),
        partial_sums, partial_stats, *results,
        HEAD_DIM=head_dim, QUANTIZED=quantized, NATIVE_FP8=converts_fp8(device),
        ALIGNED=not quantized or (is_word_aligned(main.cache) and is_word_aligned(extra.cache)),
        BLOCK_HEADS=tiles.heads, BLOCK_KEYS=tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
        enable_fp_fusion=True,
    )  # fmt: skip
    if splits > 1:
        lines = rows_per_program(1, device)
        merge_splits[(-(-lse.numel() // lines),)](
            partial_sums, partial_stats, splits, lse.numel(), heads, *results,
            BLOCK_LINES=lines, BLOCK_SPLITS=8, enable_fp_fusion=True,
        )  # fmt: skip

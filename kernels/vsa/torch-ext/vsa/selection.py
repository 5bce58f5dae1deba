"""Which key blocks each query block attends to, from scores, a mask or a caller's indices."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import _runtime
from .shared.lists import list_marked, mark_listed
from .shared.strided import strided
from .shared.topk import select_by_passes, select_in_registers

_MOST_COLUMNS_IN_REGISTERS = 16384


class Selection(NamedTuple):
    """Contiguous int32. A row's first `count` indices are ascending and in range; the rest are -1."""

    indices: Tensor  # [batch, heads, query blocks, width]
    counts: Tensor  # [batch, heads, query blocks]


def top_mask(scores: Tensor, topk: int) -> Tensor:
    mask = scores.new_empty(scores.shape, dtype=torch.bool)
    _select_top(scores, min(topk, scores.shape[3]), mask.view(torch.uint8))
    return mask


def top_selection(scores: Tensor, topk: int) -> Selection:
    topk = min(topk, scores.shape[3])
    indices = scores.new_empty((*scores.shape[:3], topk), dtype=torch.int32)
    _select_top(scores, topk, indices)
    return Selection(indices, indices.new_full(scores.shape[:3], topk))


def _select_top(scores: Tensor, topk: int, result: Tensor) -> None:
    _runtime.describe_device(scores.device)  # refuses a CPU tensor
    if not result.numel():
        return
    batch, heads, rows, columns = scores.shape
    total, shape = batch * heads * rows, (heads, rows, columns, topk, result.shape[3])
    source = strided(scores)
    with torch.cuda.device_of(scores):
        if columns > _MOST_COLUMNS_IN_REGISTERS:
            select_by_passes[(total,)](source, result, *shape, 4096, num_warps=8, enable_fp_fusion=True)
        else:
            # A lane holds 32 columns. Short rows share a warp, and long ones give each thread two lanes.
            lane_bits = 1 if columns <= 64 else max((columns - 1).bit_length() - 5, 5)
            rows_at_once, warps = max(32 >> lane_bits, 1), max(2**lane_bits // 64, 1)
            # Where every row is aligned to four columns, a lane reads and writes four at once.
            offsets = (source.data.data_ptr() // scores.element_size(), *source[1:], columns)
            run_bits = 0 if any(offset % 4 for offset in offsets) else 2
            select_in_registers[(-(-total // rows_at_once),)](
                *source, result, total, *shape, rows_at_once, lane_bits, run_bits,
                num_warps=warps, enable_fp_fusion=True,
            )  # fmt: skip


def select_by_mask(mask: Tensor) -> Selection:
    return _list_marked(mask.view(torch.uint8), mask.shape[3])


def select_by_indices(indices: Tensor, counts: Tensor, key_blocks: int) -> Selection:
    """Passing through a mask sorts the indices, and drops repeats and those out of range."""
    mask = _mark_listed(indices.contiguous(), counts.contiguous(), key_blocks, transposed=False)
    return _list_marked(mask, min(indices.shape[3], key_blocks))


def transposed_mask(selection: Selection, key_blocks: int) -> Tensor:
    """uint8 [batch, heads, key blocks, query blocks]."""
    return _mark_listed(*selection, key_blocks, transposed=True)


def _list_marked(mask: Tensor, width: int) -> Selection:
    _runtime.describe_device(mask.device)
    counts = mask.new_empty(mask.shape[:3], dtype=torch.int32)
    indices = counts.new_empty((*counts.shape, width))
    if not indices.numel():
        return Selection(indices, counts.zero_())
    with torch.cuda.device_of(mask):
        list_marked[(counts.numel(),)](
            strided(mask), indices, counts, *mask.shape[1:], width, num_warps=1, enable_fp_fusion=True
        )
    return Selection(indices, counts)


def _mark_listed(indices: Tensor, counts: Tensor, columns: int, transposed: bool) -> Tensor:
    _runtime.describe_device(indices.device)
    *heads, rows, width = indices.shape
    mask = indices.new_zeros((*heads, columns, rows) if transposed else (*heads, rows, columns), dtype=torch.uint8)
    if mask.numel() and width:
        with torch.cuda.device_of(indices):
            mark_listed[(math.prod(heads) * rows,)](
                indices, counts, mask, rows, columns, width, transposed, num_warps=1, enable_fp_fusion=True
            )
    return mask

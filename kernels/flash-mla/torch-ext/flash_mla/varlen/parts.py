"""Cutting tiles' loops into parts, whose results go to float32 scratch and are then merged."""

import torch

from .._runtime import Operand, Options, Plan, cdiv, next_power_of_2
from .merge import MOST_PARTS, merge_parts
from .shapes import Shape

# Writing an item's partial results and merging them takes about as long as meeting this many rows.
_PART_ROWS = 512
# Each multiprocessor gets a further item only for so many rows, and at most so many items.
_WAVE_ROWS, _MOST_WAVES = 2048, 4
_MOST_PARTIAL_BYTES = 56 << 20
_MERGED_ELEMENTS = 512


def count_parts(shape: Shape, of_keys: bool, tiles: int, programs: int) -> int:
    """Loops are cut up where there are too few to keep every multiprocessor busy to the end."""
    longest = shape.queries * shape.group if of_keys else shape.keys
    if longest <= _PART_ROWS or tiles > _MOST_WAVES * programs // 2:
        return 1
    is_triangle = shape.is_triangle
    rows = tiles * longest // (2 if is_triangle else 1)
    waves = max(rows // (programs * _WAVE_ROWS), 1)
    if is_triangle and rows > programs * _PART_ROWS:
        waves *= 2  # its short loops fill the gaps that its long ones leave
    if of_keys:
        elements = shape.keys * (shape.key_dim + shape.value_dim)
    else:
        elements = shape.queries * shape.group * max(shape.key_dim, shape.value_dim)
    affordable = _MOST_PARTIAL_BYTES // (shape.batch * shape.kv_heads * elements * torch.float32.itemsize)
    parts = min(min(waves, _MOST_WAVES) * programs // tiles, cdiv(longest, 128), affordable, MOST_PARTS.value)

    def duration(parts: int) -> int:
        item = longest // parts + (_PART_ROWS if parts > 1 else 0)
        if is_triangle:
            return max(item, (rows + tiles * (parts - 1) * _PART_ROWS) // programs)
        return cdiv(tiles * parts, programs) * item

    return parts if parts > 1 and duration(parts) < duration(1) else 1


def in_parts(plan: Plan, result: Operand, parts: int) -> Operand:
    return result if parts == 1 else plan.empty((parts, *result.shape), torch.float32)


def plan_merge(
    plan: Plan, partials: Operand, result: Operand, partial_lse: Operand | None = None, lse: Operand | None = None
) -> None:
    if partials is result:
        return
    parts, tokens, heads, dim = partials.shape
    width = max(next_power_of_2(int(dim)), 32)
    rows = _MERGED_ELEMENTS // width
    plan.launch(
        merge_parts,
        (cdiv(tokens * heads, rows),),
        Options(stages=1, overlaps=plan.device.overlaps),
        partials=partials,
        result=result,
        partial_lse=partial_lse,
        lse=lse,
        parts=parts,
        tokens=tokens,
        heads=heads,
        DIM=dim,
        ROWS=rows,
        WIDTH=width,
        OVERLAPS=plan.device.overlaps,
    )

"""Selection's checks and registered ops, and its steps for other operations' plans."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import ANY_FLOAT, AnyTensor, Operand, Operation, Paths, Plan, check_integer, check_strided, is_tensor
from ..operands import FLOATS
from ..rows import with_contiguous_rows

_PATHS = Paths(__package__, "portable")


class Selection(NamedTuple):
    """Contiguous int32. A row's first `count` indices are ascending and in range; the rest are -1."""

    indices: AnyTensor  # [batch, heads, query blocks, width]
    counts: AnyTensor  # [batch, heads, query blocks], or None if every row is full


class Top(NamedTuple):
    scores: AnyTensor
    topk: int


class Map(NamedTuple):
    block_map: AnyTensor
    batch: int | None  # if given, the map may have one entry for all


class Lists(NamedTuple):
    """A caller's, of any integers and in any order."""

    indices: AnyTensor
    counts: AnyTensor
    key_blocks: int


class SelectTop(NamedTuple):
    scores: Operand
    topk: int
    result: Operand  # a uint8 mask, or int32 indices


class ListMarked(NamedTuple):
    mask: Operand
    selection: Selection


class MarkListed(NamedTuple):
    lists: Lists
    mask: Operand
    transposed: bool


def select_top(plan: Plan, scores: Operand, indices: Operand) -> None:
    """Fill each row of `indices` with the columns of its largest scores."""
    _PATHS.build(plan, SelectTop(scores, indices.shape[3], indices))


def mark_listed(plan: Plan, lists: Lists, mask: Operand, transposed: bool) -> None:
    """Fill a contiguous uint8 mask, [batch, heads, query blocks, key blocks] or its transpose."""
    plan.call(Tensor.zero_, mask)
    _PATHS.build(plan, MarkListed(lists, mask, transposed))


def select_by_mask(plan: Plan, mask: Operand, batch: int) -> Selection:
    selection = _new_map_selection(mask, batch)
    marks = with_contiguous_rows(mask).view(torch.uint8)
    if marks.shape[0] != batch:
        marks = marks.as_strided((batch, *marks.shape[1:]), (0, *marks.strides[1:]))
    _PATHS.build(plan, ListMarked(marks, selection))
    return selection


def select_by_indices(plan: Plan, lists: Lists) -> Selection:
    """Passing through a mask sorts the indices, and drops repeats and those out of range."""
    indices, counts, key_blocks = lists
    mask, selection = plan.empty((*counts.shape, key_blocks), torch.uint8), _new_list_selection(*lists)
    mark_listed(plan, Lists(indices.contiguous(), counts.contiguous(), key_blocks), mask, transposed=False)
    _PATHS.build(plan, ListMarked(mask, selection))
    return selection


def batched_map(block_map: AnyTensor) -> AnyTensor:
    if not is_tensor(block_map):
        raise TypeError(f"block_map must be a tensor, got {type(block_map).__name__}")
    if block_map.ndim not in (3, 4):
        raise ValueError(f"block_map must have 3 or 4 dimensions, got shape {list(block_map.shape)}")
    return block_map[None] if block_map.ndim == 3 else block_map


def _checked_map(call: Map) -> tuple[AnyTensor, int]:
    mask = batched_map(call.block_map)
    return mask.to(dtype=torch.bool), mask.shape[0] if call.batch is None else call.batch


def _checked_top(call: Top) -> Top:
    check_strided("scores", call.scores, ("batch", "heads", "rows", "columns"), FLOATS, lacking=ANY_FLOAT)
    check_integer("topk", call.topk, 0)
    return Top(call.scores, min(call.topk, call.scores.shape[3]))


def _plan_top_mask(plan: Plan, call: Top) -> Operand:
    scores, topk = _checked_top(call)
    mask = _new_mask(scores, topk)
    _PATHS.build(plan, SelectTop(with_contiguous_rows(scores), int(topk), mask.view(torch.uint8)))
    return mask


torch.library.define(add_op_namespace_prefix("top_mask"), "(Tensor scores, SymInt topk) -> Tensor")
torch.library.define(add_op_namespace_prefix("select_by_mask"), "(Tensor mask, SymInt batch) -> (Tensor, Tensor)")
torch.library.define(
    add_op_namespace_prefix("select_by_indices"),
    "(Tensor indices, Tensor counts, SymInt key_blocks) -> (Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("top_mask"))
def _new_mask(scores: AnyTensor, topk: int) -> AnyTensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


@torch.library.register_fake(add_op_namespace_prefix("select_by_mask"))
def _new_map_selection(mask: AnyTensor, batch: int) -> Selection:
    return _new_selection(mask, (batch, *mask.shape[1:3]), mask.shape[3])


@torch.library.register_fake(add_op_namespace_prefix("select_by_indices"))
def _new_list_selection(indices: AnyTensor, counts: AnyTensor, key_blocks: int) -> Selection:
    return _new_selection(indices, counts.shape, torch.sym_min(indices.shape[3], key_blocks))


def _new_selection(like: AnyTensor, rows: tuple[int, ...], width: int) -> Selection:
    return Selection(like.new_empty((*rows, width), dtype=torch.int32), like.new_empty(rows, dtype=torch.int32))


TOP_MASK: Operation = Operation(
    Top,
    _plan_top_mask,
    lambda call: ops.top_mask.default(*_checked_top(call)),
    differentiate=lambda call: TOP_MASK(Top(call.scores.detach(), call.topk)),
)
LIST_MAP = Operation(
    Map,
    lambda plan, call: tuple(select_by_mask(plan, *_checked_map(call))),
    lambda call: ops.select_by_mask.default(*_checked_map(call)),
)
_SORT_LISTS = Operation(Lists, select_by_indices)

torch.library.impl(add_op_namespace_prefix("top_mask"), "default", lambda *call: TOP_MASK.run(Top(*call)))
torch.library.impl(add_op_namespace_prefix("select_by_mask"), "default", lambda *call: LIST_MAP.run(Map(*call)))
torch.library.impl(add_op_namespace_prefix("select_by_indices"), "default", lambda *call: _SORT_LISTS.run(Lists(*call)))

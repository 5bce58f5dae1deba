"""Launches of the selection kernels."""

from ..._runtime import Options, Plan, Strided, cdiv, is_aligned, unaligned, varying
from ..op import ListMarked, MarkListed, SelectTop
from .lists import list_marked, mark_listed
from .topk import Shape, select_by_passes, select_in_registers

_MOST_COLUMNS_IN_REGISTERS = 16384


def build(plan: Plan, call: SelectTop | ListMarked | MarkListed) -> None:
    if isinstance(call, SelectTop):
        _select_top(plan, call)
    elif isinstance(call, ListMarked):
        _list_marked(plan, call)
    else:
        _mark_listed(plan, call)


def _select_top(plan: Plan, call: SelectTop) -> None:
    if not call.result.numel():
        return
    batch, heads, rows, columns = call.scores.shape
    scores, shape = (
        Strided.of_rows(call.scores),
        Shape(batch * heads * rows, heads, rows, columns, call.result.shape[3]),
    )
    common = {"result": call.result, "shape": shape, "topk": call.topk}
    if columns > _MOST_COLUMNS_IN_REGISTERS:
        plan.launch(select_by_passes, (shape.total,), Options(warps=8), scores=scores, **common, LANES=4096)
        return
    # A lane holds 32 columns. Short rows share a warp, and long ones give each thread two lanes.
    lane_bits = 1 if columns <= 64 else max((columns - 1).bit_length() - 5, 5)
    rows_at_once = max(32 >> lane_bits, 1)
    # Where every row is aligned to four columns, a lane reads and writes four at once.
    has_runs = columns % 4 == 0 and is_aligned(call.scores, to=4 * call.scores.element_size())
    plan.launch(
        select_in_registers,
        (cdiv(shape.total, rows_at_once),),
        Options(warps=max(2**lane_bits // 64, 1)),
        scores=Strided(unaligned(call.scores), varying(scores.strides)),  # RUN_BITS says all that matters of these
        **common,
        ROWS=rows_at_once,
        LANE_BITS=lane_bits,
        RUN_BITS=2 if has_runs else 0,
    )


def _list_marked(plan: Plan, call: ListMarked) -> None:
    (indices, counts), (_, heads, rows, columns) = call.selection, call.mask.shape
    plan.launch(
        list_marked,
        (counts.numel(),),
        Options(warps=1),
        mask=Strided.of_rows(call.mask),
        indices=indices,
        counts=counts,
        heads=heads,
        rows=rows,
        columns=columns,
        width=indices.shape[3],
    )


def _mark_listed(plan: Plan, call: MarkListed) -> None:
    indices, counts, columns = call.lists
    batch, heads, rows, width = indices.shape
    if columns and width:
        plan.launch(
            mark_listed,
            (batch * heads * rows,),
            Options(warps=1),
            indices=indices,
            counts=counts,
            mask=call.mask,
            rows=rows,
            columns=columns,
            width=width,
            TRANSPOSED=call.transposed,
        )

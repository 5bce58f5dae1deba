"""Which calls the Hopper kernels of variable-length attention take, and their launches."""

from typing import Any

from triton.experimental.gluon import language as gl

from ..._runtime import Descriptor, Device, Operand, Options, Plan, is_aligned
from ..calls import Backward, Call, Forward
from ..sequences import spread
from ..statistics import statistics_shape
from . import forward
from .key_gradients import STATISTICS, differentiate_keys
from .protocol import LEAD, OWN, ROWS, TAIL
from .query_gradient import differentiate_queries

_LAYOUT = gl.NVMMASharedLayout(128, 16, rank=4)
# Three warpgroups share 504 registers a thread, and the loader needs 24.
_OPTIONS = Options(warps=4, registers=168)


def declines(work: Forward | Backward, device: Device) -> str | None:
    """A descriptor cannot be empty or broadcast, and the statistics' coordinate has 32 bits."""
    q, k, v = work.call[:3]
    if q.shape[2] not in (128, 192) or v.shape[2] != 128:
        return f"q and v have {q.shape[2]} and {v.shape[2]} channels, not 128 or 192, and 128"
    heads, kinds, length = statistics_shape(work.call)
    if heads * kinds * length >= 2**31:
        return f"{heads} heads of {length} tokens, with each sequence's padding, need offsets beyond 32 bits"
    if k.shape[0] == 0:
        return "k has no tokens"
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not is_aligned(x):
            return f"{name}, with strides {x.stride()}, has rows that are not aligned to 16 bytes"
        if 0 in _strides(x):
            return f"{name} is broadcast, with strides {x.stride()}"
    return None


def build(plan: Plan, work: Forward | Backward) -> None:
    call = work.call
    if isinstance(work, Forward):
        inputs = _inputs(call, ROWS.value, forward.STEP.value)
        _launch(plan, forward.attend_queries, call, call.q, **inputs, out=work.out, lse=work.lse)
        return
    keys, queries = choose_steps(call.q.shape[2])
    inputs = _inputs(call, ROWS.value, keys) | {"grad": _describe(work.grad, ROWS.value)}
    _launch(plan, differentiate_queries, call, call.q, **inputs, statistics=work.statistics, dq=work.dq)

    inputs = _inputs(call, queries, ROWS.value) | {"grad": _describe(work.grad, queries)}
    statistics = Descriptor(work.statistics.view(-1), [queries], STATISTICS.value)
    _launch(plan, differentiate_keys, call, call.k, **inputs, statistics=statistics, dk=work.dk, dv=work.dv)


def choose_steps(head_dim: int) -> tuple[int, int]:
    """How many keys dq's kernel takes at a time, and how many queries dk's does: the most that registers allow."""
    return (128, 64) if head_dim == 128 else (64, 32)


def _launch(plan: Plan, kernel: Any, call: Call, own: Operand, **tensors: Any) -> None:
    programs, tiling = spread(call, own, OWN.value)
    plan.launch(kernel, programs, _OPTIONS, tiling=tiling, scale=call.scale, **tensors)


def _inputs(call: Call, query_rows: int, key_rows: int) -> dict[str, tuple[Descriptor, ...]]:
    return {"q": _describe(call.q, query_rows), "k": _describe(call.k, key_rows), "v": _describe(call.v, key_rows)}


def _strides(x: Operand) -> list[int]:
    """Of tokens and heads. An axis of one element may have any stride, which a descriptor might refuse."""
    return [x.stride(dim) if x.shape[dim] > 1 else x.shape[2] for dim in (0, 1)]


def _describe(x: Operand, rows: int) -> tuple[Descriptor, ...]:
    """One for each piece."""
    (tokens, heads, dim), (token_stride, head_stride) = x.shape, _strides(x)
    # An empty last sequence starts at `tokens`, but has no tile to load.
    view = x.as_strided((heads, tokens, tokens, dim), (head_stride, token_stride, token_stride, 1))
    widths = (LEAD, TAIL) if dim > LEAD.value else (LEAD,)
    return tuple(Descriptor(view, [1, 1, rows, width.value], _LAYOUT) for width in widths)

"""Which calls the Hopper kernels of variable-length attention take, and their launches."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime import (
    Descriptor,
    Device,
    Operand,
    Options,
    Plan,
    cdiv,
    is_aligned,
    unaligned,
    varying,
)
from ..calls import Backward, Call, Forward
from ..parts import in_parts, plan_merge
from ..pieces import by_head, cut_channels
from ..sequences import most_tiles, sequences_of
from ..shapes import Shape
from ..statistics import COUNTERS, plan_statistics
from . import variants
from .forward import attend_queries
from .key_gradients import differentiate_keys
from .protocol import ROWS, piece_layout
from .query_gradient import differentiate_queries
from .results import Extent
from .schedule import MOST_ITEMS, Schedule, clear_counter
from .sharing import Sharing, share
from .short import attend_short, differentiate_short
from .variants import Variant, piece_widths

# Under half of L2, since each of its two partitions keeps its own copy of what all multiprocessors read.
_CACHED_BYTES = 20 << 20


def declines(work: Forward | Backward, device: Device) -> str | None:
    call = work.call
    if call.k.shape[0] == 0:  # a descriptor cannot be empty
        return "k has no tokens"
    # Packing heads at most doubles them, and only a few tiles are ever cut into parts.
    tiles = most_tiles(call, call.q.shape[0] + call.k.shape[0], ROWS.value) * call.q.shape[1]
    if tiles >= MOST_ITEMS.value:
        return f"there may be {tiles} tiles, not under {MOST_ITEMS.value}"
    return None


def build(plan: Plan, work: Forward | Backward) -> None:
    q, k, v = map(_readable, work.call[:3])
    call = work.call._replace(q=q, k=k, v=v)
    if isinstance(work, Forward):
        _attend(plan, work._replace(call=call), Shape.of(call))
    else:
        _differentiate(plan, work._replace(call=call), Shape.of(call))


def _attend(plan: Plan, work: Forward, shape: Shape) -> None:
    variant = variants.for_attention(shape, plan.device)
    sharing = share(shape, variant, plan.device)
    counter = work.lse.view(torch.int32)  # a stand-in, which is never touched
    if variant.short:
        counter = plan.empty((COUNTERS.value,), torch.int32)
        _launch_short(plan, attend_short, work.call, variant.short, counters=counter, out=work.out, lse=work.lse)
    elif sharing.is_queued:
        counter = plan.empty((1,), torch.int32)
        plan.launch(clear_counter, (1,), Options(warps=1), counter=counter)
    out, lse = (in_parts(plan, x, sharing.parts) for x in (work.out, work.lse))
    _launch(plan, attend_queries, work.call, variant, sharing, counter, out=out.view(torch.uint8), lse=lse)
    plan_merge(plan, out, work.out, lse, work.lse)


def _differentiate(plan: Plan, work: Backward, shape: Shape) -> None:
    call, counters = work.call, plan.empty((COUNTERS.value,), torch.int32)
    given = {"grad": _readable(work.grad), "statistics": plan_statistics(plan, work, counters)}

    variant = variants.for_query_gradient(shape, plan.device)
    sharing = share(shape, variant, plan.device)
    if variant.short:
        tensors = {"grad": work.grad, "statistics": given["statistics"], "dq": work.dq, "dk": work.dk, "dv": work.dv}
        _launch_short(plan, differentiate_short, call, variant.short, counters=counters, **tensors)
    dq = in_parts(plan, work.dq, sharing.parts)
    _launch(plan, differentiate_queries, call, variant, sharing, counters, **given, dq=dq.view(torch.uint8))

    passes = variants.for_key_gradients(shape, variant.short)
    sharing = share(shape, passes[0], plan.device)
    dk, dv = (in_parts(plan, x, sharing.parts) for x in (work.dk, work.dv))
    for number, variant in enumerate(passes, 1):
        results = {"dk": dk.view(torch.uint8), "dv": dv.view(torch.uint8)}
        _launch(plan, differentiate_keys, call, variant, sharing, counters[number:], **given, **results)
    for partials, result in ((dq, work.dq), (dk, work.dk), (dv, work.dv)):
        plan_merge(plan, partials, result)


def _launch(
    plan: Plan, kernel: Any, call: Call, variant: Variant, sharing: Sharing, counter: Operand, **tensors: Any
) -> None:
    band, step = (ROWS.value // variant.pack, variant.pack), (variant.step, 1)
    own, q_box, k_box = (call.k, step, band) if variant.of_keys else (call.q, band, step)
    tensors |= {"q": _describe(call.q, q_box), "k": _describe(call.k, k_box), "v": _describe(call.v, k_box)}
    if "grad" in tensors:
        tensors["grad"] = _describe(tensors["grad"], q_box)
    schedule = Schedule(
        sequences=sequences_of(call),
        units=sharing.units,
        parts=sharing.parts,
        cached_rows=_CACHED_BYTES // (2 * (variant.key_dim + variant.value_dim)),
        counter=unaligned(counter),
        is_queued=int(sharing.is_queued),
    )
    plan.launch(
        kernel,
        (plan.device.multiprocessors * variant.residents,),
        Options(warps=4, registers=variant.mean_registers, overlaps=True),
        schedule=varying(schedule),
        scale=call.scale,
        extent=varying(Extent(sharing.parts, *own.shape[:2])),
        VARIANT=variant,
        **tensors,
    )


def _launch_short(plan: Plan, kernel: Any, call: Call, size: int, **tensors: Operand) -> None:
    keys, values = cut_channels(int(call.k.shape[2])), cut_channels(int(call.v.shape[2]))
    heads = (call.q if kernel is attend_short else call.k).shape[1]
    warps = size // 16 * (1 if kernel is attend_short else 2) * (1 if keys.width + values.width <= 256 else 2)
    plan.launch(
        kernel,
        ((call.q_offsets.shape[0] - 1) * heads,),
        Options(warps=warps, stages=1),
        sequences=sequences_of(call),
        heads=heads,
        q=by_head(call.q),
        k=by_head(call.k),
        v=by_head(call.v),
        scale=call.scale,
        **tensors,
        KEYS=keys,
        VALUES=values,
        SIZE=size,
    )


def _readable(x: Operand) -> Operand:
    """TMA needs rows that are aligned to 16 bytes, and not broadcast. Copying costs far less than doing without it."""
    if is_aligned(x) and 0 not in _strides(x):
        return x
    tokens, heads, dim = x.shape
    copy = x.new_empty(tokens, heads, cdiv(dim, 8) * 8)[..., :dim]
    x.buffer.plan.call(Tensor.copy_, copy, x)
    return copy


def _strides(x: Operand) -> list[int]:
    """Of tokens and heads. An axis of one element may have any stride, which a descriptor might refuse."""
    return [x.stride(dim) if x.shape[dim] > 1 else 256 for dim in (0, 1)]


def _describe(x: Operand, box: tuple[int, int]) -> tuple[Descriptor, ...]:
    """One for each piece. `box` is a tile's positions and heads."""
    (tokens, heads, dim), (token_stride, head_stride) = x.shape, _strides(x)
    # An empty last sequence starts at `tokens`, but has no tile to load.
    view = x.as_strided((tokens, tokens, heads, dim), (token_stride, token_stride, head_stride, 1))
    return tuple(Descriptor(view, [1, *box, width], piece_layout(width, 4)) for width in piece_widths(int(dim)))

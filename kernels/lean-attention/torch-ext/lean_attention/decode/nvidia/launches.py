"""The streaming kernel's limits and form, and the launches of any Gluon kernel with its merge."""

import math
from typing import Any, NamedTuple

import torch

from ..._runtime import Device, Operand, Options, Plan, cdiv, varying
from ..arguments import alignment_of, caches_of, channels_for, count_tiles
from ..call import Call, Lean
from ..rounds import Round, divide, merged_at_once
from ..schedule import TILE_HEADS, Tiling
from .merge import MergeForm, merge_few, merge_lean, merge_splits
from .rows import LONGEST_ROW, End
from .streaming import Form, attend_lean

_FEW_CHANNELS = 32  # for a program of `merge_few`, after the streaming kernel


class Choice(NamedTuple):
    kernel: Any
    options: Options
    tiling: Tiling
    arguments: dict[str, Any]  # that only this kernel takes
    fills_registers: bool = False  # so that no program of the merge can start beside it


def _alignment(call: Call, *tensors: Operand) -> int:
    """Of rows' ends as well as their starts."""
    sizes = call.operands.q.shape[2], call.out.shape[2]
    return math.gcd(alignment_of(call, tensors), *(size * tensors[-1].element_size() for size in sizes))


def declined_by_all(call: Call) -> str | None:
    q, k = call.operands.q, call.operands.k
    if q.dtype == torch.float32:
        return "q is float32, not float16 or bfloat16"
    if call.operands.score_mod_key:
        return "score_mod is given"
    if call.operands.kv_format == "e4m3fnuz":
        return "the cache is float8_e4m3fnuz"
    # Steps without tokens read slot 0, and slot numbers travel as 32 bits.
    if not 0 < k.shape[0] < 2**31:
        return f"the cache has {k.shape[0]} slots, not from 1 to 2**31 - 1"
    return None


def declined_by_streaming(call: Call, besides: str = "") -> str | None:
    """`besides` says why no other kernel takes wider heads."""
    key_size, value_size = call.operands.q.shape[2], call.out.shape[2]
    if max(key_size, value_size) > 128:
        return f"keys and values have {key_size} and {value_size} channels, over 128{besides}"
    if call.dense is not None and call.dense.mask is not None and call.dense.mask.shape[1] > 1:
        return "the mask has a row for each head"
    return None


def add_launches(plan: Plan, call: Call, choice: Choice) -> None:
    programs, rounds = divide(plan, call, choice.tiling, _has_few_requests(call, choice, plan.device))
    follows_a_launch = bool(plan.steps) and plan.steps[-1] in plan.launches  # such as a listing of slots
    options = choice.options._replace(overlaps=plan.device.overlaps and follows_a_launch)
    for arguments in rounds:
        # The merge's programs would crowd onto any multiprocessor that had none of these, even one without work.
        launched = max(programs, plan.device.multiprocessors) if arguments.work.are_few else programs
        plan.launch(choice.kernel, (launched,), options, **arguments._asdict(), **choice.arguments)
        _add_merge(plan, call, choice, arguments, programs)


def streaming(plan: Plan, call: Call) -> Choice:
    given, device = call.operands, plan.device
    key_size, value_size, size = given.q.shape[2], call.out.shape[2], given.k.element_size()
    dim, kv_heads = 64 if max(key_size, value_size) <= 64 else 128, _kv_heads_in_a_tile(call, device)
    alignment = _alignment(call, *caches_of(call))
    form = Form(
        dim=dim,
        key_size=key_size,
        value_size=value_size,
        alignment=alignment,
        query_alignment=_alignment(call, given.q),
        shifts=alignment < 4,
        kv_heads=kv_heads,
        heads=8 if call.group <= 8 else 16,
        tokens=4096 // (dim * size),  # 64 KB in flight cover the memory's latency; twice that is slower
        key_run=16 // size,
        value_run=min(16 // size, dim // 8),
        kv_format=given.kv_format,
        converts_fp8=device.capability >= 89,
        overlaps=device.overlaps,
        has_cap=given.logit_cap > 0,
    )
    overruns = form.shifts and any(x.buffer.nbytes % 16 for x in caches_of(call))
    tiling = Tiling(TILE_HEADS.value, kv_heads, 64 // kv_heads, 128 // kv_heads)
    ends = _ends(plan, call) if overruns else (None, None)
    return Choice(attend_lean, Options(warps=8), tiling, {"ends": ends, "FORM": form})


def _ends(plan: Plan, call: Call) -> tuple[End, ...]:
    k = call.operands.k
    v = k[..., : call.out.shape[2]] if call.values_from_keys else call.operands.v
    queries, *between = call.dense[:3] if call.dense else (1, 0, 0)
    ends = []
    for x, stride in zip((k, v), between, strict=True):
        last = sum((size - 1) * step for size, step in zip(x.shape, x.strides, strict=True))
        last += (call.out.shape[0] // queries - 1) * stride
        ends.append(End(varying(last), plan.empty((2 * LONGEST_ROW.value,), torch.uint8)))
    return tuple(ends)


def _kv_heads_in_a_tile(call: Call, device: Device) -> int:
    """With several, fewer requests end in each program. That pays once every program would see an end."""
    batch, kv_heads = call.out.shape[0], call.operands.k.shape[1]
    if call.dense or not isinstance(call.algorithm, Lean) or batch * kv_heads < device.multiprocessors:
        return 1
    return next((n for n in (8, 4, 2) if kv_heads % n == 0 and n * call.group <= TILE_HEADS.value), 1)


def _has_few_requests(call: Call, choice: Choice, device: Device) -> bool:
    """Whether they have many parts each. Beside the streaming kernel, all of the merge's programs must also fit."""
    (batch, heads, value_dim), room = call.out.shape, device.multiprocessors
    fits = choice.fills_registers or batch * heads * cdiv(value_dim, _FEW_CHANNELS) <= room
    return isinstance(call.algorithm, Lean) and fits and 8 * batch * count_tiles(call, choice.tiling) <= room


def _widened(form: MergeForm, heads: int) -> MergeForm:
    """With at least so many heads in a program, whose warps then take more channels of fewer parts."""
    return form._replace(parts=form.parts * form.heads // heads, heads=heads) if heads > form.heads else form


def _add_merge(plan: Plan, call: Call, choice: Choice, merged: Round, programs: int) -> None:
    (_, heads, value_dim), (inputs, outputs, partials, work) = call.out.shape, merged
    overlaps, channels = plan.device.overlaps, max(channels_for(value_dim), 128)
    options = Options(8 if channels > 128 else 4, overlaps=overlaps)
    # A warp takes 128 channels of 16 parts.
    form = MergeForm(value_dim, 16, 128 * options.warps // channels, channels, overlaps)
    finding = {"indptr": inputs.indptr, "work": work}
    if partials is None:
        kernel, arguments, form = merge_splits, finding | {"heads": heads}, _widened(form, work.tile_heads // 16)
        count = merged_at_once(work, cdiv(heads, form.heads), plan.device)
    else:
        group = call.group * choice.tiling.kv_heads
        heads = min(group, work.tile_heads)
        arguments = {"partials": partials, "group": group, "TILE_HEADS": work.tile_heads}
        if work.are_few:
            kernel, count, arguments = merge_few, work.stop * work.tiles, arguments | finding
            if not choice.fills_registers:  # with so few registers, it starts beside the streaming kernel
                form = MergeForm(value_dim, 64, 1, _FEW_CHANNELS, overlaps)
                options = options._replace(registers=32 if overlaps else None)
        else:
            kernel, count, form = merge_lean, programs, _widened(form, work.tile_heads // 8)
            turns = 4 if work.tile_heads == 64 else 1  # or they would start in several waves, even with no work
            form, count, arguments = form._replace(turns=turns), cdiv(programs, turns), arguments | {"owners": programs}
    grid = count, cdiv(heads, form.heads), cdiv(value_dim, form.channels)
    plan.launch(kernel, grid, options, outputs=outputs, **arguments, FORM=form)

"""Which calls the Hopper kernels take, and their launches."""

import math
from typing import Any

import torch

from ..._runtime import Device, Options, Plan, cdiv
from ..arguments import alignment_of, channels_for, count_tiles
from ..call import Call, Lean, SplitK
from ..rounds import Round, divide
from ..schedule import TILE_HEADS, Tiling
from .kernel import Form, attend_lean
from .latent import protocol
from .latent.kernel import attend_latent
from .merge import MergeForm, merge_few, merge_lean, merge_splits

Choice = tuple[Any, Options, Tiling, tuple]  # a kernel first, and its form last
_FEW_CHANNELS = 32  # for a program of `merge_few`, after the streaming kernel


def _is_latent(call: Call) -> bool:
    value_size = call.out.shape[2]
    return call.values_from_keys and value_size in (256, 512) and call.operands.q.shape[2] - value_size in (0, 32, 64)


def _alignment(call: Call) -> int:
    """Of rows' ends as well as their starts."""
    size = call.operands.k.element_size()
    return math.gcd(alignment_of(call), call.operands.q.shape[2] * size, call.out.shape[2] * size)


def declines(call: Call, device: Device) -> str | None:
    q, k = call.operands.q, call.operands.k
    if isinstance(call.algorithm, SplitK) and not _is_latent(call):
        return "this call is split-K (see enable_lean and lean_locks), and not MLA"
    if q.dtype == torch.float32:
        return "q is float32, not float16 or bfloat16"
    if max(q.shape[2], call.out.shape[2]) > 128 and not _is_latent(call):
        sizes = f"{q.shape[2]} and {call.out.shape[2]} channels"
        return f"keys and values have {sizes}, over 128, and the values are not the keys' first 256 or 512"
    if call.operands.score_mod_key:
        return "score_mod is given"
    if call.operands.kv_format == "e4m3fnuz":
        return "the cache is float8_e4m3fnuz"
    # Steps without tokens read slot 0, and slot numbers travel as 32 bits.
    if not 0 < k.shape[0] < 2**31:
        return f"the cache has {k.shape[0]} slots, not from 1 to 2**31 - 1"
    if _alignment(call) < (least := 16 if _is_latent(call) else 4):
        return f"the rows of the queries, keys or values do not all start and end on multiples of {least} bytes"
    if call.dense is not None and call.dense.mask is not None and call.dense.mask.shape[1] > 1:
        return "the mask has a row for each head"
    return None


def build(plan: Plan, call: Call) -> None:
    kernel, options, tiling, form = _latent(call) if _is_latent(call) else _streaming(call, plan.device)
    options = options._replace(overlaps=bool(plan.steps) and plan.steps[-1] in plan.launches)  # with a listing of slots
    programs, rounds = divide(plan, call, tiling, _has_few_requests(call, tiling, plan.device))
    for arguments in rounds:
        # The merge's programs would crowd onto any multiprocessor that had none of these, even one without work.
        launched = max(programs, plan.device.multiprocessors) if arguments.work.are_few else programs
        plan.launch(kernel, (launched,), options, **arguments._asdict(), FORM=form)
        _add_merge(plan, call, arguments, programs, call.group * tiling.kv_heads)


def _latent(call: Call) -> Choice:
    given, lead = call.operands, call.out.shape[2]
    heads = 16 if call.group <= 16 else 32 if call.group <= 32 else 64
    # The registers of the scorer and the loader. The accumulator, with these warps, has all that are left.
    if heads < 64:
        options, roles, tiling = Options(warps=4, registers=168), (112, 168), Tiling(heads)
    else:
        options, tiling = Options(warps=8, registers=128), Tiling(heads, request_cells=160)
        roles = (88, 104) if given.kv_format else (96, 64)
    form = protocol.Form(lead, given.q.shape[2] - lead, heads, heads < 64, given.kv_format, given.logit_cap > 0, *roles)
    return attend_latent, options, tiling, form


def _streaming(call: Call, device: Device) -> Choice:
    given = call.operands
    key_size, value_size, size = given.q.shape[2], call.out.shape[2], given.k.element_size()
    dim, kv_heads = 64 if max(key_size, value_size) <= 64 else 128, _kv_heads_in_a_tile(call, device)
    form = Form(
        dim=dim,
        key_size=key_size,
        value_size=value_size,
        alignment=_alignment(call),
        kv_heads=kv_heads,
        heads=8 if call.group <= 8 else 16,
        tokens=4096 // (dim * size),  # 64 KB in flight cover the memory's latency; twice that is slower
        key_run=16 // size,
        value_run=min(16 // size, dim // 8),
        kv_format=given.kv_format,
        has_cap=given.logit_cap > 0,
    )
    return attend_lean, Options(warps=8), Tiling(TILE_HEADS.value, kv_heads, 64 // kv_heads, 128 // kv_heads), form


def _kv_heads_in_a_tile(call: Call, device: Device) -> int:
    """With several, fewer requests end in each program. That pays once every program would see an end."""
    batch, kv_heads = call.out.shape[0], call.operands.k.shape[1]
    if call.dense or not isinstance(call.algorithm, Lean) or batch * kv_heads < device.multiprocessors:
        return 1
    return next((n for n in (8, 4, 2) if kv_heads % n == 0 and n * call.group <= TILE_HEADS.value), 1)


def _has_few_requests(call: Call, tiling: Tiling, device: Device) -> bool:
    """Whether they have many parts each. Beside the streaming kernel, all of the merge's programs must also fit."""
    (batch, heads, value_dim), room = call.out.shape, device.multiprocessors
    fits = _is_latent(call) or batch * heads * cdiv(value_dim, _FEW_CHANNELS) <= room
    return isinstance(call.algorithm, Lean) and fits and 8 * batch * count_tiles(call, tiling) <= room


def _widened(form: MergeForm, heads: int) -> MergeForm:
    """With at least so many heads in a program, whose warps then take more channels of fewer parts."""
    return form._replace(parts=form.parts * form.heads // heads, heads=heads) if heads > form.heads else form


def _add_merge(plan: Plan, call: Call, merged: Round, programs: int, group: int) -> None:
    (_, heads, value_dim), (inputs, outputs, partials, work) = call.out.shape, merged
    channels, options = max(channels_for(value_dim), 128), Options(8 if _is_latent(call) else 4, overlaps=True)
    # A warp takes 128 channels of 16 parts.
    form = MergeForm(value_dim, 16, 128 * options.warps // channels, channels)
    finding = {"indptr": inputs.indptr, "work": work}
    if partials is None:
        kernel, count, arguments = merge_splits, work.stop - work.start, finding | {"heads": heads}
        form = _widened(form, work.tile_heads // 16)
    else:
        heads = min(group, work.tile_heads)
        arguments = {"partials": partials, "group": group, "TILE_HEADS": work.tile_heads}
        if work.are_few:
            kernel, count, arguments = merge_few, work.stop * work.tiles, arguments | finding
            if not _is_latent(call):  # with so few registers, it starts beside the streaming kernel
                form, options = MergeForm(value_dim, 64, 1, _FEW_CHANNELS), options._replace(registers=32)
        else:
            kernel, count, form = merge_lean, programs, _widened(form, work.tile_heads // 8)
    grid = count, cdiv(heads, form.heads), cdiv(value_dim, form.channels)
    plan.launch(kernel, grid, options, outputs=outputs, **arguments, FORM=form)

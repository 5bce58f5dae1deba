"""Which calls the Hopper kernel takes, and its launches."""

import torch

from ..._runtime import Device, Options, Plan, is_aligned
from ..arguments import lean_arguments
from ..call import Call, SplitK
from ..merge import add_lean_merge
from .kernel import Form, attend_lean


def declines(call: Call, device: Device) -> str | None:
    q, k, v = call.operands.q, call.operands.k, call.operands.v
    if isinstance(call.algorithm, SplitK):
        return "it has only Lean, and this call is split-K (see enable_lean, lean_locks and batch_invariant)"
    if q.dtype == torch.float32:
        return "q is float32, not float16 or bfloat16"
    if q.shape[2] not in (64, 128) or v.shape[2] != q.shape[2]:
        return f"keys and values have {q.shape[2]} and {v.shape[2]} channels, not both 64 or both 128"
    if call.operands.score_mod_key:
        return "score_mod is given"
    if call.values_from_keys:
        return "has_mla is set"
    if call.operands.kv_format == "e4m3fnuz":
        return "the cache is float8_e4m3fnuz"
    # Steps without tokens read slot 0, and slot numbers travel as 32 bits.
    if not 0 < k.shape[0] < 2**31:
        return f"the cache has {k.shape[0]} slots, not from 1 to 2**31 - 1"
    for name, tensor in (("queries", q), ("keys", k), ("values", v)):
        if not is_aligned(tensor):
            return f"the {name}' address or strides {tensor.strides} are not multiples of 16 bytes"
    if call.dense is not None:
        _, k_stride, v_stride, mask = call.dense
        if k_stride * k.element_size() % 16 or v_stride * v.element_size() % 16:
            return f"the strides between sequences, {k_stride} and {v_stride}, are not multiples of 16 bytes"
        if mask is not None and mask.shape[1] > 1:
            return "the mask has a row for each head"
    return None


def build(plan: Plan, call: Call) -> None:
    given = call.operands
    dim, size = given.q.shape[2], given.k.element_size()
    heads = 8 if call.group <= 8 else 16
    # 64 KB of keys and values in flight cover the memory's latency; twice that is slower.
    tokens = 4096 // (dim * size)
    form = Form(dim, heads, tokens, 16 // size, min(16 // size, dim // 8), given.kv_format, given.logit_cap > 0)
    arguments, programs = lean_arguments(call)
    plan.launch(attend_lean, (programs,), Options(warps=8), **arguments._asdict(), FORM=form)
    add_lean_merge(plan, call, arguments, programs)

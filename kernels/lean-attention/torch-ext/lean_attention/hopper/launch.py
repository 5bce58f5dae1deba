"""Which calls the Hopper kernel takes, and its launch."""

import torch

from ..call import Call
from .kernel import Form, attend_lean


def can_attend(call: Call) -> bool:
    q, k, v = call.q, call.k, call.v
    if q.dtype == torch.float32 or q.shape[2] not in (64, 128) or v.shape[2] != q.shape[2]:
        return False
    if call.score_mod is not None or call.values_from_keys or call.kv_format == "e4m3fnuz":
        return False
    # Steps without tokens read slot 0, and slot numbers travel as 32 bits.
    if not 0 < min(k.shape[0], v.shape[0]) < 2**31:
        return False
    return all((t.data_ptr() | (t.stride(0) | t.stride(1)) * t.element_size()) % 16 == 0 for t in (q, k, v))


def lean(call: Call, programs: int, arguments: tuple) -> None:
    dim, size = call.q.shape[2], call.k.element_size()
    heads = 8 if call.q.shape[1] <= 8 * call.k.shape[1] else 16
    # 64 KB of keys and values in flight cover the memory's latency; twice that is slower.
    tokens = 4096 // (dim * size)
    form = Form(dim, heads, tokens, 16 // size, min(16 // size, dim // 8), call.kv_format, call.logit_cap > 0)
    attend_lean[(programs,)](*arguments, form, num_warps=8, enable_fp_fusion=True)

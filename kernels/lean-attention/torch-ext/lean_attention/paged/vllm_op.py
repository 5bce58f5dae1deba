"""vLLM's call lists its slots as FlashAttention's does, and attends into the caller's tensors."""

from typing import Any

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import Operation, Plan
from ..decode.op import add_attention, lies_in_keys
from ..decode.operands import FP8_DTYPES, FP8_FORMATS, Operands, as_bytes
from .call import pool_of
from .portable.plan import Listing, add_listing
from .vllm_call import PagedForward, checked, in_pages


def _plan(plan: Plan, call: PagedForward) -> None:
    call = checked(call)
    k_pages, v_pages = in_pages(call.k_buffer, call.page_size), in_pages(call.v_buffer, call.page_size)
    k, v = pool_of(k_pages), pool_of(v_pages)
    before = (call.sliding_window or 0) - 1
    listing = Listing(k_pages, call.req_to_token, call.b_seq_len, call.q.shape[0], left=before, right=0)
    indptr, indices = add_listing(plan, listing)
    operands = Operands.plain(call.q, as_bytes(k), as_bytes(v), indptr, indices, call.sm_scale, call.logit_cap, None)
    v_factor = call.k_scale if call.is_mla else call.v_scale
    operands = operands._replace(kv_format=FP8_FORMATS.get(k.dtype, ""), k_factor=call.k_scale, v_factor=v_factor)
    # vLLM asks for batch invariance by asking for one split.
    from_keys, is_invariant = call.is_mla or lies_in_keys(v, k), call.num_kv_splits == 1
    add_attention(plan, operands, call.o, call.lse, from_keys=from_keys, is_invariant=is_invariant)


def _trace(call: PagedForward) -> None:
    q, k, v, *rest = checked(call)
    ops.forward_paged.default(FP8_FORMATS.get(k.dtype, ""), q, as_bytes(k), as_bytes(v), *rest)


_GROWING = ("req_to_token", "attn_logits", "num_kv_splits", "sm_scale")
PAGED_FORWARD = Operation(PagedForward, _plan, _trace, growing=_GROWING)

torch.library.define(
    add_op_namespace_prefix("forward_paged"),
    "(str kv_format, Tensor q, Tensor k_buffer, Tensor v_buffer, Tensor(a!) o, Tensor(b!) lse, Tensor req_to_token,"
    " Tensor b_seq_len, Tensor attn_logits, SymInt num_kv_splits, float sm_scale, SymInt page_size, float logit_cap,"
    " Tensor? k_scale, Tensor? v_scale, bool is_mla, SymInt sliding_window) -> ()",
)


@torch.library.register_fake(add_op_namespace_prefix("forward_paged"))
def _fake(*_: object) -> None:
    """It only writes to its arguments."""


@torch.library.impl(add_op_namespace_prefix("forward_paged"), "default")
def _run(kv_format: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    dtype = FP8_DTYPES.get(kv_format, k.dtype)
    PAGED_FORWARD.run(PagedForward(q, k.view(dtype), v.view(dtype), *rest))

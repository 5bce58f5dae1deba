"""SGLang's three entry points, which write into buffers that the caller owns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import launch
from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_number
from .buffers import check_buffers, check_lean_scratch
from .call import LeanScratch
from .operands import OPERANDS_SCHEMA, Operands, check_integer, check_operands

_CACHE_NAMES = ("k_buffer", "v_buffer")


def decode_attention_fwd(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor,
    attn_lse: Tensor,
    num_kv_splits: Tensor,
    max_kv_splits: int,
    sm_scale: float,
    k_scale: float,
    v_scale: float,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    use_pdl: bool = False,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    enable_lean: bool | None = None,
    lean_Mp: Tensor | None = None,
    lean_Lp: Tensor | None = None,
    lean_Op: Tensor | None = None,
    lean_locks: Tensor | None = None,
    uneven_batch: Tensor | None = None,
) -> None:
    """Attend one query token per request to its cached tokens, and write the result to `o`.

    Runs Lean if `enable_lean` is truthy and `lean_locks` is given, and split-K otherwise. See `decode_attention`
    for the arguments that the two share.

    Args:
        o: [batch, heads, d_v], in q's dtype or float32.
        attn_logits: float32 scratch [>= batch, heads, max_kv_splits, d_v].
        attn_lse: contiguous float32, addressed at `attn_logits`' offsets divided by d_v. Split-K writes the
            log-sum-exp of each non-empty chunk, without the sink. Lean writes every entry, and only their
            logsumexp over the splits has a meaning.
        num_kv_splits: int32 [>= batch], split-K's chunks for each request, clamped to [1, max_kv_splits].
        has_mla: take the values from the first d_v channels of the keys. Split-K with one query head for each
            KV head reads `v_buffer` regardless.
        use_pdl, page_size, uneven_batch: hints that change nothing. Indices are token slots at every page size.
        lean_Mp, lean_Lp, lean_Op: contiguous float32 scratch [P, 16], [P, 16] and [P, 16, d_v], for P programs.
        lean_locks: int32 [P], left as it is.
    """
    check_number("sm_scale", sm_scale)
    check_integer("page_size", page_size, least=1)
    operands = check_operands(
        _CACHE_NAMES, q, k_buffer, v_buffer, kv_indptr, kv_indices, sm_scale, k_scale, v_scale, logit_cap, sinks,
        xai_temperature_len, score_mod, aux_tensors,
    )  # fmt: skip
    check_buffers(operands, o, attn_logits, attn_lse, num_kv_splits, max_kv_splits)
    if attn_logits.shape[2] != max_kv_splits:
        raise ValueError(f"attn_logits must have max_kv_splits = {max_kv_splits} splits, got {attn_logits.shape[2]}")
    if enable_lean and lean_locks is not None:
        check_lean_scratch(operands, lean_Mp, lean_Lp, lean_Op, lean_locks)
        from_keys = _values_from_keys(has_mla, operands)
        ops.lean.default(o, attn_logits, attn_lse, lean_Mp, lean_Lp, lean_Op, from_keys, *operands)
    else:
        from_keys = _values_from_keys(has_mla and q.shape[1] != k_buffer.shape[1], operands)
        ops.split_k.default(o, attn_logits, attn_lse, num_kv_splits, max_kv_splits, from_keys, *operands)


def decode_attention_fwd_grouped(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor,
    attn_lse: Tensor,
    num_kv_splits: Tensor,
    max_kv_splits: int,
    sm_scale_withk: float,
    v_scale: float,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    use_pdl: bool = False,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    uneven_batch: Tensor | None = None,
) -> None:
    """The split-K of `decode_attention_fwd`, for any group size. `sm_scale_withk` is `sm_scale * k_scale`."""
    check_number("sm_scale_withk", sm_scale_withk)
    check_integer("page_size", page_size, least=1)
    operands = check_operands(
        _CACHE_NAMES, q, k_buffer, v_buffer, kv_indptr, kv_indices, sm_scale_withk, 1.0, v_scale, logit_cap, sinks,
        xai_temperature_len, score_mod, aux_tensors,
    )  # fmt: skip
    check_buffers(operands, o, attn_logits, attn_lse, num_kv_splits, max_kv_splits)
    from_keys = _values_from_keys(has_mla, operands)
    ops.split_k.default(o, attn_logits, attn_lse, num_kv_splits, max_kv_splits, from_keys, *operands)


def decode_attention_fwd_normal(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor,
    attn_lse: Tensor,
    num_kv_splits: Tensor,
    max_kv_splits: int,
    sm_scale_withk: float,
    v_scale: float,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    uneven_batch: Tensor | None = None,
) -> None:
    """`decode_attention_fwd_grouped` without `has_mla`."""
    decode_attention_fwd_grouped(
        q, k_buffer, v_buffer, o, kv_indptr, kv_indices, attn_logits, attn_lse, num_kv_splits, max_kv_splits,
        sm_scale_withk, v_scale, logit_cap, sinks, xai_temperature_len,
        page_size=page_size, score_mod=score_mod, aux_tensors=aux_tensors, uneven_batch=uneven_batch,
    )  # fmt: skip


def _values_from_keys(has_mla: bool, operands: Operands) -> bool:
    key_size, value_size = operands.k.shape[2], operands.v.shape[2]
    if has_mla and value_size > key_size:
        raise ValueError(f"has_mla needs v_buffer no wider than k_buffer, got {value_size} and {key_size} channels")
    return bool(has_mla)


torch.library.define(
    add_op_namespace_prefix("split_k"),
    "(Tensor(a!) out, Tensor(b!) attn_logits, Tensor(c!) attn_lse, Tensor num_kv_splits, SymInt max_kv_splits,"
    f" bool values_from_keys, {OPERANDS_SCHEMA}) -> ()",
)
torch.library.define(
    add_op_namespace_prefix("lean"),
    "(Tensor(a!) out, Tensor(b!) attn_logits, Tensor(c!) attn_lse, Tensor(d!) logs, Tensor(e!) records,"
    f" Tensor(f!) outputs, bool values_from_keys, {OPERANDS_SCHEMA}) -> ()",
)


@torch.library.register_fake(add_op_namespace_prefix("split_k"))
@torch.library.register_fake(add_op_namespace_prefix("lean"))
def _return_nothing(*_: object) -> None:
    """Both ops only write to their arguments."""


@torch.library.impl(add_op_namespace_prefix("split_k"), "default")
def _split_k(
    out: Tensor,
    attn_logits: Tensor,
    attn_lse: Tensor,
    num_kv_splits: Tensor,
    max_kv_splits: int,
    values_from_keys: bool,
    *operands: Any,
) -> None:
    if attn_logits.shape[2] > max_kv_splits:
        attn_logits = attn_logits[:, :, :max_kv_splits]
    launch.split_k(Operands(*operands).to_call(out, values_from_keys), attn_logits, attn_lse, num_kv_splits)


@torch.library.impl(add_op_namespace_prefix("lean"), "default")
def _lean(
    out: Tensor,
    attn_logits: Tensor,
    attn_lse: Tensor,
    logs: Tensor,
    records: Tensor,
    outputs: Tensor,
    values_from_keys: bool,
    *operands: Any,
) -> None:
    value_size = out.shape[2]
    if outputs.shape[2] > value_size:
        outputs = outputs.view(-1)[: logs.numel() * value_size].view(*logs.shape, value_size)
    call = Operands(*operands).to_call(out, values_from_keys)
    launch.lean(call, attn_logits, attn_lse, LeanScratch(logs, records, outputs))

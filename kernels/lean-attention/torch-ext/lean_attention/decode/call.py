"""A call of decode attention: as it is given, and as a path receives it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._runtime import AnyTensor, Operand

if TYPE_CHECKING:
    from .operands import Operands


class Decode(NamedTuple):
    """The arguments of `decode_attention`."""

    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    kv_indptr: AnyTensor
    kv_indices: AnyTensor
    sm_scale: float | None
    k_scale: float | AnyTensor
    v_scale: float | AnyTensor
    logit_cap: float
    sinks: AnyTensor
    xai_temperature_len: int
    score_mod_key: str
    aux: AnyTensor

    batch_invariant: bool
    out_dtype: torch.dtype | None
    return_lse: bool


class Forward(NamedTuple):
    """The arguments of SGLang's entry points. They begin as `Decode`'s do."""

    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    kv_indptr: AnyTensor
    kv_indices: AnyTensor
    sm_scale: float
    k_scale: float | AnyTensor
    v_scale: float | AnyTensor
    logit_cap: float
    sinks: AnyTensor
    xai_temperature_len: int
    score_mod_key: str
    aux: AnyTensor

    o: AnyTensor
    attn_logits: AnyTensor
    attn_lse: AnyTensor
    num_kv_splits: AnyTensor
    max_kv_splits: int
    lse_out: AnyTensor
    gate: AnyTensor
    gate_sinks: AnyTensor
    has_mla: bool
    use_pdl: bool
    stop_at_request_splits: bool
    page_size: int
    is_grouped: bool  # a direct call of split-K, whose `sm_scale_withk` is in `k_scale`
    enable_lean: bool | None
    lean_Mp: AnyTensor
    lean_Lp: AnyTensor
    lean_Op: AnyTensor
    lean_locks: AnyTensor


NO_LEAN = (None, None, None, None, None)  # a `Forward`'s last fields


class Lean(NamedTuple):
    """Its scratch: contiguous float32, with a row for each program."""

    logs: Operand  # [P, 16], the log-sum-exps of the request that a program joined midway
    records: Operand  # [P, 16], which request it began and did not finish
    outputs: Operand  # room for [P, 16, Dv], the outputs that go with `logs`


class SplitK(NamedTuple):
    counts: Operand  # each request's chunks


class Invariant(NamedTuple):
    """Split-K whose chunks follow from each request's length, on scratch that the path allocates."""


class Gate(NamedTuple):
    logits: Operand  # [>= B, H * Dv]
    sinks: Operand  # [>= B, H], in place of the operands' own


class Dense(NamedTuple):
    """Caches with no page table. Each query token is a request, and reads all of its sequence's tokens.

    The operands' `k` and `v` are then the first sequence's, and `kv_indptr` and `kv_indices` are None.
    """

    queries: int  # for each sequence
    k_stride: int  # from one sequence to the next
    v_stride: int
    mask: Operand | None  # [sequences or 1, H or 1, queries or 1, tokens]


class Call(NamedTuple):
    """Checked, and with all of its memory."""

    operands: "Operands"
    values_from_keys: bool  # then v gives only Dv
    out: Operand  # [B, H, Dv]
    attn_logits: Any  # [>= B, H, splits, Dv]; for an `Invariant`, this and the next are None
    attn_lse: Any  # addressed at attn_logits' offsets divided by Dv
    algorithm: Any  # a `Lean`, a `SplitK` or an `Invariant`
    lse_counts_sink: bool
    dense: Dense | None = None
    lse_out: Operand | None = None  # [B, H], for the log-sum-exp over all of a request's tokens
    gate: Gate | None = None

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.operands.q.shape[1] // self.operands.k.shape[1]

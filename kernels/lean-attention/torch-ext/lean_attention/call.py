"""One checked call of decode attention."""

from typing import Any, NamedTuple

from torch import Tensor


class Call(NamedTuple):
    q: Tensor  # [B, H, D]
    k: Tensor  # [slots, Hkv, D], in q's dtype or as uint8
    v: Tensor  # [slots, Hkv, Dv], likewise
    kv_format: str  # for uint8: "e4m3", "e5m2" or "e4m3fnuz"; otherwise empty
    values_from_keys: bool  # then v gives only Dv
    out: Tensor  # [B, H, Dv]
    kv_indptr: Tensor
    kv_indices: Tensor
    scale: float  # sm_scale * k_scale
    v_scale: float
    logit_cap: float
    sinks: Tensor | None
    temperature_len: int
    score_mod: Any  # a Triton function, or None
    aux: Tensor | None


class LeanScratch(NamedTuple):
    """Contiguous float32, with a row for each of Lean's programs."""

    logs: Tensor  # [P, 16], the log-sum-exps of the request that a program joined midway
    records: Tensor  # [P, 16], which request it began and did not finish
    outputs: Tensor  # [P, 16, Dv], the outputs that go with `logs`

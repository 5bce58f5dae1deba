"""The stock `score_mod` functions."""

import triton
import triton.language as tl


@triton.jit
def relative_bias_score_mod(
    qk: tl.tensor,
    q_pos: tl.tensor,
    kv_pos: tl.tensor,
    q_idx: tl.tensor,
    head: tl.tensor,
    mask: tl.tensor,
    Aux0: tl.tensor,
    aux0_stride_t: tl.tensor,
    aux0_stride_h: tl.tensor,
    aux0_len: tl.tensor,
) -> tl.tensor:
    """Add `aux[request, head, q_pos - kv_pos]` to the scores of the last `aux.shape[2]` tokens."""
    distance = q_pos - kv_pos
    offsets = q_idx.to(tl.int64) * aux0_stride_t + head.to(tl.int64) * aux0_stride_h + distance
    bias = tl.load(Aux0 + offsets, mask=mask & (distance >= 0) & (distance < aux0_len), other=0)
    return qk + bias.to(tl.float32)

"""The stock `score_mod` functions."""

import triton
import triton.language as tl


@triton.jit
def relative_bias_score_mod(qk, q_pos, kv_pos, q_idx, head, mask, Aux0, aux0_stride_t, aux0_stride_h, aux0_len):
    """Add `aux[request, head, q_pos - kv_pos]` to the scores of the last `aux.shape[2]` tokens."""
    distance = q_pos - kv_pos
    offsets = q_idx.to(tl.int64) * aux0_stride_t + head.to(tl.int64) * aux0_stride_h + distance
    bias = tl.load(Aux0 + offsets, mask=mask & (distance >= 0) & (distance < aux0_len), other=0)
    return qk + bias.to(tl.float32)

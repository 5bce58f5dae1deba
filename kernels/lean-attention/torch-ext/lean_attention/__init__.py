"""Decode attention over a paged KV cache, split-K and Lean, with SGLang's interface."""

from . import reference
from .decode import decode_attention
from .forward import decode_attention_fwd, decode_attention_fwd_grouped, decode_attention_fwd_normal
from .gates import _LEAN_BLOCK_M, _lean_decode_launch_params, lean_capture_policy, lean_decode_seqlen_gate
from .merge import merge_attention_states
from .portable.score_mods import relative_bias_score_mod

__all__ = [
    "_LEAN_BLOCK_M",
    "_lean_decode_launch_params",
    "decode_attention",
    "decode_attention_fwd",
    "decode_attention_fwd_grouped",
    "decode_attention_fwd_normal",
    "lean_capture_policy",
    "lean_decode_seqlen_gate",
    "merge_attention_states",
    "reference",
    "relative_bias_score_mod",
]

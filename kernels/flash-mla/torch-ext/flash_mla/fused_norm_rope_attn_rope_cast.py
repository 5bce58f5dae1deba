"""FlashMLA's fused norm, RoPE, attention and cast for sm_100, which this kernel lacks.

SGLang imports the module on every GPU, so its names must exist.
"""

from collections.abc import Callable
from typing import NoReturn

from ._runtime import UnsupportedError

__all__ = ["decode", "permute_q_b_proj", "permute_wv_proj", "prefill"]


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(f"flash-mla has no fused_norm_rope_attn_rope_cast.{name}")

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


prefill = _refusing("prefill")
decode = _refusing("decode")
permute_q_b_proj = _refusing("permute_q_b_proj")
permute_wv_proj = _refusing("permute_wv_proj")

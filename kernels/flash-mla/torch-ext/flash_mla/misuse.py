"""Refusing `attn_implementation="<namespace>/flash-mla"`, as the model loads.

Transformers takes any kernel that exports `flash_attn_varlen_func` for FlashAttention, whose arguments differ from
FlashMLA's, and looks no further. It then asks for `flash_attn_func`, which is the one chance to say so.
"""

import sys
from typing import NoReturn


def missing_attribute(name: str) -> NoReturn:
    """The package's `__getattr__`. For every other caller, the name is simply absent."""
    if name == "flash_attn_func" and sys._getframe(1).f_globals.get("__name__", "").startswith("transformers."):
        raise ValueError(
            "attn_implementation cannot be flash-mla: Transformers widens the latent cache before it calls an "
            "attention function, and flash-mla reads the latents. Load the model with attn_implementation='sdpa', "
            "and pass it to dropin.patch from the dropin-kernels package."
        )
    raise AttributeError(f"module {__package__!r} has no attribute {name!r}")

"""Refusing the models that would misread SDPA's masks, which Transformers makes for this kernel whatever the model.

Those masks are bool, or None where they would be plainly causal. A model that only knows eager attention's adds them
to its scores, or without one lets a token see its future.
"""

import sys
from typing import Any, NoReturn

# The folders of `transformers.models` that call the attention function, but support neither SDPA nor FlashAttention.
ONLY_EAGER = (
    *("align", "bigbird_pegasus", "bridgetower", "clap", "deepseek_v4", "git", "hy_v4", "informer", "inkling2_loop"),
    *("longt5", "markuplm", "nllb_moe", "patchtsmixer", "speech_to_text", "splinter", "switch_transformers"),
    "time_series_transformer",
)
# PEGASUS-X's decoder does not say that it is causal.
_REFUSED = frozenset(f"transformers.models.{name}.modeling_{name}" for name in (*ONLY_EAGER, "pegasus_x"))


def check_module(module: Any) -> None:
    if type(module).__module__ in _REFUSED:
        raise ValueError(f"module must work with SDPA's masks, got {type(module).__name__}; use 'eager' attention")


def missing_attribute(name: str) -> NoReturn:
    """The package's `__getattr__`.

    A model with attention code of its own never calls us. The one chance to refuse it is when Transformers, loading
    this kernel for it, asks for `flash_attn_func`.
    """
    frame: Any = sys._getframe(1) if name == "flash_attn_func" else None
    while frame and frame.f_globals.get("__name__", "").startswith("transformers."):
        model = frame.f_locals.get("self")
        if hasattr(model, "_can_set_attn_implementation"):
            # GOT-OCR2 and Granite Speech have encoders of their own around an ordinary language model.
            if model._can_set_attn_implementation() or hasattr(model.config, "text_config"):
                break
            raise ValueError(
                f"attn_implementation cannot be lean-attention for {type(model).__name__}, "
                "which does not use Transformers' attention interface; leave it unset"
            )
        frame = frame.f_back
    raise AttributeError(f"module {__name__.removesuffix('.interface.misuse')!r} has no attribute {name!r}")

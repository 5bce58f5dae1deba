"""The MLA and DSA families on flash-mla: which layers are taken, and how they are redirected.

A layer's own `forward` still runs. Its `expand_kv` hands the cache on as it is, and its config names our attention
function, which widens the cache after all for a call that it declines.
"""

import sys

from torch.nn import Module

from ..changes import Changes

# In each, `expand_kv` only applies `kv_b_proj`, and its results go straight to the attention function. Nothing can
# tell that of another model, whose results would silently change.
KNOWN_MODELS = (
    *("axk1", "axk2", "bailing_hybrid", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots3_note", "glm4_moe_lite"),
    *("glm5_next", "glm_moe_dsa", "hy_v4", "hy_v4_vl", "kimi_linear", "longcat_flash", "minicpm3", "mistral4"),
    *("mistral_large4", "youtu"),
)
_KNOWN_SOURCES = {f"transformers.models.{name}.modeling_{name}" for name in KNOWN_MODELS}


def apply(model: Module, changes: Changes) -> None:
    layers = [(name, module) for name, module in model.named_modules() if hasattr(module, "expand_kv")]
    if not layers:
        return
    # Imported late, since that loads flash-mla.
    from .latent_attention import LatentConfig, keep_latent, unfit_layer

    for name, layer in layers:
        if isinstance(getattr(layer, "config", None), LatentConfig):
            changes.leave(name, "it was patched as part of another model")
        elif reason := _unknown_code(layer) or unfit_layer(layer):
            changes.leave(name, reason)
        else:
            eager = sys.modules[type(layer).forward.__module__].eager_attention_forward
            changes.set(layer, "config", LatentConfig(layer.config, eager))
            changes.set(layer, "expand_kv", keep_latent)
            changes.replace(name, "attends on the latent cache, with flash-mla")


def _unknown_code(layer: Module) -> str | None:
    methods = (type(layer).forward, layer.expand_kv)
    if "expand_kv" in vars(layer) or any(method.__module__ not in _KNOWN_SOURCES for method in methods):
        return f"{type(layer).__name__} has a forward or an expand_kv that dropin does not know"
    return None

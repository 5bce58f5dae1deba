"""Ordinary attention decodes on lean-attention.

The model's config is left alone, so its masks, its checkpoints and any model that shares the config stay stock. Each
attention module instead gets a view of the config that names our function, which gives back to the stock one every call
that is not a decode step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.output_capturing import _active_collector

from ...cached import load
from ..changes import Changes
from ..fallback import note_fallback
from .attention_source import Usage, usage_of

_NAME = "dropin_lean_attention"
# Each query token reads the cache for itself, so many are a prefill.
_MOST_DECODED_QUERIES = 16
_HONOURED = {"attention_mask", "dropout", "scaling", "is_causal", "softcap", "s_aux", "position_bias"}
_HONOURED |= {"output_attentions"}
# These are for FlashAttention. SDPA and eager attention find what they say in the mask, and so do we.
_UNREAD = {"sliding_window", "position_ids", "deterministic"}
_UNREAD |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}

_lean = load("lean-attention")
_decode, _declines = _lean.decode_attention_dense, _lean.dense_decode_declines


class RoutingConfig:
    """A config in all but the name of its attention, and in that too while the model is switched to another."""

    stock_config: Any
    stock_name: str
    stock_attention: Callable[..., Any]

    def __init__(self, config: Any, attention: Any) -> None:
        vars(self).update(stock_config=config, stock_name=config._attn_implementation, stock_attention=attention)

    @property
    def _attn_implementation(self) -> str:
        name = self.stock_config._attn_implementation_internal
        return _NAME if name == self.stock_name else name

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look for special methods on an instance that is still empty.
        if name.startswith(("__", "stock_")):
            raise AttributeError(name)
        return getattr(self.stock_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stock_config, name, value)


def apply(model: Module, changes: Changes) -> None:
    _visit("", model, None, changes)


def _visit(name: str, module: Any, owner: PreTrainedModel | None, changes: Changes) -> bool:
    """Whether the module, or one in it, has been accounted for. `owner` is the innermost model around it."""
    if hasattr(module, "expand_kv") or isinstance(vars(module).get("config"), RoutingConfig):
        return True
    usage = usage_of(module.__class__)
    if usage is not None:
        if reason := _obstacle(module, usage, owner):
            changes.leave(name, reason)
        else:
            stock = usage.eager if module.config._attn_implementation == "eager" else sdpa_attention_forward
            changes.set(module, "config", RoutingConfig(module.config, stock))
            changes.replace(name, "decodes on lean-attention")
    owner = module if isinstance(module, PreTrainedModel) else owner
    found = [_visit(f"{name}.{key}".lstrip("."), child, owner, changes) for key, child in module.named_children()]
    if usage is None and not any(found) and type(module).__name__.endswith("Attention"):
        changes.leave(name, f"{type(module).__name__} does not use Transformers' attention interface")
        return True
    return usage is not None or any(found)


def _obstacle(module: Any, usage: Usage, owner: PreTrainedModel | None) -> str | None:
    if not usage.takes_cache or not (getattr(module, "is_decoder", True) or getattr(module, "is_causal", False)):
        return "it keeps no cache, so it never decodes"
    if usage.eager is None or isinstance(module, PreTrainedModel):
        return "it calls the attention interface in a way of its own"
    if unknown := sorted(usage.keywords - _HONOURED - _UNREAD):
        return f"lean-attention has no {', '.join(unknown)}"
    implementation = module.config._attn_implementation
    if implementation not in ("sdpa", "eager"):
        return f"its attn_implementation is {implementation!r}, not 'sdpa' or 'eager'"
    if usage.reads_implementation or (usage.tests_for_eager and implementation == "eager"):
        return "it changes its own steps with attn_implementation"
    if implementation == "sdpa":
        is_stock = usage.interface["sdpa"] is sdpa_attention_forward
        return None if is_stock else "another function has been registered as 'sdpa'"
    # Only a second implementation shows that the arguments say all that a model's own eager function does.
    if owner is None or not (owner._supports_sdpa or owner._supports_flash_attn or owner._supports_flex_attn):
        return "its model allows only its own eager attention"
    return "it does not pass output_attentions on, and returns the weights" if usage.keeps_output_attentions else None


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    config, queries = module.config, query.shape[2]
    # Several queries with no mask may be causal, which is then a prefill.
    if queries == 1 or (attention_mask is not None and queries <= _MOST_DECODED_QUERIES and queries < key.shape[2]):
        sinks, cap = keywords.get("s_aux"), keywords.get("softcap")
        if keywords.get("dropout"):
            reason = "it has dropout"
        elif config.stock_name == "sdpa" and (sinks is not None or cap is not None):
            reason = "'sdpa' leaves out its cap or its sinks"
        elif config.stock_name == "eager" and _wants_weights(config, keywords):
            reason = "output_attentions is set"
        else:
            reason = _declines(query, key, value, attention_mask, sinks)
        if reason is None:
            scale, bias = keywords.get("scaling"), keywords.get("position_bias")
            if bias is None:
                out = _decode(query, key, value, attention_mask, sm_scale=scale, logit_cap=cap or 0.0, sinks=sinks)
                return out, None
            scoring = {"scaling": scale, "softcap": cap, "s_aux": sinks, "position_bias": bias}
            return _lean.flash_attn_forward(module, query, key, value, attention_mask, **scoring)
        note_fallback("a decode step's attention", reason)
    return config.stock_attention(module, query, key, value, attention_mask, **keywords)


def _wants_weights(config: RoutingConfig, keywords: dict[str, Any]) -> bool:
    """A model may collect them through hooks, without telling its attention."""
    if keywords.get("output_attentions"):
        return True
    # Under torch.compile the collector can be read only if it was set in the same graph.
    if torch.compiler.is_compiling() and not _active_collector.compiling:
        return bool(config.output_attentions)
    return any(name.endswith("attentions") for name in _active_collector.get() or ())


AttentionInterface.register(_NAME, attend)

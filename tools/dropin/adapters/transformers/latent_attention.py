"""The attention function of a patched MLA or DSA layer: which calls go to flash-mla, and which to Transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.masking_utils import build_attention_mask_from_topk
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..fallback import note_fallback, wrong_device
from .latent_decode import attend, unfit_widths
from .latent_keys import listed_keys, unfit_mask, visible_keys
from .latent_weights import unfit_projection, up_projection

# With "flash" in the name, a DSA layer does not turn its indices into a mask.
_NAME = "dropin-flash-mla"
# An absorbed query costs more for each key, and widening a key costs as much as about 170 such queries lose.
_MOST_DENSE_QUERIES = 128
_UNSERVED_OPTIONS = ("softcap", "position_bias", "cu_seq_lens_q", "cu_seq_lens_k", "block_table")


class _Overlay:
    """Another object, but for the attributes given. The rest are read from it and written to it."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        vars(self).update(attributes, original=original)

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look for special methods before there is an original.
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)


class LatentConfig(_Overlay):
    """One layer's view of a config. The config itself is saved, makes the masks, and may serve other models too."""

    def __init__(self, config: Any, eager_attention: Callable[..., Any]) -> None:
        super().__init__(config, _attn_implementation=_NAME, eager_attention=eager_attention)


def keep_latent(latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    return latent, rope


def unfit_layer(layer: Any) -> str | None:
    """Why no call of it could be served."""
    # A dense layer of a DSA model has an `indexer` of None, and so has one that borrows another layer's indices.
    unfit_implementation = _unfit_implementation(layer.config._attn_implementation, hasattr(layer, "indexer"))
    unfit_shape = unfit_widths(layer.kv_lora_rank, layer.qk_rope_head_dim)
    return unfit_shape or unfit_projection(layer.kv_b_proj) or unfit_implementation


def latent_attention(
    layer: Any, query: Tensor, latent: Tensor, rope: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """`query` is [batch, heads, tokens, nope + rope], and the cache's parts are [batch, 1, length, channels]."""
    if layer.expand_kv is not keep_latent:  # built from a patched layer's config, so it has widened the cache itself
        return _attend_stock(layer, query, latent, rope, attention_mask, options)
    indices = options.get("indices")
    if indices is None and _is_prefill(query.shape[2], latent.shape[2], attention_mask):
        return _attend_widened(layer, query, latent, rope, attention_mask, options)
    if reason := _unfit_call(layer, query, latent, rope, attention_mask, options):
        note_fallback(type(layer).__name__, reason)
        return _attend_widened(layer, query, latent, rope, attention_mask, options)

    if indices is not None:
        keys = listed_keys(indices, latent.shape[2])
    elif attention_mask is not None:
        keys = visible_keys(attention_mask, query.shape[0], query.shape[2], latent.shape[2], layer.layer_idx)
    else:
        keys = None
    weight = up_projection(layer.kv_b_proj, latent)
    return attend(query, latent, rope, weight, options["scaling"], keys, options.get("s_aux")), None


AttentionInterface.register(_NAME, latent_attention)


def _is_prefill(tokens: int, length: int, mask: Any) -> bool:
    """Then widening is the cheaper way. Several tokens come without a full mask in a prefill, or for FlashAttention."""
    return tokens > 1 and (tokens > _MOST_DENSE_QUERIES or tokens >= length or mask is None or len(mask.shape) < 4)


def _unfit_implementation(name: str | None, has_indices: bool) -> str | None:
    if name in ("eager", None):
        return None if has_indices else "eager attention's masks may hold biases; use attn_implementation='sdpa'"
    if name == "sdpa" or any(kind in str(name) for kind in ("flash", "lean-attention")):
        return None
    return f"attn_implementation is {name!r}; use 'sdpa'"


def _unfit_call(
    layer: Any, query: Tensor, latent: Tensor, rope: Tensor, mask: Any, options: dict[str, Any]
) -> str | None:
    config, has_indices = layer.config.original, options.get("indices") is not None
    if reason := wrong_device(query) or _unfit_implementation(config._attn_implementation, has_indices):
        return reason
    if query.dtype not in (torch.bfloat16, torch.float16) or not query.dtype == latent.dtype == rope.dtype:
        return f"flash-mla takes all bfloat16 or all float16, not {query.dtype} on {latent.dtype} and {rope.dtype}"
    if options.get("dropout"):
        return "it has dropout"
    if torch.is_grad_enabled() and any(x.requires_grad for x in (query, latent, rope, *layer.parameters())):
        return "gradients are needed; use torch.no_grad()"
    if options.get("output_attentions", config.output_attentions):
        return "output_attentions is set"
    for name in _UNSERVED_OPTIONS:
        if options.get(name) is not None:
            return f"it is given {name}"
    if latent.ndim != 4 or latent.shape[:2] != (query.shape[0], 1) or 0 in query.shape:
        return "its cache is not one row of latents for each request"
    if not has_indices:
        if options.get("s_aux") is not None:
            return "it has sinks and no indices"
        window = options.get("sliding_window")
        if window is not None and (mask is None or len(mask.shape) < 4) and latent.shape[2] > window:
            return "its sliding window is not in its mask"
        if mask is not None and (reason := unfit_mask(mask, query.shape[0], query.shape[2], latent.shape[2])):
            return reason
    return unfit_projection(layer.kv_b_proj)


def _attend_widened(
    layer: Any, query: Tensor, latent: Tensor, rope: Tensor, mask: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """What the layer does unpatched."""
    keys, values = type(layer).expand_kv(layer, latent, rope)
    return _attend_stock(layer, query, keys, values, mask, options)


def _attend_stock(
    layer: Any, query: Tensor, keys: Tensor, values: Tensor, mask: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    config = layer.config.original
    if options.get("indices") is not None:
        mask = build_attention_mask_from_topk(config, options["indices"], query, keys.shape[2])
    name = config._attn_implementation
    attention = ALL_ATTENTION_FUNCTIONS.get_interface(name, layer.config.eager_attention)
    # FlashAttention's wrapper finds its kernel through the layer's config.
    seen_as = _Overlay(layer, config=config) if "flash" in (name or "") else layer
    return attention(seen_as, query, keys, values, mask, **options)

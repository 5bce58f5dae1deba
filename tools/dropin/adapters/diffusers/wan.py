"""Finding the self-attention of Wan and its copies in a model, and giving it a processor on vsa."""

import logging
from functools import partial
from numbers import Real
from typing import Any

from torch import nn

from ..changes import Changes, summarise
from . import gates as gating
from .grid import attach_grid

_MODELS = "diffusers.models.transformers.transformer_"
# By name, so that no model is imported. A subclass may compute something else, so it does not count.
_ROPES = {
    "wan.WanRotaryPosEmbed",
    "wan_animate.WanRotaryPosEmbed",
    "chronoedit.ChronoEditRotaryPosEmbed",
    "skyreels_v2.SkyReelsV2RotaryPosEmbed",
}
_PROCESSORS = {
    "wan.WanAttnProcessor",
    "wan_animate.WanAttnProcessor",
    "chronoedit.WanAttnProcessor",
    "skyreels_v2.SkyReelsV2AttnProcessor",
}
_RELATIVES = {
    "anyflow.AnyFlowTransformer3DModel": "AnyFlow's attention has rotary embeddings and a processor of its own",
    "anyflow_far.AnyFlowFARTransformer3DModel": "AnyFlow FAR attends causally, and vsa takes no mask",
    "helios.HeliosTransformer3DModel": "Helios attends to a history at several scales, which is not one grid",
    "wan_animate_2.WanAnimate2Transformer3DModel": "Animate 2 also attends to cached tokens, which are not on its grid",
}
_LARGEST_HEAD = 128


def apply(model: nn.Module, changes: Changes, sparsity: float | None = None, gates: Any = None) -> None:
    _check_options(sparsity, gates)
    served = {}
    for name, module in model.named_modules():
        if reason := _RELATIVES.get(_class_of(module)):
            changes.leave(name, reason)
        elif _class_of(dict(module.named_children()).get("rope")) in _ROPES:
            if blocks := _served_blocks(name, module, changes):
                served[name] = module, blocks
    if not served and _has_wan_attention(model) and not changes.left:
        changes.leave("", "only the whole transformer knows the grid of its tokens, so patch that")
    if not served and sparsity is not None:
        reasons = "; ".join(summarise(changes.left)) or "it has no Wan transformer"
        raise ValueError(f"sparsity={sparsity!r} can replace nothing in model, a {type(model).__name__}: {reasons}")
    if len(served) > 1 and gates:
        raise ValueError(f"gates belong to one transformer, got a model with {' and '.join(served)}; patch each alone")
    for name, (transformer, blocks) in served.items():
        _patch(name, transformer, blocks, changes, sparsity, gates)


def _check_options(sparsity: Any, gates: Any) -> None:
    if sparsity is None:
        if gates is not None:
            raise ValueError("gates change what the model computes, so they need a sparsity, got sparsity=None")
    elif isinstance(sparsity, bool) or not isinstance(sparsity, Real):
        raise TypeError(f"sparsity must be a number from 0 to 1, got {sparsity!r}")
    elif not 0 <= float(sparsity) <= 1:
        raise ValueError(f"sparsity must be from 0 to 1, got {sparsity!r}")
    gating.check_source(gates)


def _class_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix(_MODELS)


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _stock_processor(attention: Any) -> Any:
    """That of a patched layer too, which a patch of a larger model may have reached."""
    processor: Any = getattr(attention, "processor", None)
    return processor.stock if type(processor).__module__ == f"{__package__}.processor" else processor


def _has_wan_attention(model: nn.Module) -> bool:
    return any(_class_of(_stock_processor(module)) in _PROCESSORS for module in model.modules())


def _served_blocks(name: str, transformer: nn.Module, changes: Changes) -> dict[str, Any]:
    served = {}
    for block_name, block in transformer.named_modules():
        if attention := dict(block.named_children()).get("attn1"):
            if reason := _reason_to_leave(attention):
                changes.leave(_joined(name, block_name, "attn1"), reason)
            else:
                served[block_name] = block
    return served


def _reason_to_leave(attention: Any) -> str | None:
    processor = _stock_processor(attention)
    if _class_of(processor) not in _PROCESSORS:
        return f"its processor, a {type(processor).__name__}, may compute something other than Wan's"
    if processor._parallel_config is not None:
        return "context parallelism splits the grid between devices"
    if (head := attention.inner_dim // attention.heads) > _LARGEST_HEAD:
        return f"vsa takes heads of up to {_LARGEST_HEAD} channels, not {head}"
    return None


def _patch(
    name: str, transformer: Any, blocks: dict[str, Any], changes: Changes, sparsity: float | None, gates: Any
) -> None:
    from .processor import VideoSparseProcessor  # which loads vsa

    if sparsity is None:
        is_gated, how = False, "dense attention on vsa"
        logging.getLogger("dropin").warning(
            "dropin: with no sparsity, %s attends to every token and uses no gates, which may be slower than "
            "diffusers' own attention; pass sparsity=0.8, for example",
            type(transformer).__name__,
        )
    else:
        is_gated = gating.install(name, transformer, blocks, changes, gates)
        how = f"attention on vsa at sparsity {sparsity}, {'with' if is_gated else 'without'} gates"
    changes.undos.append(transformer.rope.register_forward_hook(attach_grid).remove)
    for block_name, block in blocks.items():
        attention, gated_block = block.attn1, block if is_gated else None
        processor = VideoSparseProcessor(_stock_processor(attention), float(sparsity or 0), gated_block)
        changes.undos.append(partial(_restore, attention, attention.processor, processor))
        attention.processor = processor
        changes.replace(_joined(name, block_name, "attn1"), how)


def _restore(attention: Any, earlier: Any, ours: Any) -> None:
    """A processor that the user has set since stays."""
    if attention.processor is ours:
        attention.processor = earlier

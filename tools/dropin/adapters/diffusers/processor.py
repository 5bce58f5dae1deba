"""Wan's self-attention on vsa, as an attention processor of diffusers."""

from typing import Any

import torch
from torch import Tensor

from ...cached import load
from ..fallback import note_fallback, wrong_device
from .grid import RotaryOnGrid

vsa = load("vsa")

_HALVES = (torch.bfloat16, torch.float16)


def _kept_by_stock(name: str) -> Any:
    return property(lambda self: getattr(self.stock, name), lambda self, value: setattr(self.stock, name, value))


class VideoSparseProcessor:
    """
    Args:
        stock: the processor that it replaces, which gets the calls that vsa cannot serve.
        gated_block: the block, if that has a `to_gate_compress`. Not the layer itself, which LoRA may replace.
    """

    # diffusers sets these on whichever processor a layer has.
    _attention_backend = _kept_by_stock("_attention_backend")
    _parallel_config = _kept_by_stock("_parallel_config")

    def __init__(self, stock: Any, sparsity: float, gated_block: Any) -> None:
        self.stock, self.sparsity, self.gated_block = stock, sparsity, gated_block

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Any = None,
    ) -> Tensor:
        if reason := self._unserved(hidden_states, encoder_hidden_states, attention_mask, rotary_emb):
            if self.gated_block is not None:
                raise ValueError(f"a Wan with gates needs vsa, which cannot serve this call, because {reason}")
            note_fallback("Wan's self-attention, with no sparsity,", reason)
            return self.stock(attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)

        if attn.fused_projections:
            q, k, v = attn.to_qkv(hidden_states).chunk(3, -1)
        else:
            q, k, v = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
        heads, model_dtype = (attn.heads, -1), v.dtype
        dtype = model_dtype if model_dtype in _HALVES else torch.bfloat16
        q = _rotated(attn.norm_q(q).unflatten(2, heads), rotary_emb).to(dtype)
        k = _rotated(attn.norm_k(k).unflatten(2, heads), rotary_emb).to(dtype)
        v = v.unflatten(2, heads).to(dtype)
        gate: Any = 0
        if self.gated_block is not None:
            gate = self.gated_block.to_gate_compress(hidden_states).unflatten(2, heads)
            gate = gate if gate.dtype == dtype else gate.float()
        out = vsa.video_attention_bshd(q, k, v, rotary_emb.grid, self.sparsity, gate)
        return attn.to_out[1](attn.to_out[0](out.flatten(2).to(model_dtype)))

    def _unserved(self, tokens: Tensor, context: Tensor | None, mask: Tensor | None, rotary: Any) -> str | None:
        if reason := wrong_device(tokens):
            return reason
        if mask is not None:
            return "it has an attention mask"
        if context is not None:
            return "it attends to encoder_hidden_states"
        if self.stock._parallel_config is not None:
            return "context parallelism splits the grid between devices"
        if not isinstance(rotary, RotaryOnGrid) or rotary.grid[0] * rotary.grid[1] * rotary.grid[2] != tokens.shape[1]:
            return "its tokens are not a grid that the model's rope saw"
        is_half = tokens.dtype in _HALVES or (
            tokens.dtype == torch.float32 and torch.is_autocast_enabled(tokens.device.type)
        )
        if not is_half and not self.sparsity and self.gated_block is None:
            return f"vsa would round {tokens.dtype} to 16 bits"
        return None


def _rotated(x: Tensor, rotary: RotaryOnGrid) -> Tensor:
    """Turn each pair of channels of [batch, tokens, heads, d], in float32. The tables hold each angle twice."""
    pairs = x.float().unflatten(3, (-1, 2))
    cos, sin = rotary.cos[..., ::2].float(), rotary.sin[..., ::2].float()
    if torch.compiler.is_compiling():  # Inductor fuses real arithmetic, but not complex
        real, imaginary = pairs.unbind(4)
        return torch.stack((real * cos - imaginary * sin, imaginary * cos + real * sin), 4).flatten(3)
    # One pass over the tokens, where the same in real numbers takes seven.
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.complex(cos, sin)).flatten(3)

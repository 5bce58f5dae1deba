"""A mixture of experts in `generate`, quantised as it loads. A step is one new token."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

import dropin

from ...contest import Contest
from .attention import BACKENDS
from .language import Generation, model_and_prompt, reloaded

QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
# A step takes tens of milliseconds, nearly all on the host, so few are enough and few settings differ.
_TIMED_TOKENS = 8
_SETTINGS = ("SDPA", "SDPA flash")


def quantised(sizes: dict[str, Any], context: int, device: str) -> Contest:
    stock, prompt = model_and_prompt(sizes, context, device)
    for name, weight in stock.named_parameters():
        if "_proj" in name:
            _draw_on_the_grid(weight.data)
    model = reloaded(stock, stock.dtype, quantization_config=dropin.NVFP4Config())
    ours = Generation(model, prompt, tokens=_TIMED_TOKENS).entrant()
    settings = {name: Generation(stock, prompt, BACKENDS[name], tokens=_TIMED_TOKENS).entrant() for name in _SETTINGS}

    def peak_bytes() -> int:
        """The stock model is on the card too, and the two share their 16-bit weights."""
        storages = (tensor.untyped_storage() for tensor in itertools.chain(model.parameters(), model.buffers()))
        held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ours.time_step()
        return held + torch.cuda.max_memory_allocated() - before

    return Contest(
        "nvfp4",
        ours,
        settings,
        exact_output=lambda: _logits_in_float32(stock, prompt),
        peak_bytes=peak_bytes if prompt.is_cuda else None,
    )


def _draw_on_the_grid(weight: Tensor) -> None:
    """Values of e2m1, with its largest in each block, lose nothing in NVFP4. So both models hold the same weights."""
    weight.random_(-4, 5)
    weight[..., ::16].random_(0, 2).mul_(12).sub_(6)
    weight.mul_(2**-7)  # a deviation near Transformers' own 0.02


def _logits_in_float32(model: Any, prompt: Tensor) -> Tensor:
    """Of the tokens that `Generation` chooses. The whole model would not fit, so each part is widened as it runs."""

    def widen(part: nn.Module, _: Any) -> None:
        part.float()

    def narrow(part: nn.Module, *_: Any) -> None:
        part.bfloat16()

    decoder, implementation = model.model, model.get_experts_implementation()
    parts = (decoder.embed_tokens, *decoder.layers, decoder.norm, model.lm_head)
    hooks = [part.register_forward_pre_hook(widen) for part in parts]
    hooks += [part.register_forward_hook(narrow) for part in parts]
    model.set_experts_implementation("eager")
    tokens = torch.cat([prompt, prompt.new_tensor([range(1, _TIMED_TOKENS + 1)])], dim=1)
    logits = model(tokens, use_cache=False, logits_to_keep=_TIMED_TOKENS).logits[0]
    model.set_experts_implementation(implementation)
    for hook in hooks:
        hook.remove()
    return logits

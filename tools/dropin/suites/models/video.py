"""diffusers' Wan. A step is one call of its transformer."""

import copy
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dropin

from ...contest import Contest, Entrant, clock
from .attention import BACKENDS, Backend

WAN_1_3B = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "num_layers": 30}
# 81 frames of 480 x 832, after the VAE.
LATENT_480P = (21, 60, 104)
_TEXT_TOKENS = 512


def sparse(sizes: dict[str, Any], latent: tuple[int, int, int], sparsity: float, device: str) -> Contest:
    from diffusers import WanTransformer3DModel

    with torch.device(device):
        stock: Any = WanTransformer3DModel(**sizes)
        inputs = {
            "hidden_states": torch.randn(1, stock.config.in_channels, *latent, dtype=torch.bfloat16),
            "encoder_hidden_states": torch.randn(1, _TEXT_TOKENS, stock.config.text_dim, dtype=torch.bfloat16),
            "timestep": torch.tensor([500]),
        }
    # As `from_pretrained` leaves them: the norms and the modulation stay in float32.
    for name, parameter in stock.named_parameters():
        if not set(name.split(".")) & set(stock._keep_in_fp32_modules):
            parameter.data = parameter.data.bfloat16()
    ours = dropin.patch(copy.deepcopy(stock.eval()), sparsity=sparsity, gates={})

    def denoise(model: Any, backend: Backend = nullcontext) -> Tensor:
        with backend():
            return model(**inputs).sample

    def time_step(model: Any, backend: Backend = nullcontext) -> float:
        start = clock()
        denoise(model, backend)
        return clock() - start

    def with_every_tile() -> Tensor:
        """Sparsity changes the output, so the comparison is made without it."""
        return denoise(dropin.patch(copy.deepcopy(stock), sparsity=0, gates={}))

    settings = {
        name: Entrant(partial(time_step, stock, backend), partial(denoise, stock, backend))
        for name, backend in BACKENDS.items()
    }
    return Contest("vsa", Entrant(partial(time_step, ours), with_every_tile), settings)

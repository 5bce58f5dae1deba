"""A DSA model that continues a long context. A step is one forward pass over the new tokens."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import dropin

from ...contest import Contest, Entrant, clock
from .language import DEEPSEEK_4_LAYERS, model_and_prompt

DSA_4_LAYERS = DEEPSEEK_4_LAYERS | {"model_type": "deepseek_v32"}
_FILLED_AT_ONCE = 4096
_STEPS = 4


@dataclass(frozen=True)
class _Continuation:
    model: Any
    cache: Any
    tokens: Tensor

    def entrant(self) -> Entrant:
        return Entrant(self._time_step, self._logits)

    def _time_step(self) -> float:
        start = clock()
        self._logits()
        return (clock() - start) / _STEPS

    def _logits(self) -> Tensor:
        logits = [self.model(step, cache=self.cache, logits_to_keep=1).logits for step in self.tokens.chunk(_STEPS, 1)]
        self.cache.crop(-self.tokens.shape[1])
        return torch.cat(logits)


@torch.no_grad()
def continued(sizes: dict[str, Any], context: int, tokens_a_step: int, device: str) -> Contest:
    """The patched model fills the cache for both, since the stock one lacks the memory for a long prefill."""
    stock, prompt = model_and_prompt(sizes, context + _STEPS * tokens_a_step, device)
    ours, cache = dropin.patch(copy.deepcopy(stock)), None
    for part in prompt[:, :context].split(_FILLED_AT_ONCE, dim=1):
        cache = ours(part, cache=cache, use_cache=True, logits_to_keep=1).cache
    our_entrant, stock_entrant = (_Continuation(model, cache, prompt[:, context:]).entrant() for model in (ours, stock))
    return Contest("indexer", our_entrant, {"SDPA": stock_entrant})

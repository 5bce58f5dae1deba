"""Transformers' `generate` at batch 1. A step is one new token."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import dropin

from ...contest import Contest, Entrant, clock
from .attention import BACKENDS, Backend

LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
# The config's defaults are DeepSeek-V3's sizes. All four layers have the dense MLP of its first three.
DEEPSEEK_4_LAYERS = {"model_type": "deepseek_v3", "num_hidden_layers": 4, "first_k_dense_replace": 4}

TIMED_TOKENS = 32
_STATIC = {"cache_implementation": "static"}


@dataclass(frozen=True)
class Generation:
    model: Any
    prompt: Tensor
    backend: Backend = nullcontext
    options: dict[str, Any] = field(default_factory=dict)
    tokens: int = field(default_factory=lambda: TIMED_TOKENS)

    def entrant(self) -> Entrant:
        return Entrant(self._time_step, self._logits)

    def _time_step(self) -> float:
        """From the prompt's logits on, so that the prefill is left out."""
        starts: list[float] = []

        def start_once(_: Tensor, scores: Tensor) -> Tensor:
            if not starts:
                starts.append(clock())
            return scores

        self._generate(start_once, self.tokens)
        return (clock() - starts[0]) / self.tokens

    def _logits(self) -> Tensor:
        """Random weights leave near ties, so every entrant is made to choose the same tokens."""
        logits: list[Tensor] = []

        def choose_next_id(_: Tensor, scores: Tensor) -> Tensor:
            logits.append(scores.clone())
            return torch.zeros_like(scores).index_fill(1, self.prompt.new_tensor([len(logits)]), 1)

        # As many as were timed, since a static cache of another length would be compiled for again.
        self._generate(choose_next_id, self.tokens)
        return torch.cat(logits[1:])

    def _generate(self, see_scores: Callable[[Tensor, Tensor], Tensor], steps: int) -> None:
        with self.backend():
            self.model.generate(
                self.prompt,
                attention_mask=torch.ones_like(self.prompt),
                max_new_tokens=steps + 1,
                do_sample=False,
                logits_processor=[see_scores],
                **self.options,
            )


def patched(kernel: str, sizes: dict[str, Any], context: int, device: str) -> Contest:
    stock, prompt = model_and_prompt(sizes, context, device)
    ours = dropin.patch(copy.deepcopy(stock))
    return Contest(kernel, Generation(ours, prompt).entrant(), _eager_settings(stock, prompt))


def quantised(sizes: dict[str, Any], context: int, device: str, compiled: bool = False) -> Contest:
    stock, prompt = model_and_prompt(sizes, context, device)
    _round_to_nvfp4(stock)
    dropin.install("transformers")
    ours = reloaded(stock, stock.dtype, quantization_config=dropin.NVFP4Config())
    if not compiled:
        return Contest("nvfp4", Generation(ours, prompt).entrant(), _eager_settings(stock, prompt))
    # On a GPU, `generate` compiles the steps of a model with a static cache, and replays them from a CUDA graph.
    our_entrant, stock_entrant = (Generation(model, prompt, options=_STATIC).entrant() for model in (ours, stock))

    def exact_output() -> Tensor:
        return Generation(reloaded(stock, torch.float32), prompt).entrant().output()

    return Contest("nvfp4", our_entrant, {"SDPA compiled": stock_entrant}, exact_output=exact_output)


def model_and_prompt(sizes: dict[str, Any], context: int, device: str) -> tuple[Any, Tensor]:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**sizes, max_position_embeddings=context + TIMED_TOKENS + 1, eos_token_id=None)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        return model.eval(), torch.randint(config.vocab_size, (1, context))


def reloaded(model: Any, dtype: torch.dtype, **options: Any) -> Any:
    return type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict=model.state_dict(),
        dtype=dtype,
        device_map=model.device,
        use_kernels=False,  # Transformers' default ones come from the Hub, and the stock model has none
        **options,
    )


def _eager_settings(model: Any, prompt: Tensor) -> dict[str, Entrant]:
    settings = {name: Generation(model, prompt, backend) for name, backend in BACKENDS.items()}
    settings["SDPA static cache"] = Generation(model, prompt, options=_STATIC | {"disable_compile": True})
    return {name: generation.entrant() for name, generation in settings.items()}


@torch.no_grad()
def _round_to_nvfp4(model: Any) -> None:
    """So that both models hold the same weights, and their logits can be compared."""
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(dropin.load("nvfp4").NVFP4Linear.from_linear(module).weight)

"""Small random Transformers models, and a decode step to compare them by."""

from collections import Counter
from contextlib import contextmanager

import torch

from dropin.paths import watching_launches

# Weights this large make attention sharp enough for a wrong mask, cap or sink to show in the logits.
_COMMON = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.3, "head_dim": 64}
_COMMON |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_ALTERNATING = {"num_hidden_layers": 2, "sliding_window": 4}
KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 4, "head_dim": 80},
    "gemma2": _ALTERNATING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gpt_oss": _ALTERNATING | {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"},
}


def tiny_model(kind, device, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **_COMMON | KINDS.get(kind, {}) | changes)
    return AutoModelForCausalLM.from_config(config).to(device).eval()


def prompts(device, lengths=(20, 3)):
    """Padded on the left. The longest is too long to be taken for a decode step."""
    tokens = torch.randint(2, 64, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    seen = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": (tokens * seen).to(device), "attention_mask": seen.long().to(device)}


def generated_logits(model, inputs, steps=1, **options):
    """Those of the prefill, and of that many decode steps."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | options
    return torch.stack(model.generate(**inputs, max_new_tokens=steps + 1, **options).logits)


def assert_close(result, expected):
    """In float32, where only the order of sums may differ."""
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


@contextmanager
def counting_launches():
    counts = Counter()
    with watching_launches(lambda launch: counts.update([launch.name])):
        yield counts

"""Which of Transformers' classes of experts `NVFP4Experts` may stand for."""

import importlib

import pytest
import torch

from .models import transformers


def form(kind, name, *arguments, **settings):
    from dropin.adapters.transformers.nvfp4.experts import find_experts, form_of

    folder = transformers.models.auto.configuration_auto.model_type_to_module_name(kind)
    experts_class = getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name)
    config = transformers.AutoConfig.for_model(kind)
    config.update(settings)
    with torch.device("meta"):
        [experts] = find_experts(experts_class(config, *arguments).bfloat16()).values()
    return form_of(experts)


@pytest.mark.slow
def test_activations_and_limits_are_recognised():
    sizes = {"num_experts": 2, "moe_intermediate_size": 16}
    assert form("gemma4_text", "Gemma4TextExperts", **sizes)[3:] == (True, "gelu_tanh", None)
    assert form("nemotron_h", "NemotronHExperts", moe_intermediate_size=16)[3:] == (False, "relu2", None)
    assert form("deepseek_v4", "DeepseekV4Experts", swiglu_limit=10.0)[3:] == (True, "silu", 10.0)
    assert form("bailing_hybrid", "BailingHybridExperts", 0, swiglu_limits=[0])[3:] == (True, "silu", None)


@pytest.mark.slow
def test_what_computes_something_else_is_told_apart():
    assert "also has down_proj_bias and gate_up_proj_bias" in form("gpt_oss", "GptOssExperts")
    assert "normalises each expert's output" in form("ergo", "ErgoExperts")
    assert "a forward of its own" in form("llama4_text", "Llama4TextExperts")
    # The first clamps after its activation, and the second adds 1 to up.
    assert "the activation of" in form("bailing_hybrid", "BailingHybridExperts", 0, swiglu_limits=[7.0])
    assert "the activation of" in form("minimax_m3_vl_text", "MiniMaxM3VLExperts")

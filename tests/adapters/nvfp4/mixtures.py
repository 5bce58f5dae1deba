"""Tiny mixtures of experts, and their comparison with stock models that hold the decoded weights."""

import copy
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from ...nvfp4.checkpoint_tools import distance
from .models import SIZES, logits_of, transformers

MODELOPT_FILES = Path(__file__).parent / "modelopt_files"
TINY = SIZES | {"hidden_size": 32, "intermediate_size": 48, "num_experts_per_tok": 2}
KINDS = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 48, "head_dim": 16},
    "mixtral": {"num_local_experts": 3},
    "deepseek_v3": {
        "n_routed_experts": 3,
        "moe_intermediate_size": 48,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "num_key_value_heads": 2,
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16),
    },
}


def mixture(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | KINDS.get(kind, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("gate_up_proj"):
            parameter.data[:, : parameter.shape[1] // 2] *= 5  # so that one scale cannot serve both gate and up
    return model


def experts_of(nvfp4, model):
    return [module for module in model.modules() if isinstance(module, nvfp4.NVFP4Experts)]


def tensors_in(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def decoded_tensors(nvfp4, folder):
    """The checkpoint in float32, without the help of the readers under test."""
    stored = tensors_in(folder)
    plain = {key: tensor.float() for key, tensor in stored.items() if "_scale" not in key and "_packed" not in key}
    for name in (key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")):
        if f"{name}.weight_packed" in stored:
            codes, alpha = stored[f"{name}.weight_packed"], 1 / stored[f"{name}.weight_global_scale"]
        else:
            codes, alpha = stored[f"{name}.weight"], stored[f"{name}.weight_scale_2"]
        scales = stored[f"{name}.weight_scale"].view(torch.uint8)
        decode = nvfp4.reference.e2m1_and_ufp8sf_scale_to_float
        plain[f"{name}.weight"] = decode(codes, scales, alpha, is_sf_swizzled_layout=False)
    return plain


def assert_computes_as_its_twin(nvfp4, model, folder):
    """The twin is a stock model with the folder's weights. Ours may err twice as much as it does in 16 bits."""
    config = copy.deepcopy(model.config)
    del config.quantization_config

    def twin(dtype):
        options = {"config": config, "dtype": dtype, "experts_implementation": "eager", "output_loading_info": True}
        stock, report = type(model).from_pretrained(None, state_dict=decoded_tensors(nvfp4, folder), **options)
        assert not any(report.values())
        return stock.to(model.device)

    expected = logits_of(twin(torch.float32))
    assert distance(logits_of(model), expected) < 2 * distance(logits_of(twin(model.dtype)), expected)


def with_linear_experts(model):
    """As llm-compressor prepares a model, since compressed-tensors quantises only an `nn.Linear`."""
    names = ("w1", "w3", "w2") if model.config.model_type == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    for layer in model.model.layers:
        stacked, layer.mlp.experts = layer.mlp.experts, nn.ModuleList()
        for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            layer.mlp.experts.append(expert := nn.Module())
            for name, weight in zip(names, (*gate_up.chunk(2), down), strict=True):
                expert.add_module(name, linear := nn.Linear(*weight.shape[::-1], bias=False))
                linear.weight = nn.Parameter(weight.detach().clone())
    return model

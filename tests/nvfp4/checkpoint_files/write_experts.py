"""Writes the folders `modelopt_llama4` and `modelopt_nemotron_h` with ModelOpt, as write.py does the others.

    pip install nvidia-modelopt==0.49.0 transformers
    python tests/nvfp4/checkpoint_files/write_experts.py

`mixtures.safetensors` holds each one's inputs, its routes, and what Transformers' own block gives for them in float32,
with the experts' weights as ModelOpt decodes them and without the shared expert.
"""

import copy
import shutil
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parent
SIZES = {"vocab_size": 8, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


def export(config, folder):
    """The model before it was quantised, in float32, and the tensors that were written."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16().eval()
    model.config.architectures = [type(model).__name__]
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    original = copy.deepcopy(model).float()
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda model: model(torch.arange(8)[None], use_cache=False))
    shutil.rmtree(folder, ignore_errors=True)
    export_hf_checkpoint(model, export_dir=folder)
    return original, load_file(folder / "model.safetensors")


def set_decoded(weight, codes, scales, factor):
    packed = NVFP4QTensor(weight.shape, torch.float32, codes.contiguous())
    decoded = packed.dequantize(torch.float32, scale=scales.contiguous(), double_scale=factor, block_sizes={-1: 16})
    assert (decoded - weight).norm() < 0.12 * weight.norm(), "these are not that weight's tensors"
    weight.copy_(decoded)


def write_llama4(folder, x):
    sizes = {"intermediate_size": 48, "num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    model, tensors = export(transformers.Llama4TextConfig(**SIZES, **sizes), folder)
    block = model.model.layers[0].feed_forward
    for name, stack in block.experts.named_parameters(prefix="model.layers.0.feed_forward.experts"):
        for weight, codes, scales in zip(stack, tensors[name], tensors[f"{name}_weight_scale"], strict=True):
            set_decoded(weight.T, codes.T, scales.T, tensors[f"{name}_weight_scale_2"])
    weights, ids = block.router(x)[0].topk(2)
    return ids, weights, block(x)[0] - block.shared_expert(x)


def write_nemotron_h(folder, x):
    sizes = {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 16, "n_routed_experts": 3}
    model, tensors = export(transformers.NemotronHConfig(layers_block_type=["moe"], **SIZES, **sizes), folder)
    experts = model.model.layers[0].mixer.experts
    for name, stack in experts.named_parameters():
        for expert, weight in enumerate(stack):
            key = f"backbone.layers.0.mixer.experts.{expert}.{name}.weight"
            set_decoded(weight, *(tensors[key + part] for part in ("", "_scale", "_scale_2")))
    weights, ids = torch.rand(len(x), 3).topk(2)
    return ids, weights, experts(x, ids, weights)


@torch.no_grad()
def write_all():
    mixtures = {}
    for writer, write in {"modelopt_llama4": write_llama4, "modelopt_nemotron_h": write_nemotron_h}.items():
        x = torch.arange(4.0 * 32).view(4, 32).square().sin().bfloat16().float()
        for key, tensor in zip(("x", "ids", "weights", "out"), (x, *write(FOLDER / writer, x)), strict=True):
            mixtures[f"{writer}/{key}"] = tensor.contiguous()
    save_file(mixtures, FOLDER / "mixtures.safetensors")


if __name__ == "__main__":
    write_all()

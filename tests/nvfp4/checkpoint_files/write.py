"""Writes this folder's linear layers with the real exporters, which are too heavy for CI. It needs no GPU.

    pip install nvidia-modelopt==0.49.0 comfy-kitchen==0.2.44 torchao==0.18.0 diffusers transformers
    python tests/nvfp4/checkpoint_files/write.py

`products.safetensors` holds `probe(K) @ W.T` for each layer, with W as its writer decodes it. `--pickle` writes only
`released_layer.pt`, and must be run with the `dropin` of release 0.1.0, commit 9bc4905.
"""

import copy
import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

FOLDER = Path(__file__).parent


def probe(depth):
    return torch.arange(2.0 * depth).view(2, depth).sin()


def linears():
    """Tiled scales have the linear shape only in the first. Writers pad the rows of the others."""
    torch.manual_seed(0)
    layers = {"whole": nn.Linear(128, 128, False), "biased": nn.Linear(48, 20), "bare": nn.Linear(48, 37, False)}
    for layer in layers.values():
        nn.init.normal_(layer.weight, std=0.02)
    return {name: layer.bfloat16() for name, layer in layers.items()}


def decoded_by_modelopt(tensors):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    for name in (key.removesuffix(".weight_scale_2") for key in tensors if key.endswith(".weight_scale_2")):
        codes, scales, factor = (tensors[f"{name}.weight{part}"] for part in ("", "_scale", "_scale_2"))
        packed = NVFP4QTensor(torch.Size((codes.shape[0], 2 * codes.shape[1])), torch.float32, codes)
        yield name, packed.dequantize(torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16})


def write_modelopt_llama(folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, architectures=["LlamaForCausalLM"], **sizes)).bfloat16()
    recipe = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    recipe["quant_cfg"] += mtq.FP8_AFFINE_KV_CFG["quant_cfg"]
    mtq.quantize(model, recipe, lambda model: model(torch.arange(8)[None]))
    export_hf_checkpoint(model, export_dir=folder, max_shard_size="3KB")
    shards = [load_file(file) for file in folder.glob("*.safetensors")]
    return decoded_by_modelopt({key: tensor for shard in shards for key, tensor in shard.items()})


def write_modelopt_diffusion(folder, **options):
    import modelopt.torch.quantization as mtq
    from diffusers import ConfigMixin, ModelMixin
    from modelopt.torch.export import export_hf_checkpoint

    class Model(ModelMixin, ConfigMixin):
        config_name = "config.json"

    def export(**options):
        model = Model()
        model.register_to_config()
        for name, layer in linears().items():
            model.add_module(name, layer)

        def calibrate(model):
            for layer in model.children():
                layer(probe(layer.in_features).bfloat16())

        mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, calibrate)
        export_hf_checkpoint(model, export_dir=folder, **options)

    export()
    weights = list(decoded_by_modelopt(load_file(folder / "diffusion_pytorch_model.safetensors")))
    export(**options)
    return weights


def write_comfy(folder, in_header):
    """comfy-kitchen makes and names the tensors. ComfyUI adds the markers, in either place."""
    from comfy_kitchen.tensor import TensorCoreNVFP4Layout as Layout

    tensors, markers = {}, {}
    for name, layer in linears().items():
        codes, parameters = Layout.quantize(layer.weight.detach().float())
        tensors |= {f"{name}.weight{part}": each for part, each in Layout.state_dict_tensors(codes, parameters).items()}
        if layer.bias is not None:
            tensors[f"{name}.bias"] = layer.bias.detach()
        markers[name] = {"format": "nvfp4"} | ({"orig_shape": list(layer.weight.shape)} if name == "bare" else {})
        if not in_header:
            tensors[f"{name}.comfy_quant"] = torch.tensor(list(json.dumps(markers[name]).encode()), dtype=torch.uint8)
        yield name, Layout.dequantize(codes, parameters)[: layer.out_features]
    table = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": markers})}
    save_file(tensors, folder / "model.safetensors", table if in_header else None)


def write_torchao(folder):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    state = {}
    for name, layer in linears().items():
        weight = layer.weight.detach().float()
        factor = None if name == "bare" else per_tensor_amax_to_scale(weight.abs().max())
        state[f"{name}.weight"] = NVFP4Tensor.to_nvfp4(weight, 16, factor, is_swizzled_scales=name != "biased")
        yield name, state[f"{name}.weight"].dequantize()
    tensors, metadata = flatten_tensor_state_dict(state)
    save_file(tensors, folder / "model.safetensors", metadata)


def write_released_layer():
    import dropin

    shards = [load_file(file) for file in (FOLDER / "modelopt_llama").glob("*.safetensors")]
    tensors, name = {key: tensor for shard in shards for key, tensor in shard.items()}, "model.layers.0.mlp.up_proj"
    layer = dropin.load("nvfp4").NVFP4Linear.from_checkpoint(tensors, name)
    torch.save({"layer": layer, "state": layer.state_dict()}, FOLDER / "released_layer.pt")


WRITERS = {
    "modelopt_llama": write_modelopt_llama,
    "modelopt_padded": lambda folder: write_modelopt_diffusion(
        folder, padding_strategy="row_col", enable_layerwise_quant_metadata=True
    ),
    "modelopt_swizzled": lambda folder: write_modelopt_diffusion(folder, enable_swizzle_layout=True),
    "modelopt_for_comfy": lambda folder: write_modelopt_diffusion(
        folder, enable_swizzle_layout=True, padding_strategy="row_col", enable_layerwise_quant_metadata=True
    ),
    "comfy_markers": lambda folder: write_comfy(folder, in_header=False),
    "comfy_header": lambda folder: write_comfy(folder, in_header=True),
    "torchao": write_torchao,
}


def write_all():
    products = {}
    for writer, write in WRITERS.items():
        shutil.rmtree(FOLDER / writer, ignore_errors=True)
        (FOLDER / writer).mkdir()
        for name, weight in write(FOLDER / writer):
            products[f"{writer}/{name}"] = probe(weight.shape[1]) @ weight.T
    save_file(products, FOLDER / "products.safetensors")


if __name__ == "__main__":
    write_released_layer() if "--pickle" in sys.argv else write_all()

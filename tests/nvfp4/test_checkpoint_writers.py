"""Checkpoints that the real exporters wrote. checkpoint_files/write.py made those that are kept here."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .checkpoint_files.write import probe
from .checkpoint_tools import FILES, decoded, distance

PRODUCTS = load_file(FILES / "products.safetensors")
LLAMA = "model.layers.0.self_attn"


def only_file(writer):
    (file,) = (FILES / writer).glob("*.safetensors")
    return file


def error(nvfp4, layer, *keys):
    expected = torch.cat([PRODUCTS[key] for key in keys], 1)
    return distance(probe(layer.in_features) @ decoded(nvfp4, layer).T, expected)


@pytest.mark.parametrize("key", PRODUCTS)
def test_a_folder_decodes_as_its_writer_does(nvfp4, key):
    writer, name = key.split("/")
    assert error(nvfp4, nvfp4.NVFP4Linear.from_checkpoint(FILES / writer, name), key) < 1e-6


@pytest.mark.parametrize("writer", sorted({key.split("/")[0] for key in PRODUCTS} - {"modelopt_llama"}))
def test_a_handle_is_enough_and_padding_is_not_fused(nvfp4, writer):
    with safe_open(only_file(writer), "pt") as handle:
        whole = nvfp4.NVFP4Linear.from_checkpoint(handle, "whole")
        fused = nvfp4.NVFP4Linear.from_checkpoint(handle, "bare", "biased", weight_only=True)
    assert error(nvfp4, whole, f"{writer}/whole") < 1e-6
    assert error(nvfp4, fused, f"{writer}/bare", f"{writer}/biased") < 1e-6


@pytest.mark.parametrize("name", ["whole", "biased", "bare"])
@pytest.mark.parametrize(
    ("writer", "options"),
    [
        ("comfy_markers", {}),
        ("torchao", {}),
        ("modelopt_swizzled", {"scale_layout": "128x4"}),
        ("comfy_header", {"scale_layout": "128x4", "high_nibble_first": True}),
    ],
)
def test_bare_tensors_load_or_ask_for_what_the_header_said(nvfp4, writer, options, name):
    tensors, key = load_file(only_file(writer)), f"{writer}/{name}"
    if options:
        with pytest.raises(ValueError, match=rf"{name}.weight_scale is tiled.*scale_layout.*high_nibble_first"):
            nvfp4.NVFP4Linear.from_checkpoint(tensors, name)
    layer = nvfp4.NVFP4Linear.from_checkpoint(tensors, name, out_features=PRODUCTS[key].shape[1], **options)
    assert error(nvfp4, layer, key) < 1e-6


@pytest.mark.parametrize("key", ["comfy_markers/whole", "modelopt_for_comfy/biased", f"modelopt_llama/{LLAMA}.k_proj"])
def test_the_kernel_gives_the_writers_product(nvfp4, device, key):
    writer, name = key.split("/")
    layer = nvfp4.NVFP4Linear.from_checkpoint(FILES / writer, name, weight_only=True).to(device)
    expected = PRODUCTS[key] + (0 if layer.bias is None else layer.bias.cpu())
    assert distance(layer(probe(layer.in_features).to(device, torch.float16)), expected) < 1e-3


@pytest.mark.slow
def test_a_folder_of_compressed_tensors_with_a_rotation(nvfp4, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(64, 128) for name in ("up_proj", "down_proj")})
    weights = model["up_proj"].weight.detach().clone()
    apply_quantization_config(model, QuantizationConfig(config_groups={"NVFP4A16": ["Linear"]}))
    for layer in model.values():
        blocks, scheme = layer.weight.data.unflatten(1, (-1, 16)), layer.quantization_scheme.weights
        layer.weight_global_scale.data = scale = generate_gparam(blocks.min(), blocks.max())
        layer.weight_scale.data, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme, scale)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    rotation = TransformScheme(type="hadamard", apply=[TransformArgs(targets="re:.*down_proj$", location="input")])
    compressor.transform_config = TransformConfig(config_groups={"R4": rotation})
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    compressor.update_config(tmp_path)

    assert distance(decoded(nvfp4, nvfp4.NVFP4Linear.from_checkpoint(tmp_path, "up_proj")), weights) < 0.11
    with pytest.raises(ValueError, match="transform_config applies 'R4' to the input of 'down_proj'"):
        nvfp4.NVFP4Linear.from_checkpoint(tmp_path, "down_proj")

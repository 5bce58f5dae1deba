"""Experts as the real exporters wrote them. checkpoint_files/write_experts.py made those that are kept here."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from .checkpoint_tools import FILES, distance
from .expert_tools import HIDDEN, INNER, MIXTRAL, assert_computes, routed, weights_in

MIXTURES = load_file(FILES / "mixtures.safetensors")
ROUNDING = 2**-7  # of bfloat16, four times or so


def recorded(writer, device):
    return (MIXTURES[f"{writer}/{key}"].to(device) for key in ("x", "ids", "weights", "out"))


def test_modelopts_llama_4_gives_what_transformers_block_does(nvfp4, device):
    name = "model.layers.0.feed_forward.experts"
    experts = nvfp4.NVFP4Experts.from_checkpoint(FILES / "modelopt_llama4", name, device=device)
    x, ids, weights, expected = recorded("modelopt_llama4", device)
    scaled = (x[:, None] * weights[..., None]).bfloat16().flatten(0, 1)
    out = experts(scaled, ids.view(-1, 1), torch.ones_like(weights).view(-1, 1)).view(*ids.shape, -1).sum(1)
    assert distance(out, expected) < ROUNDING


def test_modelopts_nemotron_h_gives_what_transformers_experts_do(nvfp4, device):
    name = "backbone.layers.0.mixer.experts"
    experts = nvfp4.NVFP4Experts.from_checkpoint(FILES / "modelopt_nemotron_h", name, "relu2", device=device)
    x, ids, weights, expected = recorded("modelopt_nemotron_h", device)
    assert not experts.gated and distance(experts(x.bfloat16(), ids, weights), expected) < ROUNDING


@pytest.mark.slow
def test_compressed_tensors_writes_what_we_read_and_reads_what_we_write(nvfp4, device, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    torch.manual_seed(0)
    sizes = dict(zip(MIXTRAL, [(HIDDEN, INNER)] * 2 + [(INNER, HIDDEN)], strict=True))
    model = torch.nn.ModuleList(
        torch.nn.ModuleDict({name: torch.nn.Linear(*size, bias=False) for name, size in sizes.items()})
        for _ in range(3)
    )
    model[1]["w1"].weight.data *= 10
    apply_quantization_config(model, QuantizationConfig(config_groups={"NVFP4A16": ["Linear"]}))
    for layer in (layer for expert in model for layer in expert.values()):
        blocks, scheme = layer.weight.data.unflatten(1, (-1, 16)), layer.quantization_scheme.weights
        layer.weight_global_scale.data = scale = generate_gparam(blocks.min(), blocks.max())
        layer.weight_scale.data, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme, scale)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    compressor.update_config(tmp_path)
    experts = nvfp4.NVFP4Experts.from_checkpoint(tmp_path, device=device)
    assert_computes(experts, weights_in(load_file(tmp_path / "model.safetensors"), MIXTRAL, prefix=""), routed(device))

    saved = experts.to_checkpoint(projections=MIXTRAL, device="cpu")
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.load_state_dict(saved)
    compressor.decompress_model(model)
    for expert, weights in weights_in(saved, MIXTRAL, prefix="").items():
        for name, weight in zip(MIXTRAL, weights, strict=True):
            assert distance(model[expert][name].weight, weight) < ROUNDING

"""Layers for the tests of checkpoints, and what they should decode to."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

FILES = Path(__file__).parent / "checkpoint_files"


def distance(actual, expected):
    return ((actual.cpu().float() - expected.cpu().float()).norm() / expected.float().norm()).item()


def decoded(nvfp4, layer):
    """The weights that the layer's state holds, in float32."""
    alpha, bits = layer.alpha_bits.view(torch.float32), layer.input_global_scale_bits
    alpha = alpha if bits is None else alpha * bits.view(torch.float32)
    return nvfp4.reference.e2m1_and_ufp8sf_scale_to_float(layer.codes, layer.scales, alpha)


def marker(**fields):
    return torch.tensor(list(json.dumps({"format": "nvfp4", **fields}).encode()), dtype=torch.uint8)


def folder_of(tmp_path, tensors, settings, metadata=None):
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}), encoding="utf-8-sig")
    return tmp_path


def uninformative(*shape, generator):
    """Every block holds the same codes, so the values cannot show the layout."""
    return torch.rand(shape[0], shape[1] // 16, generator=generator).add(1).repeat_interleave(16, 1)


def quantized(nvfp4, rows=256, depth=128, name="q", tiled=False, high_first=False, draw=torch.randn):
    """A layer under ModelOpt's names, and its weights."""
    generator = torch.Generator().manual_seed(rows + depth)
    values = draw(rows, depth, generator=generator) * 0.02
    factor = values.abs().max() / 2688
    codes, scales = nvfp4.reference.nvfp4_quantize(values, 1 / factor, 0 if tiled else 2)
    weights = nvfp4.reference.e2m1_and_ufp8sf_scale_to_float(codes, scales, factor, is_sf_swizzled_layout=tiled)
    tensors = {
        f"{name}.weight": codes << 4 | codes >> 4 if high_first else codes,
        f"{name}.weight_scale": scales.view(torch.float8_e4m3fn),
        f"{name}.weight_scale_2": factor,
        f"{name}.input_scale": torch.tensor(2e-3),
    }
    return tensors, weights

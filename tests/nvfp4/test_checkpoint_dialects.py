"""Arrangements, configs and stray tensors: each is honoured, or refused by its key."""

import json
import math

import pytest
import torch

from .checkpoint_tools import folder_of, marker, quantized, uninformative


def as_fastvideo(tensors):
    return {
        "q.weight_packed": tensors["q.weight"],
        "q.weight_scale": tensors["q.weight_scale"].view(torch.uint8),
        "q.weight_global_scale": 1 / tensors["q.weight_scale_2"].view(1),
    }


@pytest.mark.parametrize("tiled", [False, True])
def test_scales_stored_as_bytes(nvfp4, loads_as, tmp_path, tiled):
    tensors, weights = quantized(nvfp4, tiled=tiled)
    loads_as(weights, as_fastvideo(tensors), "q")

    tensors, weights = quantized(nvfp4, tiled=tiled, draw=uninformative)
    with pytest.warns(RuntimeWarning, match=r"q.weight_scale \(torch.uint8\) may be linear or tiled.*scale_layout"):
        nvfp4.NVFP4Linear.from_checkpoint(as_fastvideo(tensors), "q")
    layout = "128x4" if tiled else "linear"
    loads_as(weights, as_fastvideo(tensors), "q", scale_layout=nvfp4.SfLayout[f"layout_{layout}"])
    loads_as(weights, folder_of(tmp_path, as_fastvideo(tensors), {"scale_layout": layout}), "q")


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("high_first", [False, True])
def test_the_config_of_sglang(nvfp4, loads_as, tmp_path, tiled, high_first):
    tensors, weights = quantized(nvfp4, tiled=tiled, high_first=high_first, draw=torch.rand)
    settings = {"checkpoint_weight_scale_layout": "swizzled" if tiled else "linear", "swap_weight_nibbles": high_first}
    loads_as(weights, folder_of(tmp_path, tensors, settings), "q")


def test_modelopts_header_without_evidence_is_refused(nvfp4, tmp_path):
    tensors, _ = quantized(nvfp4, tiled=True, draw=uninformative)
    folder = folder_of(tmp_path, tensors, {}, {"quantization_config": '{"quant_algo": "NVFP4"}'})
    with pytest.raises(ValueError, match=r"q.weight_scale .* may be linear or tiled"):
        nvfp4.NVFP4Linear.from_checkpoint(folder, "q")


@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("finished", [False, True])
def test_the_names_of_lightx2v(nvfp4, loads_as, finished, weight_only):
    tensors, weights = quantized(nvfp4, tiled=True)
    factor = tensors.pop("q.weight_scale_2")
    del tensors["q.input_scale"]
    if finished:
        tensors |= {"q.alpha": factor / 672, "q.input_global_scale": torch.tensor(672.0)}
    else:
        tensors |= {"q.weight_global_scale": 1 / factor, "q.input_absmax": torch.tensor(4.0)}
    bits = loads_as(weights, tensors, "q", weight_only=weight_only).input_global_scale_bits
    assert bits is None if weight_only else bits.view(torch.float32).item() == 672


def test_a_marker_may_keep_the_inputs_in_16_bits(nvfp4, loads_as):
    tensors, weights = quantized(nvfp4, tiled=True, high_first=True)
    tensors["q.comfy_quant"] = marker(full_precision_matrix_mult=True, group_size=16, convrot=False)
    assert loads_as(weights, tensors, "q").input_global_scale_bits is None


def test_the_headers_table_may_lack_a_prefix(nvfp4, tmp_path):
    tensors, _ = quantized(nvfp4, name="model.q", tiled=True, high_first=True)
    table = json.dumps({"layers": {"q": {"format": "nvfp4", "convrot": True}}})
    with pytest.raises(ValueError, match=r"_quantization_metadata of 'model.q' holds \{'convrot': True\}"):
        nvfp4.NVFP4Linear.from_checkpoint(
            folder_of(tmp_path, tensors, {}, {"_quantization_metadata": table}), "model.q"
        )


def test_possible_padding_is_not_fused(nvfp4, loads_as):
    (q, q_weights), (k, k_weights) = (quantized(nvfp4, 32, name=name, tiled=True) for name in "qk")
    q["q.weight"][20:] = 0
    with pytest.raises(ValueError, match=r"q.weight ends in rows of zeros.*out_features"):
        nvfp4.NVFP4Linear.from_checkpoint(q | k, "q", "k", scale_layout="128x4")
    loads_as(torch.cat([q_weights[:20], k_weights]), q | k, "q", "k", scale_layout="128x4", out_features=[20, 32])


def test_other_forms_of_the_same_tensors(nvfp4, loads_as):
    tensors, weights = quantized(nvfp4, 20, 48, tiled=True)
    scales = tensors["q.weight_scale"].view(torch.uint8).flatten()
    scales[scales == 0] = 0x7F  # the padding
    tensors["q.weight"] = tensors["q.weight"].T.contiguous().T
    tensors |= {"q.weight_scale": scales, "q.bias": None, "q.weight_scale_2": tensors["q.weight_scale_2"].item()}
    assert loads_as(weights, tensors, "q", scale_layout="128x4").scales.max() < 0x7F


def test_harmless_tensors(nvfp4, loads_as):
    tensors, weights = quantized(nvfp4, name="k_proj")
    tensors |= {f"k_proj.{key}": torch.tensor(0.5) for key in ("k_scale", "v_scale", "k_bias", "output_scale")}
    tensors["k_proj.weight_zero_point"] = torch.zeros(256, 8).to(torch.float8_e4m3fn)
    tensors |= {"k_proj.weight_shape": torch.tensor([256, 128]), "k_proj_2.anything": torch.ones(1)}
    loads_as(weights, tensors, "k_proj")


def scales_with(byte):
    scales = torch.full((256, 8), 0x38, dtype=torch.uint8)
    scales[255, 7] = byte
    return scales.view(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("weight_zero_point", torch.ones(256, 8), "asymmetric"),
        ("svdquant_lora_a", torch.ones(4, 128), "SVDQuant"),
        ("lora_A.weight", torch.ones(4, 128), "cannot honour"),
        ("input_quantizer._pre_quant_scale", torch.ones(128), "cannot honour"),
        ("output_scale", torch.ones(()), "cannot honour"),
        ("input_global_scale", torch.ones(()), "cannot honour"),
        ("weight_global_scale", torch.ones(()), "cannot honour"),
        ("comfy_quant", marker(format="mxfp8"), "got 'mxfp8'"),
        ("comfy_quant", marker(convrot=True), "convrot"),
        ("comfy_quant", marker(group_size=32), "got 32"),
        ("comfy_quant", marker()[:-1], "not valid JSON"),
        ("comfy_quant", marker().bfloat16(), "got torch.bfloat16"),
        ("weight_scale", scales_with(0x7F), "0x7F.*NaN"),
        ("weight_scale", scales_with(0xFF), "0xFF.*NaN"),
        ("weight_scale", scales_with(0xB8), "0xB8.*negative"),
        ("weight_scale", scales_with(0x38).bfloat16(), "got torch.bfloat16"),
        ("weight_scale", scales_with(0x38).repeat(1, 2), r"got \[256, 16\]"),
        ("weight_scale_2", torch.tensor(math.nan), "got nan"),
        ("weight_scale_2", torch.tensor(-1.0), "got -1"),
        ("weight_scale_2", torch.tensor(1e-6).half(), "float16"),
        ("input_scale", torch.tensor(math.inf), "got inf"),
        ("bias", torch.full((256,), math.nan), "got nan"),
        ("bias", torch.ones(250), r"\[256\], got \[250\]"),
        ("weight", torch.empty(256, 64, dtype=torch.uint8, device="meta"), "meta"),
        ("weight", torch.zeros(2, 256, 64, dtype=torch.uint8), r"got \[2, 256, 64\]"),
    ],
)
def test_a_tensor_is_refused_by_its_key(nvfp4, key, value, message):
    with pytest.raises(ValueError, match=rf"q\.{key}.*{message}"):
        nvfp4.NVFP4Linear.from_checkpoint(quantized(nvfp4)[0] | {f"q.{key}": value}, "q")


BAD_TARGET = {"apply": [{"targets": ["re:("], "location": "input"}]}


@pytest.mark.parametrize(
    ("changes", "settings", "options", "message"),
    [
        ({}, {"scale_layout": "8x4"}, {}, "config's scale_layout.*got '8x4'"),
        ({}, {"enable_swizzle_layout": "no"}, {}, "enable_swizzle_layout.*got 'no'"),
        ({}, {"transform_config": {"config_groups": {"u": BAD_TARGET}}}, {}, r"transform_config.*'re:\('"),
        ({}, {"shuffle_weights": True}, {"scale_layout": "linear"}, "shuffle_weights=True"),
        ({}, {"shuffle_weights": True}, {}, "shuffle_weights=True"),
        ({}, {"swap_weight_nibbles": "false"}, {}, "swap_weight_nibbles.*got 'false'"),
        ({}, {}, {"scale_layout": "tiled"}, "scale_layout must be.*got 'tiled'"),
        ({}, {}, {"out_features": 255}, "out_features must be from 256 to 256.*got 255"),
        ({}, {}, {"out_features": [1, 2]}, r"out_features must have one size.*\[1, 2\]"),
        ({"q.weight_shape": torch.tensor([256, 120])}, {}, {}, r"declared as \[256, 120\]"),
        ({"q.input_scale": torch.tensor(1e-42)}, {}, {}, "product of the global scales of 'q'.*got 0.0"),
    ],
)
def test_what_is_declared_must_be_possible(nvfp4, tmp_path, changes, settings, options, message):
    folder = folder_of(tmp_path, quantized(nvfp4)[0] | changes, settings)
    with pytest.raises(ValueError, match=message):
        nvfp4.NVFP4Linear.from_checkpoint(folder, "q", **options)

"""Where linear and tiled scales have one shape: what the values and the declarations decide."""

import json

import pytest
import torch

from .checkpoint_tools import folder_of, marker, quantized, uninformative

MODELOPT = {"quant_algo": "NVFP4"}


def with_outlying_columns(*shape, generator):
    return torch.randn(shape, generator=generator) * torch.randn(shape[1], generator=generator).mul(1.5).exp()


def with_two_large_columns(*shape, generator):
    values = torch.randn(shape, generator=generator)
    values[:, [3, 40]] *= 5
    return values


def with_zeros_on_top(*shape, generator):
    values = torch.randn(shape, generator=generator)
    values[: shape[0] // 2] = 0
    return values


def sparse(*shape, generator):
    kept = torch.rand(shape[0], shape[1] // 16, generator=generator).lt(0.3).repeat_interleave(16, 1)
    return torch.randn(shape, generator=generator) * kept


@pytest.mark.filterwarnings("ignore:.*may be linear or tiled")
@pytest.mark.parametrize("draw", [torch.randn, torch.rand, uninformative, with_outlying_columns, sparse])
@pytest.mark.parametrize("shape", [(128, 64), (384, 256), (128, 4096)])
def test_linear_scales_are_never_taken_for_tiled(nvfp4, loads_as, draw, shape):
    tensors, weights = quantized(nvfp4, *shape, draw=draw)
    loads_as(weights, tensors, "q")


@pytest.mark.filterwarnings("error:.*may be linear or tiled")
@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize(
    ("shape", "draw"),
    [((3072, 64), with_two_large_columns), ((256, 64), with_outlying_columns), ((256, 4096), with_zeros_on_top)],
)
def test_uneven_weights_show_their_layout(nvfp4, loads_as, tmp_path, shape, draw, tiled):
    tensors, weights = quantized(nvfp4, *shape, tiled=tiled, draw=draw)
    loads_as(weights, folder_of(tmp_path, tensors, MODELOPT), "q")


@pytest.mark.filterwarnings("error:.*may be linear or tiled")
def test_doubt_is_told_unless_the_names_settle_it(nvfp4, loads_as):
    tensors, weights = quantized(nvfp4, draw=uninformative)
    with pytest.warns(RuntimeWarning, match="q.weight_scale .* may be linear or tiled"):
        loads_as(weights, tensors, "q")
    renamed = {"q.weight_packed": tensors["q.weight"], "q.weight_global_scale": 1 / tensors["q.weight_scale_2"]}
    loads_as(weights, renamed | {"q.weight_scale": tensors["q.weight_scale"]}, "q")


def test_values_that_only_lean_to_tiled_are_refused(nvfp4, monkeypatch):
    monkeypatch.setattr(nvfp4.checkpoints.arrangement, "_CERTAIN", 1000)
    with pytest.raises(ValueError, match="may be linear or tiled"):
        nvfp4.NVFP4Linear.from_checkpoint(quantized(nvfp4, tiled=True)[0], "q")


def test_a_table_declares_nothing_for_a_layer_that_it_lacks(nvfp4, loads_as, tmp_path):
    tensors, weights = quantized(nvfp4)
    table = json.dumps({"layers": {"other": {"format": "float8_e4m3fn"}}})
    loads_as(weights, folder_of(tmp_path, tensors, MODELOPT, {"_quantization_metadata": table}), "q")


def test_a_contradicted_declaration_needs_the_option(nvfp4, loads_as, tmp_path):
    load = nvfp4.NVFP4Linear.from_checkpoint
    with pytest.raises(ValueError, match=r"q.weight_scale is declared to be in layout_128x4.*layout_linear"):
        load(quantized(nvfp4)[0] | {"q.comfy_quant": marker()}, "q")
    tensors, weights = quantized(nvfp4, tiled=True)
    folder = folder_of(tmp_path, tensors, {"scale_layout": "linear"})
    with pytest.raises(ValueError, match=r"declared to be in layout_linear.*Pass scale_layout"):
        load(folder, "q")
    right = loads_as(weights, folder, "q", scale_layout="128x4")
    assert not torch.equal(load(folder, "q", scale_layout="linear").scales, right.scales)


@pytest.mark.parametrize("tiled", [False, True])
def test_modelopts_setting_gives_the_layout(nvfp4, loads_as, tmp_path, tiled):
    tensors, weights = quantized(nvfp4, tiled=tiled, draw=uninformative)
    loads_as(weights, folder_of(tmp_path, tensors, MODELOPT | {"enable_swizzle_layout": tiled}), "q")


@pytest.mark.parametrize("settings", [{"is_swizzled": True}, {"scale_layout": "tiles"}, {"nibble_order": "low"}])
def test_options_overrule_unknown_settings(nvfp4, loads_as, tmp_path, settings):
    tensors, weights = quantized(nvfp4, tiled=True)
    loads_as(weights, folder_of(tmp_path, tensors, settings), "q", scale_layout="128x4", high_nibble_first=False)

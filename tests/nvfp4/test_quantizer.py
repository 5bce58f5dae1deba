"""The format itself, in literal bytes, since the kernel and its reference could share a misreading."""

import math
import warnings

import numpy as np
import pytest
import torch

from dropin.parity import compare_exactly
from dropin.suites.nvfp4.cases import Quantize


@pytest.fixture(params=["kernel", "reference"])
def api(request, nvfp4):
    return nvfp4 if request.param == "kernel" else nvfp4.reference


def quantize_block(api, device, values, global_scale=1.0, **options):
    """One block's 16 codes and its scale byte."""
    x = torch.tensor([[*values, *[0.0] * (16 - len(values))]], dtype=torch.bfloat16, device=device)
    codes, scales = api.nvfp4_quantize(x, torch.tensor(global_scale), 2, **options)
    return [byte >> shift & 15 for byte in codes[0].tolist() for shift in (0, 4)], scales.item()


def test_ties_go_to_the_even_code_and_signs_stay(api, device):
    values = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]
    codes = [0, 2, 2, 4, 4, 6, 6, 7]
    assert quantize_block(api, device, values + [-x for x in values]) == (codes + [8 + code for code in codes], 0x38)


@pytest.mark.parametrize(
    ("values", "global_scale", "codes", "scale"),
    [
        ([0.0, -0.0], 1.0, [0, 8], 0),
        ([0.0, -0.0], math.inf, [0, 8], 0),
        ([6 * 2**-9, 2**-10], 1.0, [7, 1], 1),
        ([6 * 2**-10, -(2**-20)], 1.0, [7, 15], 0),
        ([6.375], 1.0, [7], 0x38),
        ([7.125], 1.0, [7], 0x3A),
        ([1e4, -448], 1.0, [7, 10], 0x7E),
        ([-math.inf, 896], 1.0, [15, 4], 0x7E),
        ([math.nan, -1], 1.0, [0, 0], 0x7F),
    ],
)
def test_edges_of_the_scale(api, device, values, global_scale, codes, scale):
    assert quantize_block(api, device, values, global_scale) == (codes + [0] * (16 - len(codes)), scale)


@pytest.mark.parametrize(
    ("values", "mode", "codes", "scale"),
    [
        ([6, 4.5], "MAE", [6, 5], 0x3C),  # exact in steps of 1.5
        ([6, 4], "MAE", [7, 6], 0x38),  # exact in steps of 1
        ([6, 3], 0, [7, 5], 0x38),  # exact in both
        # Steps of 1 miss by 0.5 once, and steps of 1.5 by 0.25 three times.
        ([6, 4.5, 1, 1, 1], "MAE", [7, 6, 2, 2, 2], 0x38),
        ([6, 4.5, 1, 1, 1], 1, [6, 5, 1, 1, 1], 0x3C),
    ],
)
def test_four_over_six_takes_the_smaller_error(api, nvfp4, device, values, mode, codes, scale):
    results = quantize_block(api, device, values, nvfp4_4over6=nvfp4.NVFP44Over6Config(err_mode=mode))
    assert results == (codes + [0] * (16 - len(codes)), scale)


def test_e4m3_is_in_units_of_six_over_the_global_scale(api, device):
    x = torch.tensor([[2.0, -1, *[0] * 14]], device=device).to(torch.float8_e4m3fn)
    codes, scales = api.nvfp4_quantize(x, 448.0, 2)
    assert (codes[0, 0].item(), scales.item()) == (0xD7, 0x40)
    values = api.e2m1_and_ufp8sf_scale_to_float(codes, scales, 1 / 448, is_sf_swizzled_layout=False)
    assert values[0, 0].item() == pytest.approx(2 * 6 / 448)


def test_decoding(api, device):
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8, device=device)
    scale = torch.tensor([[0x44]], dtype=torch.uint8, device=device)
    values = api.e2m1_and_ufp8sf_scale_to_float(codes, scale, 0.25, is_sf_swizzled_layout=False)
    magnitudes = 3 * 0.25 * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    compare_exactly("values", values, torch.cat([magnitudes, -magnitudes])[None])


@pytest.mark.parametrize(("layout", "shape", "offset"), [(0, (256, 8), 1561), (1, (200, 8), 1573), (2, (200, 6), 1163)])
def test_where_a_scale_is_stored(api, device, layout, shape, offset):
    """Block 5 of row 193, and zero everywhere else. In 128x4 it is at (2 + 1) * 512 + 1 * 16 + 2 * 4 + 1."""
    x = torch.zeros(200, 96, dtype=torch.float16, device=device)
    x[193, 85] = 6
    _, scales = api.nvfp4_quantize(x, 1.0, layout)
    assert scales.shape == shape
    assert scales.flatten().nonzero().flatten().tolist() == [offset]


@pytest.mark.parametrize("name", ["block_scale_interleave", "nvfp4_block_scale_interleave"])
def test_interleaving_linear_scales_gives_the_default_layout(nvfp4, draw, name):
    problem = draw(Quantize((33, 80), layout=2))
    _, linear = problem.call(nvfp4)
    _, tiled = problem.call(nvfp4, sfLayout=nvfp4.SfLayout.layout_128x4)
    assert torch.equal(getattr(nvfp4, name)(linear.view(torch.float8_e4m3fn)), tiled.flatten())


def test_per_token_scales_decode_rows_of_any_size(nvfp4, device):
    torch.manual_seed(0)
    x = torch.randn(4, 256, device=device) * torch.tensor([[1e-9], [1], [1e9], [0]], device=device)
    codes, scales, row_scales = nvfp4.nvfp4_quantize(x.bfloat16(), 1 / 2688, 1, per_token_activation=True)
    values = nvfp4.e2m1_and_ufp8sf_scale_to_float(codes, scales, row_scales, is_sf_8x4_layout=True)
    assert ((values - x).norm(dim=1) <= 0.12 * x.norm(dim=1)).all()


def test_per_token_scales_are_three_divisions(api, device):
    largest, base, one = np.arange(1, 33, dtype=np.float32), np.float32(1 / 2688), np.float32(1)
    expected = one / (one / base / largest)
    assert (expected != largest * base).any()
    x = torch.tensor(largest, device=device)[:, None].repeat(1, 16).half()
    assert api.nvfp4_quantize(x, 1 / 2688, per_token_activation=True)[2].tolist() == expected.tolist()


@pytest.mark.parametrize("global_scale", ["usual", "inverted"])
def test_four_over_six_warns_while_it_is_set(nvfp4, draw, monkeypatch, compile_whole, global_scale):
    problem = draw(Quantize((3, 32), global_scale=global_scale))
    function = getattr(nvfp4, problem.function)
    monkeypatch.setenv("FLASHINFER_NVFP4_4OVER6", "0")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "FLASHINFER")
        expected = problem.call(nvfp4)
        monkeypatch.setenv("FLASHINFER_NVFP4_4OVER6", "1")
        assert all(map(torch.equal, problem.call(nvfp4, nvfp4_4over6=None), expected))
    for each in (function, function, compile_whole(function)):
        with pytest.warns(RuntimeWarning, match="FLASHINFER_NVFP4_4OVER6=1 is not supported"):
            assert all(map(torch.equal, problem.call_function(each), expected))


def test_a_column_major_matrix_is_ready_to_be_b(nvfp4, draw):
    problem = draw(Quantize((12, 80)))
    for transposed, result in zip(problem.call(nvfp4, a=problem.arguments["a"].T), problem.call(nvfp4), strict=True):
        assert torch.equal(transposed, result.T) and transposed.T.is_contiguous()


@pytest.mark.parametrize(("shape", "tiles"), [((0, 32), (0, 4)), ((3, 0), (128, 0))])
def test_empty_matrices(nvfp4, device, shape, tiles):
    codes, scales = nvfp4.fp4_quantize(torch.empty(shape, dtype=torch.float16, device=device), 1.0)
    assert (codes.shape, scales.shape) == ((shape[0], shape[1] // 2), tiles)
    assert nvfp4.e2m1_and_ufp8sf_scale_to_float(codes, scales).shape == shape
    assert nvfp4.block_scale_interleave(scales).shape == (0,)


@pytest.mark.gpu
def test_a_matrix_of_more_than_2_to_the_31_elements(nvfp4, draw):
    problem = draw(Quantize((128, 8192)))
    codes, scales = problem.call(nvfp4)
    all_codes, all_scales = problem.call(nvfp4, a=problem.arguments["a"].repeat(2050, 1))
    assert torch.equal(all_codes[-128:], codes) and torch.equal(all_scales[-128:], scales)

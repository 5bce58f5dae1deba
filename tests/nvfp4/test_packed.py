"""The names that Transformers' own NVFP4 layer uses. tests/adapters has them under that layer."""

import math

import pytest
import torch

from dropin.paths import taking


@pytest.fixture
def weight(device):
    return torch.randn(20, 192, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


def test_packing_and_multiplying(nvfp4, weight, device, path):
    packed = nvfp4.pack(weight.cpu().T.contiguous().T, device=device)
    global_scale = 2688 / weight.abs().max().float()
    codes, scales = nvfp4.reference.nvfp4_quantize(weight, global_scale)
    linear = nvfp4.reference.nvfp4_quantize(weight, global_scale, nvfp4.SfLayout.layout_linear)[1]
    expected = (codes, scales.view(torch.int32), global_scale.view(1), 20, 192, linear)
    torch.testing.assert_close(tuple(packed), expected, rtol=0, atol=0)
    assert packed.sf.shape == nvfp4.swizzled_sf_shape(20, 192) == (128, 3)
    x = weight[:6].view(2, 3, 192)
    with taking(path):
        assert torch.equal(nvfp4.gemm(packed, x), nvfp4.linear_fp4(x, codes, scales, 1 / global_scale))


def test_bad_input(nvfp4, weight):
    packed = nvfp4.pack(weight)
    for error, message, call in [
        (ValueError, "k must have a multiple of 16.*24", lambda: nvfp4.swizzled_sf_shape(8, 24)),
        (ValueError, "n must be at least 0", lambda: nvfp4.swizzled_sf_shape(-1, 16)),
        (ValueError, r"weight must have shape.*\[192\]", lambda: nvfp4.pack(weight[0])),
        (ValueError, "weight must be finite, but holds inf", lambda: nvfp4.pack(weight * math.inf)),
        (TypeError, "packed must be a PackedWeight", lambda: nvfp4.gemm(weight, weight)),
        (ValueError, r"qweight must have shape \[21, 96\]", lambda: nvfp4.gemm(packed._replace(n=21), weight)),
        (TypeError, "sf must be torch.int32", lambda: nvfp4.gemm(packed._replace(sf=packed.sf_rowmajor), weight)),
    ]:
        with pytest.raises(error, match=message):
            call()

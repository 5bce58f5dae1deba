"""The FlashInfer that SGLang pins. Its kernels need a GPU, so every result here is ours."""

import sys
from unittest.mock import Mock

import flashinfer
import pytest
import torch

import dropin


def test_a_product_with_its_own_defaults_and_enums():
    x, weight = torch.randint(-2, 3, (2, 128, 64)).bfloat16() * 3
    one = torch.ones(1)
    codes, scales = flashinfer.nvfp4_quantize(x, one)
    weight_codes, weight_scales = flashinfer.nvfp4_quantize(weight, one, sfLayout=flashinfer.SfLayout.layout_128x4)
    assert torch.equal(flashinfer.fp4_quantize(x, one)[0], codes)
    out = flashinfer.mm_fp4(codes, weight_codes.T, scales, weight_scales.T, one, torch.half)
    assert torch.equal(out.float(), x.float() @ weight.float().T)


def test_the_rest_stays_its_own():
    assert flashinfer.__version__ == "0.7.7" and flashinfer.SfLayout is not dropin.load("nvfp4").SfLayout
    assert flashinfer.mm_fp4.is_backend_supported("cutlass", 100)
    assert not flashinfer.mm_fp4.is_backend_supported("cutlass", 90)


def test_mxfp4_goes_back_to_it(monkeypatch):
    class ReachedTheGpuError(Exception): ...

    definitions = sys.modules["flashinfer.quantization.fp4_quantization"]
    monkeypatch.setattr(definitions, "_check_block_scale_quantization_support", Mock(side_effect=ReachedTheGpuError))
    with pytest.warns(UserWarning, match="to the original: sf_vec_size"), pytest.raises(ReachedTheGpuError):
        flashinfer.fp4_quantize(torch.ones(128, 64).bfloat16(), None, 32, True)

"""`dropin.install()`, with and without stand-ins for the installed frameworks."""

import importlib
import inspect
import sys

import pytest
import torch

import dropin
from dropin import aliases
from dropin.aliases import ALIASES
from dropin.aliases.replacements import replacement_of

from ..harness.processes import output_of

pytestmark = pytest.mark.usefixtures("site")


@pytest.mark.parametrize("path", [path for path, alias in ALIASES.items() if alias.stand_in])
def test_every_path_resolves_without_its_framework(load_kernel, path):
    dropin.install()
    alias, module = ALIASES[path], importlib.import_module(path)
    kernel = load_kernel(alias.kernel)
    for name in kernel.__all__ if alias.whole else (*alias.names, *alias.defaults):
        assert (
            callable(getattr(module, name))
            if name in alias.adapters
            else getattr(module, name) is getattr(kernel, name)
        )


def test_code_written_for_the_upstreams_runs(device):
    dropin.install()
    import flashinfer
    from fastvideo.layers.quantization import nvfp4_config
    from fastvideo_kernel.triton_kernels.fused_compress_topk import fused_topk_mask

    codes, scales = flashinfer.nvfp4_quantize(
        torch.full((2, 16), 6.0, dtype=torch.half, device=device), 1.0, sfLayout=flashinfer.SfLayout.layout_128x4
    )
    product = nvfp4_config._mm_fp4(codes, codes.T, scales, scales.T, 0.5, torch.half, None)
    assert product.tolist() == [[288, 288]] * 2
    assert nvfp4_config._mm_fp4.__globals__ is vars(nvfp4_config)
    assert fused_topk_mask(torch.tensor([[[[1.0, 3, 2]]]], device=device), 2).tolist() == [[[[False, True, True]]]]


def test_a_stand_ins_modules_are_its_attributes(load_kernel):
    dropin.install()
    import fastvideo_kernel

    assert fastvideo_kernel.triton_kernels.fused_compress_topk.fused_block_mean is load_kernel("vsa").fused_block_mean
    with pytest.raises(AttributeError, match=r"stand-in.*'sliding_tile_attention'"):
        _ = fastvideo_kernel.sliding_tile_attention


def test_a_submodule_does_not_hide_the_function_of_its_name():
    dropin.install()
    from fastvideo_kernel.block_sparse_attn import block_sparse_attn

    assert sys.modules["fastvideo_kernel"].block_sparse_attn is block_sparse_attn


@pytest.mark.parametrize("imported_before", [False, True])
def test_the_rest_of_an_installed_framework_stays(load_kernel, site, imported_before):
    site("flashinfer/__init__.py", "from .quantization import SfLayout, fp4_quantize, mxfp4_quantize\nversion = 6")
    site("flashinfer/quantization/__init__.py", "from .definitions import *")
    site(
        "flashinfer/quantization/definitions.py",
        """
        SfLayout = "theirs"
        def fp4_quantize(): return "theirs"
        def mxfp4_quantize(): return fp4_quantize()
        """,
    )
    site("flashinfer/decode.py", "name = 'theirs'")
    if imported_before:
        importlib.import_module("flashinfer")
    dropin.install()
    import flashinfer.decode
    import flashinfer.gemm

    nvfp4 = load_kernel("nvfp4")
    assert flashinfer.fp4_quantize is flashinfer.quantization.fp4_quantize
    assert replacement_of(flashinfer.fp4_quantize).ours is nvfp4.fp4_quantize
    assert flashinfer.mm_fp4 is flashinfer.gemm.mm_fp4 is nvfp4.mm_fp4
    assert flashinfer.mxfp4_quantize() == flashinfer.SfLayout == flashinfer.decode.name == "theirs"
    assert "version = 6" in inspect.getsource(flashinfer)


def test_a_frameworks_own_callers_reach_the_kernel(load_kernel, site):
    """Its parents here are namespace packages."""
    site("sglang/__init__.py")
    site(
        "sglang/srt/models/inkling_common/sconv.py",
        """
        from .kernels.sconv import causal_conv1d
        def fused_draft_extend_sconv_cache(): ...
        def forward(): return causal_conv1d, fused_draft_extend_sconv_cache
        """,
    )
    site("sglang/srt/models/inkling_common/kernels/sconv.py", "def causal_conv1d(): ...")
    site("sglang/srt/models/llama.py", "name = 'theirs'")
    dropin.install("sconv")
    from sglang.srt.models import llama
    from sglang.srt.models.inkling_common.sconv import forward

    sconv = load_kernel("sconv")
    reached = [replacement_of(function).ours for function in forward()]
    assert reached == [sconv.causal_conv1d, sconv.fused_draft_extend_sconv_cache] and llama.name == "theirs"


def test_a_flash_mla_built_for_another_torch_does_no_harm(load_kernel, site):
    site("flash_mla/__init__.py", "raise ImportError('undefined symbol')")
    dropin.install("flash_mla")
    with pytest.warns(UserWarning, match="stands in for all of flash_mla.*undefined symbol"):
        from flash_mla.flash_mla_interface import get_mla_metadata

    assert get_mla_metadata is load_kernel("flash-mla").get_mla_metadata


def test_only_those_named_and_more_later():
    dropin.install("lean-attention", "flashinfer.gemm")
    import flashinfer.gemm
    import sglang.kernels.ops.attention.decode_attention  # noqa: F401

    assert not hasattr(flashinfer, "mm_fp4")
    for path in "flash_mla", "fastvideo", "sglang.srt", "flashinfer.quantization":
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(path)
    dropin.install("nvfp4")
    dropin.install("nvfp4")
    assert flashinfer.mm_fp4 is flashinfer.gemm.mm_fp4
    assert sys.meta_path.count(aliases._FINDER) == 1


def test_an_unknown_name_installs_nothing():
    with pytest.raises(ValueError, match=r"names must be .*flash-mla.*got 'flash'"):
        dropin.install("vsa", "flash")
    assert aliases._FINDER not in sys.meta_path


@pytest.mark.host
def test_installing_imports_no_torch():
    assert output_of("-c", "import dropin, sys; dropin.install(); print('torch' in sys.modules)") == "False\n"

"""The Python of sgl-flash-mla and of sglang-kernel, as on a GPU. Only their binaries, which need one, are left out."""

import math
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from unittest import mock

import pytest
import torch

from dropin.aliases import flash_mla as table
from dropin.aliases import overlay
from dropin.aliases.handing_back import lacked_keywords
from dropin.aliases.replacements import replacement_of

from .attention import assert_close, attend, keys_at

WRAPPER = "sglang.kernels.ops.attention.flash_mla_interface"
HEADS, TOPK, SCALE = 16, 64, 0.05


@pytest.fixture(autouse=True)
def _imported_afresh(mla, monkeypatch):
    def forget():
        names = [name for name in sys.modules if name == WRAPPER or name.startswith(("flash_mla", "sgl_kernel"))]
        return {name: sys.modules.pop(name) for name in names}

    monkeypatch.setattr(overlay, "ABSENT", {})
    before = forget()
    yield
    forget()
    sys.modules.update(before)


@pytest.fixture
def binary(monkeypatch):
    """Records what would reach the fork's kernels."""
    ops = mock.Mock()
    monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
    monkeypatch.setattr(import_module("flash_mla.flash_mla_interface"), "get_ops", lambda use_legacy: ops)
    return ops


@pytest.fixture
def sgl_kernel():
    sys.modules["sgl_kernel"] = module_from_spec(PathFinder.find_spec("sgl_kernel"))
    return import_module("sgl_kernel.flash_mla")


def sparse_call(mla, kv_format):
    """The arguments of a decode but for its metadata, and its result."""
    cache = mla.quantize_k_cache(torch.randn(2, 64, 1, 512).bfloat16(), kv_format=kv_format)
    q, indices = torch.randn(2, 1, HEADS, 512).bfloat16(), torch.randperm(128).int().view(2, 1, TOPK)
    lengths = torch.full((2,), TOPK, dtype=torch.int32)
    expected, _ = attend(q, keys_at(mla.dequantize_k_cache(cache, kv_format=kv_format), indices), SCALE)
    options = {"softmax_scale": SCALE, "is_fp8_kvcache": True, "indices": indices}
    return (q, cache, lengths.new_empty(2, 0), lengths, 512), options, expected


def test_ours_takes_every_parameter(binary, sgl_kernel):
    for module in import_module("flash_mla"), sgl_kernel:
        replaced = [made for function in vars(module).values() if (made := replacement_of(function))]
        assert len(replaced) >= 3 and not any(lacked_keywords(made.original, made.ours) for made in replaced)


def test_the_forks_metadata_serves_a_call_of_ours_and_then_one_of_its_own(mla, binary):
    wrapper, fork = import_module(WRAPPER), import_module("flash_mla")
    assert fork.__version__ == "1.0.0" and fork.has_legacy()
    (q, *others), options, expected = sparse_call(mla, "V41_SPLIT")
    metadata = wrapper.get_mla_metadata()
    assert_close(wrapper.flash_mla_with_kvcache(q, *others, *metadata, **options)[0], expected)
    assert not binary.method_calls

    binary.sparse_decode_fwd.return_value = ("out", "lse", "schedule", "splits")
    scale = torch.ones(1)
    with pytest.warns(UserWarning, match="flash_mla_with_kvcache to the original: got descale_q"):
        results = wrapper.flash_mla_with_kvcache(q, *others, *metadata, descale_q=scale, descale_k=scale, **options)
    # It got no schedule, and so makes its own.
    assert results == ("out", "lse") and binary.sparse_decode_fwd.call_args.args[5:7] == (None, None)


@pytest.mark.parametrize(("major", "is_the_forks"), [(8, False), (9, True)])
def test_a_schedule_in_tensors_is_the_forks_wherever_it_could_use_one(binary, monkeypatch, major, is_the_forks):
    monkeypatch.setattr(table, "cuda_major", lambda: major)
    binary.get_mla_decoding_metadata.return_value = ["schedule", "splits"]
    schedule, _ = import_module(WRAPPER).get_mla_metadata(torch.ones(2, dtype=torch.int32), HEADS, 1)
    assert isinstance(schedule, str) == is_the_forks


@pytest.mark.parametrize("kv_format", ["V41_SPLIT", "V32_NO_ROPE"])
def test_528_bytes_in_sglang_kernel(mla, sgl_kernel, kv_format):
    arguments, options, expected = sparse_call(mla, kv_format)
    sizes = (arguments[3], HEADS, 1, HEADS, True, TOPK) if kv_format == "V32_NO_ROPE" else ()
    # By position, the descales come before these two.
    rest = (SCALE, False, None, None, True, options["indices"])
    out, _ = sgl_kernel.flash_mla_with_kvcache(*arguments, *sgl_kernel.get_mla_metadata(*sizes), *rest)
    assert_close(out, expected)


def test_sglang_kernels_statistics_are_in_base_2(sgl_kernel):
    kv, q = torch.randn(TOPK, 1, 576).bfloat16(), torch.randn(1, HEADS, 576).bfloat16()
    _, largest, lse = sgl_kernel.flash_mla_sparse_fwd(q, kv, torch.arange(TOPK).int()[None, None], SCALE)
    scores = q.float() @ kv[:, 0].float().T * SCALE
    torch.testing.assert_close(largest, scores.amax(-1) / math.log(2), atol=1e-3, rtol=0)
    torch.testing.assert_close(lse, scores.logsumexp(-1) / math.log(2), atol=1e-3, rtol=0)

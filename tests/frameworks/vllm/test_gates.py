"""Which backend vLLM's own selector picks on each GPU, and which calls its own kernels keep."""

from types import SimpleNamespace

import pytest
import torch
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.ops import flashmla, triton_decode_attention
from vllm.v1.attention.selector import AttentionSelectorConfig

from dropin.aliases.replacements import replace, replacement_of


def backend(asked=None, head_size=576, cache="auto", **options):
    config = AttentionSelectorConfig(head_size, torch.bfloat16, cache, None, use_mla=True, **options)
    with set_current_vllm_config(VllmConfig()):
        return current_platform.get_attn_backend_cls(asked, config, num_heads=16).rpartition(".")[2]


@pytest.mark.parametrize(
    ("capability", "options", "expected"),
    [
        (75, {}, "TritonMLABackend"),
        (80, {}, "FlashMLABackend"),
        (80, {"head_size": 320}, "TritonMLABackend"),
        (80, {"asked": AttentionBackendEnum.TRITON_MLA}, "TritonMLABackend"),
        (86, {"cache": "fp8"}, "TritonMLABackend"),
        (89, {"cache": "fp8"}, "FlashMLABackend"),
        (89, {"use_sparse": True}, "FlashMLASparseBackend"),
        (90, {"use_sparse": True, "cache": "fp8_ds_mla"}, "FlashMLASparseBackend"),
        (120, {}, "TritonMLABackend"),
        (120, {"asked": AttentionBackendEnum.FLASHMLA}, "FlashMLABackend"),
    ],
)
def test_the_backend_that_is_chosen(pretend, capability, options, expected):
    pretend(capability)
    assert backend(**options) == expected


@pytest.mark.parametrize(
    ("capability", "options"),
    [
        (80, {"use_sparse": True}),  # no FP8 for the indexer's queries
        (90, {"use_sparse": True, "cache": "nvfp4_ds_mla"}),  # no writer of V3.2's NVFP4 records
        (100, {"asked": AttentionBackendEnum.FLASHMLA}),
    ],
)
def test_a_gate_stays_shut(pretend, capability, options):
    pretend(capability)
    with pytest.raises(ValueError, match=r"No valid attention backend|not valid for this configuration"):
        backend(**options)


@pytest.mark.parametrize(("capability", "is_left"), [(80, False), (90, False), (100, True), (120, False)])
def test_blackwell_keeps_its_own_kernels(pretend, capability, is_left):
    pretend(capability)
    for function in flashmla.flash_mla_with_kvcache, flashmla.flash_mla_sparse_fwd:
        assert any(reason() for reason in replacement_of(function).left) == is_left


def test_batch_invariance_keeps_vllms_kernels(pretend, monkeypatch):
    pretend(80)
    monkeypatch.setitem(vars(envs), "VLLM_BATCH_INVARIANT", True)
    assert not flashmla.is_flashmla_dense_supported()[0]
    for function in flashmla.flash_mla_with_kvcache, triton_decode_attention.decode_attention_fwd:
        assert "VLLM_BATCH_INVARIANT" in replacement_of(function).left[0]()


def test_a_wide_fp8_decode_reaches_the_extension(monkeypatch):
    extension = SimpleNamespace(fwd_kvcache_mla_fp8=lambda *_: ("out", "lse"))
    monkeypatch.setattr(torch.ops, "_flashmla_extension_C", extension, raising=False)
    q, one = torch.zeros(1, 1, 128, 576), torch.ones(1)
    # Made afresh, since a replacement remembers the first GPU that it met.
    decode = replace("vllm", "decode", *replacement_of(flashmla.flash_mla_with_kvcache_fp8)[:3])
    assert decode(q, None, None, None, 512, None, None, descale_q=one, descale_k=one) == ("out", "lse")


def test_a_call_that_we_lack_reaches_the_extension_through_vllms_wrapper(monkeypatch):
    extension = SimpleNamespace(sparse_decode_fwd=lambda q, cache, *_: (cache.shape[-1], "lse", "schedule", "splits"))
    monkeypatch.setattr("vllm.third_party.flashmla.flash_mla_interface.flash_mla_cuda", extension)
    q, future_cache = torch.zeros(1, 1, 64, 576).bfloat16(), torch.zeros(1, 64, 1, 400, dtype=torch.uint8)
    sparse = {"is_fp8_kvcache": True, "indices": torch.zeros(1, 1, 64).int()}
    with pytest.warns(UserWarning, match="dropin hands .*400"):
        results = flashmla.flash_mla_with_kvcache(
            q, future_cache, None, None, 512, *flashmla.get_mla_metadata(), **sparse
        )
    assert results == (400, "lse")

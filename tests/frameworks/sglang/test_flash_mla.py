"""SGLang's wrapper of FlashMLA and its backends' methods. The fork's binary cannot load here, so we stand in for it."""

import math
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention import dsa_backend, flashmla_backend
from sglang.srt.model_executor.forward_mode import ForwardMode

from ..instances import with_fields
from .attention import assert_close, attend, keys_at

pytestmark = pytest.mark.filterwarnings("ignore:dropin stands in")

HEADS, PAGE, TOPK, SCALE = 16, 64, 64, 0.05


@pytest.fixture
def wrapper():
    return import_module("sglang.kernels.ops.attention.flash_mla_interface")


@pytest.mark.parametrize(("as_for_a_graph", "is_fp8"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("drafts", [0, 2])
def test_the_dense_backend(monkeypatch, drafts, as_for_a_graph, is_fp8):
    dtype, descale = (torch.float8_e4m3fn, torch.tensor(0.5)) if is_fp8 else (torch.bfloat16, 1)
    # SGLang's own is a CUDA kernel.
    monkeypatch.setattr(flashmla_backend, "scaled_fp8_quant", lambda x, scale: ((x / scale).to(dtype), scale))
    monkeypatch.setattr(flashmla_backend, "get_parallel", lambda: SimpleNamespace(dcp_enabled=False))
    cache, lengths, tokens = torch.randn(4 * PAGE, 1, 576).to(dtype), torch.tensor([70, 9]), max(drafts, 1)
    slots = torch.arange(4 * PAGE, dtype=torch.int32).view(4, PAGE)[[2, 0, 3, 1]].view(2, -1)
    buffers = {"kv_indices": (4, 3), "mla_metadata": (132, 8), "num_splits": (5,)}
    backend = with_fields(
        flashmla_backend.FlashMLABackend,
        **{f"cuda_graph_{name}": torch.ones(shape, dtype=torch.int32) for name, shape in buffers.items()},
        **dict.fromkeys(("cuda_graph_mla_metadata_view", "_eager_kv_indices_buf", "speculative_step_id")),
        dcp_world_size=1,
        device="cpu",
        is_fp8_kvcache=is_fp8,
        token_to_kv_pool=SimpleNamespace(
            layer_router=SimpleNamespace(read=lambda _: SimpleNamespace(key=lambda: cache))
        ),
        kv_lora_rank=512,
        num_draft_tokens=drafts,
        num_q_heads=HEADS,
        req_to_token=slots,
        runner_ids=SimpleNamespace(reads_are_translated=False),
    )
    batch = SimpleNamespace(
        forward_mode=ForwardMode.TARGET_VERIFY if drafts else ForwardMode.DECODE,
        batch_size=2,
        iteration_ids=None,
        req_pool_indices=torch.arange(2),
        seq_lens=lengths,
        seq_lens_cpu=lengths,
    )
    layer = SimpleNamespace(
        layer_id=0, tp_q_head_num=HEADS, head_dim=576, v_head_dim=512, scaling=SCALE, k_scale=descale
    )
    q = torch.randn(2, tokens, HEADS, 576).to(dtype).bfloat16()

    (backend.init_forward_metadata_out_graph if as_for_a_graph else backend.init_forward_metadata)(batch)
    out = (backend.forward_extend if drafts else backend.forward_decode)(q, None, None, layer, batch)

    for request, length in enumerate(lengths + (drafts > 0)):
        for token in range(tokens):
            expected, _ = attend(
                q[request, token], keys_at(cache.float() * descale, slots[request, : length + token]), SCALE
            )
            assert_close(out.view(2, tokens, HEADS, 512)[request, token], expected)


@pytest.mark.parametrize(("size", "kv_format"), [(576, "V32"), (512, "V32_NO_ROPE")])
def test_the_sparse_backend_decodes_a_cache_that_sglang_wrote(mla, size, kv_format):
    keys, q = torch.randn(2, PAGE, 1, size).bfloat16(), torch.randn(2, HEADS, size).bfloat16()
    cache = dsa_backend.quantize_k_cache(keys, dv=512)
    indices, lengths = torch.randperm(2 * PAGE).int().view(2, TOPK), torch.full((2,), TOPK, dtype=torch.int32)
    backend = with_fields(
        dsa_backend.DeepseekSparseAttnBackend,
        dsa_index_topk=TOPK,
        dsa_kv_cache_store_fp8=True,
        flashmla_kv_format=kv_format,
        flashmla_kv_num_q_heads=64,
        kv_cache_dim=cache.shape[-1],
        physical_page_size=PAGE,
    )
    schedule = backend._compute_flashmla_metadata(lengths, 1)
    metadata = SimpleNamespace(dsa_cache_seqlens_int32=lengths, flashmla_metadata=schedule)
    layer = SimpleNamespace(tp_q_head_num=HEADS, head_dim=size)

    out = backend._forward_flashmla_kv(q, cache, 512, SCALE, layer, metadata, indices, None)

    stored = mla.dequantize_k_cache(cache, kv_format=kv_format)
    torch.testing.assert_close(stored, keys, atol=1e-3, rtol=0.07)
    assert_close(out[:, 0], attend(q, keys_at(stored, indices), SCALE)[0])


def test_the_sparse_backend_prefills():
    kv, q = torch.randn(128, 1, 576).bfloat16(), torch.randn(2, HEADS, 576).bfloat16()
    indices = torch.randperm(128).int().view(2, TOPK)
    backend = with_fields(dsa_backend.DeepseekSparseAttnBackend, flashmla_sparse_head_padding=64)
    out = backend._forward_flashmla_sparse(q, kv, 512, indices, SCALE)
    assert_close(out, attend(q, keys_at(kv, indices), SCALE)[0])


@pytest.mark.parametrize(("use_legacy", "base"), [(True, 2), (False, math.e)])
def test_the_base_of_the_statistics(wrapper, use_legacy, base):
    kv, q = torch.randn(128, 1, 512).bfloat16(), torch.randn(2, HEADS, 512).bfloat16()
    indices = torch.randperm(128).int().view(2, TOPK)
    _, _, lse = wrapper.flash_mla_sparse_fwd(q, kv, indices[:, None], SCALE, use_legacy=use_legacy)
    torch.testing.assert_close(lse, attend(q, keys_at(kv, indices), SCALE)[1] / math.log(base), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kv_format", "use_legacy", "in_tensors"),
    [("V41_SPLIT", True, False), ("V41_INTERLEAVED", False, False), ("V32_NO_ROPE", True, True), ("V4", True, False)],
)
def test_which_format_the_wrapper_means(mla, wrapper, kv_format, use_legacy, in_tensors):
    cache = mla.quantize_k_cache(torch.randn(2, PAGE, 1, 512).bfloat16(), kv_format=kv_format)
    q, indices = torch.randn(2, 1, HEADS, 512).bfloat16(), torch.randperm(2 * PAGE).int().view(2, 1, TOPK)
    lengths = torch.full((2,), TOPK, dtype=torch.int32)
    metadata = (
        wrapper.get_mla_metadata(lengths, HEADS, 1, HEADS, True, TOPK) if in_tensors else wrapper.get_mla_metadata()
    )
    options = {"softmax_scale": SCALE, "is_fp8_kvcache": True, "indices": indices, "use_legacy": use_legacy}
    out, _ = wrapper.flash_mla_with_kvcache(q, cache, lengths.new_empty(2, 0), lengths, 512, *metadata, **options)
    assert_close(out, attend(q, keys_at(mla.dequantize_k_cache(cache, kv_format=kv_format), indices), SCALE)[0])


def test_we_do_not_promise_what_we_lack(wrapper):
    assert not wrapper.supports_native_heads()
    q = torch.zeros(1, 64, 512)
    with pytest.raises(NotImplementedError):
        wrapper.flash_mla_mega_prefill(q, q, q, q, q, SCALE)

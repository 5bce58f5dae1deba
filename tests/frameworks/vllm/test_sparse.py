"""The sparse backends' own methods on our kernels. Their layers need DeepGEMM, so the tests set their fields."""

from types import SimpleNamespace

import pytest
import torch
from vllm.models.deepseek_v41 import attention
from vllm.models.deepseek_v41.common.ops import cache_utils
from vllm.models.deepseek_v41.common.ops import fused_compress_quant_cache as writers
from vllm.models.deepseek_v41.nvidia import model
from vllm.models.deepseek_v41.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseImpl, FlashMLASparseMetadata
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWAMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.ops.flashmla import get_mla_metadata
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

import dropin

from ..instances import with_fields

pytestmark = pytest.mark.filterwarnings("error:dropin hands")

SCALE, PAGE = 0.05, 64


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_attends(out, q, keys, sink=None):
    """For one token, to the keys that it should see."""
    scores = q.double() @ keys.double().T * SCALE
    expected = scores.softmax(-1) @ keys[:, :512].double()
    if sink is not None:
        expected *= (scores.logsumexp(-1) - sink).sigmoid()[:, None]
    torch.testing.assert_close(out.double(), expected, rtol=2**-7, atol=2**-7)


@pytest.fixture(autouse=True)
def workspace():
    torch.manual_seed(0)
    init_workspace_manager(torch.device("cpu"))
    yield
    reset_workspace_manager()


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8_ds_mla"])
def test_v32s_backend(cache_dtype):
    kernel, cache = dropin.load("flash-mla"), torch.randn(3, PAGE, 1, 576).bfloat16()
    keys = cache
    if cache_dtype != "auto":
        cache = kernel.quantize_k_cache(cache)
        keys = kernel.reference.dequantize_k_cache(cache)
    q, table, chosen = torch.randn(2, 16, 576).bfloat16(), integers([2, 0], [1, 0]), torch.full((2, 128), -1).int()
    chosen[0, :4], chosen[1, :2] = integers(70, 3, 64, 63), integers(9, 0)
    impl = with_fields(
        FlashMLASparseImpl,
        **{"num_heads": 16, "q_head_size": 576, "softmax_scale": SCALE, "kv_cache_dtype": cache_dtype},
        **{"index_group": None, "prefill_padding": 64, "_sm_count": 1},
        **{"dcp_world_size": 1, "need_to_return_lse_for_decode": False},
    )
    impl.topk_indices_buffer = chosen
    metadata = with_fields(
        FlashMLASparseMetadata,
        **{"block_table": table, "req_id_per_token": integers(0, 1), "num_actual_tokens": 2, "num_decode_tokens": 1},
        fp8_use_mixed_batch=True,
        fp8_extra_metadata=FlashMLASparseMetadata.FP8KernelMetadata(get_mla_metadata()[0], table[:1], integers(128)),
    )
    out, _ = impl.forward_mqa(q, cache[:, :, 0], metadata, None)
    for token in range(2):
        seen = chosen[token][chosen[token] >= 0]
        assert_attends(out[token], q[token], keys[table[token]].reshape(-1, 576)[seen])


def select(cache_dtype, backend=None):
    config = SimpleNamespace(
        cache_config=SimpleNamespace(cache_dtype=cache_dtype),
        attention_config=SimpleNamespace(backend=backend),
        parallel_config=SimpleNamespace(prefill_context_parallel_size=1),
    )
    return model._select_dsv4_attn_cls(config)


def test_only_asking_for_v41s_records_on_hopper_changes_them():
    assert select("nvfp4_ds_mla") is DeepseekV4FlashMLAAttention and attention._use_v41_mxfp8_kv_record()
    assert select("fp8", AttentionBackendEnum.FLASHMLA_SPARSE_DSV41) is DeepseekV4FlashMLAAttention
    assert not attention._use_v41_mxfp8_kv_record()
    assert select("nvfp4_ds_mla", AttentionBackendEnum.FLASHINFER_MLA_SPARSE_DSV41) is not DeepseekV4FlashMLAAttention
    assert not attention._use_v41_mxfp8_kv_record()


def written(keys, width):
    """By vLLM's writer, with no rotation, into the second page of a pool whose pages lie apart."""
    select("nvfp4_ds_mla")
    stride = 576 * 66 if width == 584 else 3168 * 11
    cache = torch.zeros(2, stride, dtype=torch.uint8)[:, : PAGE * width].unflatten(1, (PAGE, width))
    angles, positions = torch.tensor([1.0, 0.0]).repeat_interleave(32).repeat(PAGE, 1), torch.arange(len(keys))
    writers.rope_quant_insert(keys, positions, angles, cache, positions + PAGE, 1)
    return cache


def read(cache, length):
    """By vLLM's reader."""
    keys = torch.empty(1, length, 512, dtype=torch.bfloat16)
    cache_utils.dequantize_and_gather_k_cache(keys, cache, integers(length), None, integers([1]), PAGE, 0)
    return keys[0]


def test_the_nvfp4_writer_rounds_as_blackwells_instruction_does():
    sizes = [0.24, 0.25, 0.26, 0.74, 0.75, 1.25, 1.26, 1.74, 1.75, 2.5, 2.52, 3.48, 3.5, 5, 5.1, 6]
    codes = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7], dtype=torch.uint8)
    keys = torch.tensor(sizes + [-size for size in sizes]).repeat(1, 16).bfloat16()
    codes = torch.cat([codes, codes + 8])
    assert torch.equal(written(keys, 288)[1, 0, :16], codes[::2] | codes[1::2] << 4)


@pytest.mark.parametrize("widths", [(584, 584), (528, 528), (528, 288)], ids=str)
def test_v41s_layer_reads_what_vllm_wrote(widths):
    """The last two tokens of six are prefilled, and the last is decoded, over a window of four and two chosen keys."""
    caches = [written(torch.randn(6, 512).bfloat16(), width) for width in widths]
    window, compressed = (read(cache, 6) for cache in caches)
    q, sink, chosen = torch.randn(2, 64, 512).bfloat16(), torch.randn(64), torch.full((2, 64), -1).int()
    chosen[:, :2] = integers(4, 1)
    layer = with_fields(
        DeepseekV4FlashMLAAttention,
        **{"compress_ratio": 1, "topk_indices_buffer": chosen, "scale": SCALE, "attn_sink": sink, "window_size": 4},
        **{"swa_cache_layer": SimpleNamespace(kv_cache=caches[0]), "max_num_batched_tokens": 2},
        _prefill_num_heads=16,
    )
    table = integers([1])
    pages = SimpleNamespace(block_table=table, block_size=PAGE)

    slots = torch.full((1, 1, 64), -1).int()
    slots[..., :4] = integers(2, 3, 4, 5) + PAGE
    decode = DeepseekSparseSWAMetadata(
        *(table, None, PAGE),
        **{"num_decodes": 1, "num_decode_tokens": 1, "decode_swa_indices": slots, "decode_swa_lens": integers(4)},
        **{"is_valid_token": torch.tensor([True]), "token_to_req_indices": integers(0)},
        tile_sched_c1a=get_mla_metadata()[0],
    )
    out = torch.full_like(q, torch.nan)
    layer._forward_decode(q[1:], caches[1], decode, pages, False, out[1:])
    assert_attends(out[1], q[1], torch.cat([window[2:], compressed[[4, 1]]]), sink)

    prefill = DeepseekSparseSWAMetadata(
        *(table, None, PAGE),
        **{"num_prefills": 1, "num_prefill_tokens": 2, "prefill_window_size": 4, "prefill_max_model_len": PAGE},
        **dict.fromkeys(["query_start_loc", "query_start_loc_cpu"], integers(0, 2)),
        **dict.fromkeys(["prefill_seq_lens", "prefill_seq_lens_cpu"], integers(6)),
        **{"prefill_gather_lens": integers(5), "prefill_query_lens_cpu": integers(2)},
    )
    out.fill_(torch.nan)
    layer._forward_prefill(q, None, caches[1], caches[0], out, pages, prefill)
    for token in range(2):
        seen = torch.cat([window[1 + token : 5 + token], compressed[[4, 1]]])
        assert_attends(out[token, :16], q[token, :16], seen, sink[:16])
    assert out[:, 16:].isnan().all()

"""SGLang's indexer layer, from its quantised queries on, with no DeepGEMM and none of its compiled kernels."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from sglang.kernels.ops.attention.dsv4 import topk
from sglang.kernels.ops.kvcache.dsa_fused_store_index_cache import fused_store_index_k_cache
from sglang.kernels.ops.kvcache.dsa_index_k_cache import GetKAndS
from sglang.srt.layers.attention.dsa import dsa_indexer, utils
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend, TopkTransformMethod
from sglang.srt.layers.attention.dsa.paged_mqa_logits_backend import DSAPagedMQALogitsBackend
from sglang.srt.model_executor.forward_batch_info import ForwardMode

import dropin

from .. import indexer_inputs as inputs
from ..indexer_inputs import HEADS, LENGTHS, PAGE, TABLE, TOP_K, integers
from ..instances import with_fields

SLOTS = torch.stack([inputs.slots_of(request, range(2 * PAGE)) for request in range(2)]).int()


class Pool:
    index_page_size = PAGE

    def __init__(self, keys):
        self.pages = torch.zeros(4, PAGE * 132, dtype=torch.uint8)
        for request, its_keys in enumerate(keys):
            fused_store_index_k_cache(its_keys, self.pages, SLOTS[request, : len(its_keys)].long(), PAGE)

    def get_index_k_with_scale_buffer(self, layer_id):
        return self.pages

    def get_index_k_scale_buffer(self, layer_id, lengths, table, total, longest):
        """By SGLang's own reader."""
        pool = SimpleNamespace(index_page_size=PAGE, index_key_bytes_per_token=128)
        return GetKAndS.execute(pool, self.pages, table, lengths, total, longest)


@pytest.fixture
def keys(monkeypatch):
    keys = inputs.random_keys()
    pool = Pool(keys)
    monkeypatch.setattr(dsa_indexer, "get_token_to_kv_pool", lambda: pool)
    monkeypatch.setattr(dsa_indexer, "_is_cuda", True)
    return keys


@pytest.fixture
def layer():
    return with_fields(
        dsa_indexer.Indexer,
        **{"n_heads": HEADS, "index_topk": TOP_K, "num_init_tokens": 0, "num_local_tokens": 0},
        **{"linear_gate": None, "sampled_prefill_topk": None, "logits_with_pp_recv": False},
        _indexer_tp_split=lambda **_: None,
        sm_count=utils.resolve_num_sms(),
        paged_mqa_logits_backend=DSAPagedMQALogitsBackend.DEEPGEMM,
    )


def metadata(backend, method, tokens):
    """For these pairs of a request and a position."""
    requests, positions = integers(*tokens).T
    counts, lengths = requests.bincount().int(), integers(*LENGTHS)
    starts = integers(0, LENGTHS[0])[requests]
    attention = SimpleNamespace(
        **{"real_page_table": TABLE, "page_table_1": SLOTS, "page_size": PAGE, "indexer_logical_page_table": None},
        **{"cache_seqlens_int32": lengths, "indexer_seq_lens": lengths, "indexer_seq_lens_cpu": lengths},
        **{"dsa_seqlens_expanded": positions + 1, "dsa_extend_seq_lens_list": counts.tolist()},
        **{"indexer_k_start_end": (starts, starts + positions + 1), "indexer_k_start_cpu": None},
        **{"token_to_batch_idx": requests.contiguous(), "topk_indices_offset": starts, "prefill_cp_sharded": False},
        **{"cu_seqlens_q": integers(0, counts[0], len(tokens)), "topk_v2_plan": torch.empty(len(tokens) + 1)},
        cu_seqlens_k=integers(0, LENGTHS[0], sum(LENGTHS)),
    )
    return DSAIndexerMetadata(attn_metadata=attention, topk_transform_method=method, topk_backend=backend)


@pytest.mark.parametrize("backend", [DSATopKBackend.SGL_KERNEL, DSATopKBackend.FLASHINFER])
def test_decode(layer, keys, backend):
    tokens = [(request, length - 1) for request, length in enumerate(LENGTHS)]
    q, weights = inputs.random_queries(2)
    batch = SimpleNamespace(forward_mode=ForwardMode.DECODE)
    chosen = layer._get_topk_paged(
        batch, 0, q, weights[..., None], metadata(backend, TopkTransformMethod.PAGED, tokens)
    )
    for request in range(2):
        best = inputs.best_keys(q[request], weights[request], keys[request])
        inputs.assert_chose(chosen[request], inputs.slots_of(request, best))


class _OnAnIndexedDevice(torch.Tensor):
    """The layer insists on one."""

    device = torch.device("cpu", 0)

    def __getitem__(self, index):
        return self.as_subclass(torch.Tensor)[index]


@pytest.mark.parametrize("backend", [DSATopKBackend.SGL_KERNEL, DSATopKBackend.FLASHINFER])
@pytest.mark.parametrize("method", [TopkTransformMethod.PAGED, TopkTransformMethod.RAGGED])
def test_prefill(layer, keys, backend, method):
    tokens = [(request, position) for request, length in enumerate(LENGTHS) for position in range(length - 3, length)]
    q, weights = inputs.random_queries(len(tokens))
    batch = SimpleNamespace(forward_mode=ForwardMode.EXTEND, seq_lens_cpu=LENGTHS, extend_seq_lens_cpu=(3, 3))
    on_device = q.as_subclass(_OnAnIndexedDevice)
    chosen = layer._get_topk_ragged(batch, 0, on_device, weights[..., None], metadata(backend, method, tokens))
    for row, (request, position) in enumerate(tokens):
        best = inputs.best_keys(q[row], weights[row], keys[request][: position + 1])
        is_paged = method == TopkTransformMethod.PAGED
        inputs.assert_chose(chosen[row], inputs.slots_of(request, best) if is_paged else best + request * LENGTHS[0])


def test_the_paged_top_k_also_gives_positions():
    scores, (slots, raw, alone) = torch.randn(2, 128), torch.zeros(3, 2, TOP_K, dtype=torch.int32)
    topk.topk_transform_paged_v2(scores, integers(*LENGTHS), TABLE, slots, PAGE, None, raw)
    topk.topk_transform_paged_v2(scores, integers(*LENGTHS), None, alone, 1, None)
    for row, length in enumerate(LENGTHS):
        best = scores[row, :length].topk(min(TOP_K, length)).indices
        for result, expected in (slots, inputs.slots_of(row, best)), (raw, best), (alone, best):
            inputs.assert_chose(result[row], expected)


def test_sglang_is_not_told_that_deep_gemm_exists():
    dropin.install("deep_gemm")
    assert find_spec("deep_gemm") is None
    assert utils.resolve_fp8_mqa_logits_fn() is dropin.load("indexer").fp8_mqa_logits

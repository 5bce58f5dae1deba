"""vLLM's indexer layer and the builder of its metadata, with no DeepGEMM and none of its extension's kernels."""

import pytest
import torch
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.utils import deep_gemm
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from dropin.aliases import vllm_indexer
from dropin.aliases.replacements import replacement_of

from .. import indexer_inputs as inputs
from ..indexer_inputs import LENGTHS, PAGE, TABLE, TOP_K, integers

NAME = "indexer.k_cache"


@pytest.fixture
def config(checkpoint):
    torch.manual_seed(0)
    config = VllmConfig(model_config=ModelConfig(checkpoint.folder, skip_tokenizer_init=True, max_model_len=128))
    config.kernel_config.enable_jit_warmup = False
    init_workspace_manager(torch.device("cpu"))
    with set_current_vllm_config(config):
        yield config
    reset_workspace_manager()


@pytest.mark.filterwarnings("error:dropin hands")
def test_the_layer_prefills_and_then_decodes_on_ada(config, pretend):
    pretend(89)
    cache = DeepseekV32IndexerCache(132, torch.uint8, NAME, config.cache_config)
    cache.kv_cache = torch.zeros(4, PAGE, 132, dtype=torch.uint8)
    chosen = torch.zeros(128, TOP_K, dtype=torch.int32)
    layer = SparseAttnIndexer(cache, 128, "ue8m0", TOP_K, 128, 128, 256, chosen)
    spec = MLAAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=132, dtype=torch.uint8)
    builder = DeepseekV32IndexerMetadataBuilder(spec, [NAME], config, torch.device("cpu"), block_table_width=2)
    keys = inputs.random_keys()

    for spans in [range(length - 1) for length in LENGTHS], [range(length - 1, length) for length in LENGTHS]:
        tokens = [(request, position) for request, span in enumerate(spans) for position in span]
        starts, lengths = integers(0, len(spans[0]), len(tokens)), integers(*(span.stop for span in spans))
        common = CommonAttentionMetadata(
            **{"query_start_loc": starts, "query_start_loc_cpu": starts, "num_reqs": 2, "block_table_tensor": TABLE},
            **{"seq_lens": lengths, "seq_lens_cpu_upper_bound": lengths, "max_seq_len": spans[0].stop},
            **{"num_actual_tokens": len(tokens), "max_query_len": len(spans[0])},
            slot_mapping=torch.stack([inputs.slots_of(*token) for token in tokens]),
        )
        q, weights = inputs.random_queries(len(tokens))
        new_keys = torch.stack([keys[request][position] for request, position in tokens])
        with set_forward_context({NAME: builder.build(0, common)}, config):
            layer.forward_cuda(new_keys, q, new_keys, weights)
        for row, (request, position) in enumerate(tokens):
            inputs.assert_chose(chosen[row], inputs.best_keys(q[row], weights[row], keys[request][: position + 1]))


def test_deep_gemms_products_are_still_known_to_be_missing():
    assert not deep_gemm.has_deep_gemm() and not deep_gemm.is_deep_gemm_supported()


def test_blackwell_keeps_its_own_indexer(config, pretend):
    pretend(100)
    assert "MX scales" in replacement_of(deep_gemm.fp8_fp4_mqa_logits).left[0]()
    assert SparseIndexerTopk("auto").resolve_backend(torch.zeros(1, 4096), 2048, 1) == "cooperative"
    with pytest.raises(RuntimeError, match="requires DeepGEMM"):
        SparseAttnIndexer(None, 128, "ue8m0", TOP_K, 128, 128, 256, None)


def test_a_top_k_that_is_asked_for_by_name_is_kept(config):
    asked = ("auto", "persistent")
    backends = [SparseIndexerTopk(name).resolve_backend(torch.zeros(1, 4096), 2048, 1) for name in asked]
    assert backends == ["per_row", "persistent"]


def test_fp4_goes_back_with_deep_gemms_own_schedule(monkeypatch):
    monkeypatch.setattr(vllm_indexer.SCHEDULES, "refusals", {})
    monkeypatch.setattr(deep_gemm, "_get_paged_mqa_logits_metadata_impl", lambda *_: "their schedule")
    monkeypatch.setattr(deep_gemm, "_fp8_fp4_paged_mqa_logits_impl", lambda *args, **_: args[5])
    q, lengths = (torch.zeros(2, 1, 32, 64, dtype=torch.int8), torch.zeros(2, 1, 32).int()), integers([1], [1])
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, 4)
    with pytest.warns(UserWarning, match="dropin hands"):
        assert deep_gemm.fp8_fp4_paged_mqa_logits(q, None, None, lengths, TABLE, schedule, 128) == "their schedule"

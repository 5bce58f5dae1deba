"""vLLM's engine generates from an NVFP4 DeepSeek-V3: its loader, scheduler, runner and backends, on our kernels."""

import pytest
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM

from .model import ENGINE, NEW_TOKENS

# Otherwise vLLM starts a process to inspect it.
ModelRegistry.register_model("DeepseekV3ForCausalLM", DeepseekV3ForCausalLM)

PROMPTS = [[5, 9, 2], list(range(3, 18))]
GREEDY = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, logprobs=0, detokenize=False, ignore_eos=True)

pytestmark = pytest.mark.filterwarnings("error:dropin hands")


@pytest.fixture
def check_engine(checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")

    def check(backend, within=0.05, **options):
        options = {"compilation_config": {"mode": 0, "custom_ops": ["none"], "cudagraph_mode": "NONE"}, **options}
        llm = LLM(checkpoint.folder, **ENGINE, **options)
        try:
            [attention] = llm.apply_model(lambda model: model.model.layers[0].self_attn.mla_attn.mla_attn)
            results = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], GREEDY, use_tqdm=False)
        finally:
            llm.llm_engine.engine_core.shutdown()
        assert attention.attn_backend.get_name() == backend
        for prompt, result in zip(PROMPTS, results, strict=True):
            tokens, steps = list(result.outputs[0].token_ids), result.outputs[0].logprobs
            chances = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
            checkpoint.assert_predicts(prompt, tokens, chances, within)

    return check


def test_flash_mla_on_hopper_under_vllms_compiler(check_engine):
    compilation = {"mode": 3, "backend": "eager", "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    check_engine("FLASHMLA", compilation_config=compilation | {"pass_config": {"fuse_act_quant": False}})


def test_flash_mla_on_ada_with_an_fp8_cache(check_engine, pretend):
    pretend(89)
    # The reference rounds neither keys nor queries to FP8.
    check_engine("FLASHMLA", within=0.2, kv_cache_dtype="fp8")


def test_the_triton_backend(check_engine, monkeypatch):
    # Its own kernels would run here too.
    monkeypatch.delattr("vllm.v1.attention.ops.triton_decode_attention.decode_attention_fwd_grouped")
    check_engine("TRITON_MLA", attention_backend="TRITON_MLA")

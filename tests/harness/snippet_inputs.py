"""What the docs' snippets take for granted. Tensors are made on the default device."""

import safetensors.torch
import torch
import triton

from dropin import loading
from dropin.project import ROOT

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LATENT_MODEL = "deepseek-ai/DeepSeek-V2-Lite-Chat"


def bf16(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def names():
    """For every page."""
    import kernels

    hub = ("LayerRepository", "Mode", "kernelize", "use_kernel_forward_from_hub", "use_kernel_mapping")
    modules = {"nn": torch.nn, "F": torch.nn.functional, "triton": triton, "tl": triton.language}
    return {name: getattr(kernels, name) for name in hub} | modules | {"torch": torch, "mla": loading.load("flash-mla")}


def _varlen(_):
    offsets = {"cu_seqlens_qo": int32([0, 4, 9]), "cu_seqlens_kv": int32([0, 4, 9])}
    return {name: bf16(9, 2, 128) for name in "qkv"} | offsets | {"max_seqlen_qo": 5, "max_seqlen_kv": 5}


def _shards(scope):
    cache = scope["k_cache"], scope["v_cache"], int32([0, 10, 30])
    return {"shards": [(*cache, slots) for slots in scope["kv_indices"].chunk(2)]}


def _checkpoint(_):
    shards = (ROOT / "tests/nvfp4/checkpoint_files/modelopt_llama").glob("*.safetensors")
    tensors = {key: tensor for shard in shards for key, tensor in safetensors.torch.load_file(shard).items()}
    safetensors.torch.save_file(tensors, "model.safetensors")
    return {"safetensors": safetensors, "linear": torch.nn.Linear(64, 32)}


def _sequences(_):
    tokens = {"x": bf16(9, 64), "next_x": bf16(2, 64), "lengths": int32([4, 5])}
    return tokens | {"slots": int32([3, 0]), "weight": bf16(64, 4), "cache": bf16(4, 3, 64)}


def _index_cache(_):
    q, weights = torch.randn(9, 64, 128).to(torch.float8_e4m3fn), torch.randn(9, 64)
    cache = {"index_cache": torch.zeros(2, 64, 1, 132, dtype=torch.uint8), "block_table": int32([[1]])}
    keys = {"new_keys": bf16(9, 128), "slots": 64 + torch.arange(9), "total": 9, "cu_seq_lens": int32([0, 9])}
    prefill = {"q": q, "weights": weights, "starts": int32([0] * 9), "ends": int32(range(1, 10))}
    return cache | keys | prefill | {"next_q": q[None, :1], "next_weights": weights[:1], "context_lens": int32([9])}


def _model(_):
    return {"model": torch.nn.Linear(8, 8)}


def _small_llama(_):
    """In a folder with the name of the Hub's model, which Transformers then takes instead."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1)).bfloat16().save_pretrained(SMALL_MODEL)
    return {}


def _small_deepseek(_):
    from transformers import DeepseekV2Config, DeepseekV2ForCausalLM

    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = DeepseekV2Config(**sizes, q_lora_rank=None, num_hidden_layers=1, first_k_dense_replace=1)
    DeepseekV2ForCausalLM(config).bfloat16().save_pretrained(LATENT_MODEL)
    return {}


# A function that a snippet calls -> (the page's variables so far) -> more.
INPUTS = {
    "flash_mla_sparse_fwd(q, kv, indices, sm_scale,": lambda _: {
        "q": bf16(1, 64, 576),
        "kv": bf16(9, 1, 576),
        "indices": int32([[[0, 5]]]),
        "sm_scale": 0.1,
    },
    "flash_mla_with_kvcache(q, k_cache": lambda _: {
        "q": bf16(1, 1, 64, 576),
        "k_cache": bf16(2, 64, 1, 576),
        "block_table": int32([[1, 0]]),
        "cache_seqlens": int32([70]),
    },
    "append_k_cache(": lambda _: {"new_keys": bf16(2, 1, 576), "slots": int32([0, 5])},
    "flash_attn_varlen_func(": _varlen,
    "merge_attention_states(": _shards,
    "nvfp4_quantize(": lambda _: {"x": bf16(3, 64), "w": bf16(32, 64)},
    "from_checkpoint(": _checkpoint,
    "fused_extend_sconv_metadata(": _sequences,
    "indexer_k_quant_and_cache(new_keys": _index_cache,
    "kernelize(": _model,
    SMALL_MODEL: _small_llama,
    LATENT_MODEL: _small_deepseek,
    "build_vsa_metadata(": lambda _: {"grid": (5, 6, 7), "x": bf16(1, 2, 210, 64), "B": 1, "H": 2, "D": 64},
}

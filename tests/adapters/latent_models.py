"""Tiny random MLA and DSA models, with the cache's real widths, and how their results are judged."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import dropin
from dropin.paths import taking, watching_launches

transformers = pytest.importorskip("transformers", minversion="5.27.1")

VOCABULARY = 64
# Every token goes to both experts, so that no rounding can change a route.
_SIZES = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.1},
    **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "num_attention_heads": 2},
    **{"num_key_value_heads": 2, "q_lora_rank": 16, "qk_nope_head_dim": 32, "v_head_dim": 16},
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_experts_intermediate_size"), 16),
    **dict.fromkeys(("n_routed_experts", "num_local_experts", "num_experts_per_tok"), 2),
    **{"n_group": 1, "topk_group": 1, "index_topk": 2, "index_n_heads": 2, "index_kpool": 2},
    **{"linear_head_dim": 8, "linear_num_heads": 2},
}
_TWO = {"num_hidden_layers": 2}
_HYBRID = _TWO | {"layer_types": ["linear_attention", "full_attention"]}
_OWN_SIZES = {
    "axk2": {"n_group": None, "topk_group": None},
    "bailing_hybrid": _HYBRID | {"head_dim": 8},
    "deepseek_v4": {
        **{"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"], "num_key_value_heads": 1},
        **{"head_dim": 128, "o_groups": 1, "o_lora_rank": 16, "hc_mult": 2},
    },
    "dots3_note": _TWO
    | {
        **{"layer_types": ["indexed_attention", "sliding_attention"], "sliding_window": 3},
        **{"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 16, "swa_kv_lora_rank": 512},
    },
    "glm5_next": _TWO | {"layer_types": ["linear_attention", "indexed_attention"]},
    "glm_moe_dsa": _TWO | {"indexer_types": ["full", "shared"]},
    "kimi_linear": _HYBRID,
    "minicpm3": {"scale_emb": 1},
    "mistral_large4": _TWO
    | {"kv_source_layers": [0, 0], "no_rope_layers": [0, 0], "indexer_types": ["full", "shared"]},
    "longcat_flash": {
        **{
            "num_layers": 1,
            "num_hidden_layers": 2,
            "ffn_hidden_size": 16,
            "expert_ffn_hidden_size": 16,
            "zero_expert_num": 1,
            "moe_topk": 3,
        }
    },
}


def build(kind, device, dtype=torch.bfloat16, **options):
    """The language model of a folder of `transformers.models`. Some have no head outside their multimodal model."""
    modeling = getattr(getattr(transformers.models, kind), f"modeling_{kind}")
    names = [name for suffix in ("ForCausalLM", "TextModel") for name in modeling.__all__ if name.endswith(suffix)]
    model_class = getattr(modeling, names[0])
    sizes = {name: size for name, size in _SIZES.items() if name in model_class.config_class.__dataclass_fields__}
    _break_ties_as_the_indexer_does(modeling)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**sizes | _OWN_SIZES.get(kind, {}) | options))
    for name, parameter in model.named_parameters():
        if name.endswith("indexer.weights_proj.weight"):
            parameter.data.zero_()  # all keys tie, so that no rounding can change which are chosen
        elif name.endswith("sinks"):
            parameter.data.normal_(1, 2)
    model.set_experts_implementation("eager")
    return model.to(device, dtype).eval()


def _break_ties_as_the_indexer_does(modeling):
    """For the earliest key. `torch.topk` promises nothing."""
    select = getattr(modeling, "select_topk_indices", None)
    if select and not isinstance(select, partial):
        modeling.select_topk_indices = partial(select, deterministic=True)


def prompts(device, padding=(0, 3), length=9):
    """Tokens and their mask, with so much left padding in each request."""
    tokens = torch.randint(1, VOCABULARY, (len(padding), length), generator=torch.Generator().manual_seed(1))
    return tokens.to(device), (torch.arange(length) >= torch.tensor(padding)[:, None]).long().to(device)


@torch.no_grad()
def decode(model, tokens, mask, steps=(6, 2, 1), static=False):
    """The results at the unmasked tokens, which are fed so many at a time."""
    cache = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(config=model.config, max_cache_len=tokens.shape[1] + 3)
    results, stop = [], 0
    for count in steps:
        start, stop = stop, stop + count
        results.append(model(tokens[:, start:stop], attention_mask=mask[:, :stop], cache=cache, use_cache=True)[0])
    return torch.cat(results, dim=1)[mask[:, :stop].bool()]


@contextmanager
def attention_launches(path):
    """The yielded list collects a name for each attention that flash-mla runs, which must be on that path."""
    names = []

    def watch(launch):
        name = launch.kernel.fn.__name__
        if "flash_mla" in launch.kernel.fn.__module__ and name in ("attend_part", "attend_split", "latent_attention"):
            assert launch.path == path
            names.append(name)

    dropin.load("flash-mla")
    with taking(path), watching_launches(watch):
        yield names


def assert_as_exact(result, stock, exact):
    """Within twice the error that the stock model makes in the same precision, and two ulps of the largest result."""
    allowed = 2 * (stock.float() - exact).abs().max() + 2 * torch.finfo(stock.dtype).eps * exact.abs().max()
    assert allowed < exact.std() / 2, "the comparison would pass anything"
    assert result.dtype == stock.dtype and (result.float() - exact).abs().max() <= allowed


def assert_served(model, run, path, launches):
    """Patching leaves `run(model)` as exact as it was, and flash-mla attends so many times."""
    stock, exact = run(model), run(copy.deepcopy(model).float())
    dropin.patch(model)
    with attention_launches(path) as names:
        result = run(model)
    assert len(names) == launches
    assert_as_exact(result, stock, exact)

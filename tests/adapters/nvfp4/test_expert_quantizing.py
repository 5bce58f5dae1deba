"""Quantising experts as they load, and running the model that results."""

import gc
import math
import weakref

import pytest
import torch

import dropin

from ...nvfp4.checkpoint_tools import distance
from ..observing import launched
from .mixtures import MODELOPT_FILES, assert_computes_as_its_twin, experts_of, mixture
from .models import assert_same_state, load, logits_of, transformers

EXPERTS = "model.layers.0.mlp.experts"


def quantised(model, folder, *patterns, **options):
    model.save_pretrained(folder)
    return load(folder, quantization_config=dropin.NVFP4Config(patterns), **options)


def test_each_projection_gets_its_own_scale(nvfp4, device, tmp_path, warnings):
    plain = mixture("mixtral")
    model, report = quantised(plain, tmp_path / "plain", ".*self_attn", output_loading_info=True)
    assert not any(report.values()) and not warnings()
    stock = plain.to(device).get_submodule(EXPERTS)
    expected = nvfp4.NVFP4Experts.from_weights(*stock.gate_up_proj.chunk(2, dim=1), stock.down_proj)
    assert_same_state(model.get_submodule(EXPERTS), expected)
    model.save_pretrained(tmp_path / "ours")
    assert_same_state(load(tmp_path / "ours"), model)
    assert_computes_as_its_twin(nvfp4, model, tmp_path / "ours")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "nemotron_h",
            {"layers_block_type": ["moe"], "n_routed_experts": 2, "moe_shared_expert_intermediate_size": 16},
        ),
        (
            "deepseek_v4",
            {"n_routed_experts": 2, "swiglu_limit": 0.25, "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 1},
        ),
        ("granitemoe", {"num_local_experts": 2}),  # stacked in its files, under other names
        ("aria_text", {"moe_num_experts": 2, "moe_topk": 2}),  # transposed
        ("laguna", {"num_experts": 2, "mlp_layer_types": ["sparse"], "shared_expert_intermediate_size": 16}),
    ],
)
def test_other_layouts(nvfp4, device, tmp_path, kind, settings):
    plain = mixture(kind, moe_intermediate_size=48, **settings)
    dense = [name for name, module in plain.named_modules() if isinstance(module, torch.nn.Linear)]
    model = quantised(plain, tmp_path / "plain", *dense)
    [(name, experts)] = ((name, each) for name, each in model.named_modules() if each in experts_of(nvfp4, model))
    x, ids = torch.randn(2, 32, device=device).bfloat16(), torch.tensor([[0, 1], [1, 0]], device=device)
    call = x, ids, torch.rand(2, 2, device=device).bfloat16()
    plain.to(device).set_experts_implementation("eager")
    # Rounding each of three matrices to 4 bits moves its product by a tenth.
    assert distance(experts(*call), plain.get_submodule(name)(*call)) < 0.3
    model.save_pretrained(tmp_path / "ours")
    loaded, report = load(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert_same_state(loaded, model)
    assert repr(loaded.get_submodule(name)) == repr(experts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "patterns", "options", "warning"),
    [
        ({}, ["down_proj"], {}, ""),
        ({"hidden_act": "gelu"}, [], {}, "the activation of MixtralExperts is none of"),
        ({"intermediate_size": 24}, [], {}, "32 and 24, are not both multiples of 16"),
        ({}, [], {"dtype": torch.float32}, "need a dtype of bfloat16 or float16"),
    ],
)
def test_experts_that_stay(nvfp4, device, tmp_path, warnings, settings, patterns, options, warning):
    plain = mixture("mixtral", **settings)
    model = quantised(plain, tmp_path, *patterns, ".*[qkv]_proj", experts_implementation="eager", **options)
    assert not experts_of(nvfp4, model) and warning in warnings() and bool(warning) == bool(warnings())
    assert distance(logits_of(model), logits_of(plain)) < 0.2  # o_proj is rounded


@pytest.mark.slow
def test_offloaded_experts_stay(nvfp4, device, tmp_path, warnings):
    plain, place = mixture("mixtral"), 0 if device == "cuda" else "cpu"
    leaves = [name for name, module in plain.named_modules() if not list(module.children()) and EXPERTS not in name]
    options = {"device_map": dict.fromkeys(leaves, place) | {EXPERTS: "disk"}, "offload_folder": tmp_path / "offloaded"}
    model = quantised(plain, tmp_path, ".*[qkv]_proj", experts_implementation="eager", **options)
    assert not experts_of(nvfp4, model) and "device_map offloads them to 'disk'" in warnings()
    assert distance(logits_of(model), logits_of(plain)) < 0.2


@pytest.mark.slow
def test_gradients_flow_whether_or_not_the_experts_are_named(device, tmp_path):
    tokens = torch.tensor([[5, 1]], device=device)
    model = quantised(mixture("mixtral"), tmp_path, "experts", ".*[qkv]_proj")
    model(tokens, labels=tokens).loss.backward()
    assert model.model.embed_tokens.weight.grad.any()
    model = load(tmp_path, quantization_config=dropin.NVFP4Config([".*self_attn"]))
    model(tokens, labels=tokens).loss.backward()
    assert model.model.layers[0].post_attention_layernorm.weight.grad.any()  # whose output only the mixture reads


@pytest.mark.slow
def test_a_weight_that_is_not_finite_is_named(device, tmp_path):
    plain = mixture("mixtral")
    plain.get_submodule(EXPERTS).down_proj.data[0, 2, 3] = math.inf
    with pytest.raises(ValueError, match=r"mlp\.experts cannot be quantised: down\[0\].*inf"):
        quantised(plain, tmp_path, ".*self_attn")


@pytest.mark.slow
def test_one_layer_of_16_bit_experts_is_held_at_a_time(device, tmp_path, monkeypatch):
    from dropin.adapters.transformers.nvfp4.rounding import Rounding

    convert, read, alive = Rounding.convert, [], []

    def watched(self, weights, **context):
        gc.collect(1)  # the interpreter leaves cycles of its own
        read.extend(weakref.ref(weight.untyped_storage()) for weight in weights.values())
        alive.append(sum(storage() is not None for storage in read))
        return convert(self, weights, **context)

    monkeypatch.setattr(Rounding, "convert", watched)
    quantised(mixture("mixtral", num_hidden_layers=2, num_local_experts=2), tmp_path, ".*self_attn")
    assert alive == [1, 2, 1, 2]


@pytest.mark.gpu
def test_the_gpu_holds_the_weights_once(tmp_path):
    plain = mixture("mixtral", hidden_size=1024, intermediate_size=1024, num_hidden_layers=8, num_local_experts=4)
    plain.save_pretrained(tmp_path / "plain")
    layer = 2 * 4 * 3 * 1024 * 1024
    for folder, spare in (("plain", 2 * layer), ("ours", layer // 4)):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model = load(tmp_path / folder, quantization_config=dropin.NVFP4Config())
        assert torch.cuda.memory_allocated() - before < 0.31 * plain.get_memory_footprint()
        assert torch.cuda.max_memory_allocated() - before < 1.05 * model.get_memory_footprint() + spare
        model.save_pretrained(tmp_path / "ours")
        del model


@pytest.mark.slow
def test_generating_with_a_static_cache_compiles_whole(device):
    model = load(MODELOPT_FILES / "qwen3_moe", quantization_config=dropin.NVFP4Config(weight_only=True))
    tokens, options = torch.tensor([[5, 1]], device=device), {"output_logits": True, "return_dict_in_generate": True}
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    expected = model.generate(tokens, **options)
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    backend = {} if device == "cuda" else {"backend": "eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **backend)
    config._compile_all_devices = True
    actual = model.generate(tokens, cache_implementation="static", compile_config=config, **options)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
    assert distance(torch.cat(actual.logits), torch.cat(expected.logits)) < 0.02


@pytest.mark.slow
def test_a_quantised_deepseek_can_be_patched(nvfp4, device):
    model = load(MODELOPT_FILES / "deepseek_v3", quantization_config=dropin.NVFP4Config(weight_only=True))
    tokens = torch.tensor([[5, 1, 6]], device=device)

    @torch.no_grad()
    def decode():
        cache = model(tokens[:, :2], use_cache=True).cache
        with launched() as names:
            return model(tokens[:, 2:], cache=cache).logits, set(names)

    expected, before = decode()
    dropin.patch(model)
    actual, after = decode()
    assert after > before and distance(actual, expected) < 0.02

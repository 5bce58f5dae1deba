"""The calls of MLA and DSA models that flash-mla serves, against the stock models."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import flash_attention_mask

import dropin
from dropin.adapters.transformers.latent import KNOWN_MODELS

from .latent_models import assert_as_exact, assert_served, attention_launches, build, decode, prompts

slow = pytest.mark.slow
# In a prefill and one step. A layer with indices attends in both, and a dense one in the step.
LAUNCHES = dict.fromkeys(KNOWN_MODELS, 1) | {"dots3_note": 3, "glm_moe_dsa": 4, "longcat_flash": 2, "mistral_large4": 4}
LAUNCHES |= dict.fromkeys(("axk2", "deepseek_v32", "glm5_next", "hy_v4", "hy_v4_vl"), 2)


@slow
def test_every_installed_model_with_expand_kv_is_known():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    assert {source.parent.name for source in sources if b"def expand_kv" in source.read_bytes()} == set(KNOWN_MODELS)


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=() if kind == "deepseek_v3" else slow) for kind in LAUNCHES])
def test_each_model_with_left_padding(device, path, kind):
    tokens, mask = prompts(device, padding=(0, 1))
    assert_served(build(kind, device), partial(decode, tokens=tokens, mask=mask, steps=(3, 1)), path, LAUNCHES[kind])


@pytest.mark.parametrize(("kind", "launches"), [("deepseek_v3", 1), ("deepseek_v32", 2)])
def test_one_unpadded_request_in_float16(device, path, kind, launches):
    tokens, mask = prompts(device, padding=[0])
    model = build(kind, device, torch.float16)
    assert_served(model, partial(decode, tokens=tokens, mask=mask, steps=(2, 1)), path, launches)


@slow
@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32"])
def test_a_static_cache(device, path, kind):
    tokens, mask = prompts(device, padding=(0, 1))
    assert_served(build(kind, device), partial(decode, tokens=tokens, mask=mask, steps=(2, 2, 1), static=True), path, 3)


@slow
def test_a_window_that_holds_every_token_needs_no_mask(device, path):
    tokens, mask = prompts(device, padding=[0])
    assert_served(build("dots3_note", device), partial(decode, tokens=tokens, mask=mask, steps=(1, 1)), path, 4)


@slow
def test_padding_in_the_middle(device, path):
    tokens, mask = prompts(device)
    mask[0, 2:6] = 0
    assert_served(build("deepseek_v3", device, num_hidden_layers=2), partial(decode, tokens=tokens, mask=mask), path, 4)


@slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tree_mask_that_is_refilled_in_place(device, path, mode):
    tokens, _ = prompts(device)

    @mode()
    def run(model):
        cache = model(tokens[:, :7]).cache
        mask, results = torch.ones(1, 1, 2, 9, dtype=torch.bool, device=device), []
        for hidden in ([0, 1, 2, 8], [3, 4, 5, 6]):
            mask.fill_(True)[0, 0, 0, hidden] = False
            results.append(model(tokens[:, 7:], attention_mask=mask, cache=copy.deepcopy(cache)).logits)
        return torch.stack(results)

    assert_served(build("deepseek_v3", device, num_hidden_layers=2), run, path, 4)


@slow
@pytest.mark.parametrize("static", [False, True])
def test_flash_attentions_masks(device, path, monkeypatch, static):
    """Transformers makes the masks. FlashAttention itself is no dependency, so SDPA reads them as it would."""

    def attend(module, query, key, value, mask, scaling, **_):
        assert module.config._attn_implementation == "flash_by_sdpa"
        count, length = query.shape[2], mask.shape[1]
        visible = mask[:, None, None] & mask.new_ones(count, length).tril(length - count)
        return sdpa_attention_forward(module, query, key[:, :, :length], value[:, :, :length], visible, scaling=scaling)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_by_sdpa", attend)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "flash_by_sdpa", flash_attention_mask)
    model, (tokens, mask) = build("deepseek_v3", device), prompts(device)
    model.config._attn_implementation = "flash_by_sdpa"
    assert_served(model, partial(decode, tokens=tokens, mask=mask, static=static), path, 1)


@slow
def test_beam_search(device, path):
    """Near ties may fall either way, so the beams that come out are scored again by the stock model."""
    model, (tokens, mask) = build("deepseek_v3", device), prompts(device, length=6)
    options = {"max_new_tokens": 3, "num_beams": 2, "return_dict_in_generate": True, "output_logits": True}
    with attention_launches(path) as names:
        beams = dropin.patch(model).generate(tokens, attention_mask=mask, **options)
    assert len(names) == 2
    result = torch.stack([logits[beams.beam_indices[:, step]] for step, logits in enumerate(beams.logits)], dim=1)

    mask = torch.nn.functional.pad(mask, (0, 2), value=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0), "logits_to_keep": 3}
    with torch.no_grad():
        stock = dropin.unpatch(model)(beams.sequences[:, :-1], **inputs).logits
        exact = model.float()(beams.sequences[:, :-1], **inputs).logits
    assert_as_exact(result.bfloat16(), stock, exact)


def test_the_cache_is_neither_widened_nor_copied(device, path, monkeypatch):
    model, (tokens, _) = dropin.patch(build("deepseek_v3", device)), prompts(device, length=4)
    mla, calls = dropin.load("flash-mla"), []
    attend = mla.flash_mla_with_kvcache

    def spy(q, k_cache, *arguments, **options):
        calls.append((k_cache.data_ptr(), options["k_rope_cache"].data_ptr()))
        return attend(q, k_cache, *arguments, **options)

    with torch.no_grad(), attention_launches(path):
        cache = model(tokens[:, :3]).cache
        monkeypatch.setattr(mla, "flash_mla_with_kvcache", spy)
        monkeypatch.delattr(type(model.model.layers[0].self_attn), "expand_kv")
        model(tokens[:, 3:], cache=cache)
    assert calls == [(cache.layers[0].keys.data_ptr(), cache.layers[0].values.data_ptr())]


@slow
def test_weights_changed_after_patching(device, path):
    model, (tokens, mask) = dropin.patch(build("deepseek_v3", device)), prompts(device)
    run = partial(decode, tokens=tokens, mask=mask, steps=(6, 1))
    run(model)
    model.model.layers[0].self_attn.kv_b_proj.weight.data.normal_(std=0.1)
    with attention_launches(path) as names:
        result = run(model)
    assert len(names) == 1
    assert_as_exact(result, run(dropin.unpatch(model)), run(model.float()))


@slow
@pytest.mark.parametrize("storage", ["nvfp4", "offloaded"])
def test_weights_that_are_not_at_hand(load_kernel, device, path, storage):
    model, (tokens, mask) = build("deepseek_v3", device), prompts(device, padding=[1])
    run, layer = partial(decode, tokens=tokens, mask=mask, steps=(6, 1)), model.model.layers[0].self_attn
    if storage == "nvfp4":
        packed = load_kernel("nvfp4").NVFP4Linear.from_linear(layer.kv_b_proj)
        layer.kv_b_proj.weight.data.copy_(packed.weight)
        exact = run(copy.deepcopy(model).float())
        layer.kv_b_proj = packed
    else:
        from accelerate import cpu_offload

        exact = run(copy.deepcopy(model).float())
        cpu_offload(model, torch.device(device))
    stock = run(model)
    with attention_launches(path) as names:
        result = run(dropin.patch(model))
    assert len(names) == 1
    assert_as_exact(result, stock, exact)


@slow
@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32"])
def test_a_step_compiles_whole(device, path, compile_whole, kind):
    model = build(kind, device)
    (tokens, mask), stock_model = prompts(device), copy.deepcopy(model)

    @torch.no_grad()
    def run(prefill, step):
        cache = transformers.StaticCache(config=model.config, max_cache_len=9)
        prefill(tokens[:, :7], attention_mask=mask[:, :7], cache=cache)
        return torch.cat([step(tokens[:, n : n + 1], attention_mask=mask, cache=cache).logits for n in (7, 8)])

    with attention_launches(path) as names:
        result = run(stock_model, compile_whole(dropin.patch(model)))
    assert len(names) == 2
    assert_as_exact(result, run(stock_model, stock_model), run(stock_model.float(), stock_model))


@pytest.mark.gpu
def test_a_captured_step_follows_its_mask(device, path):
    model, (tokens, _) = dropin.patch(build("deepseek_v3", device, num_hidden_layers=2)), prompts(device)
    cache, graph = transformers.StaticCache(config=model.config, max_cache_len=9), torch.cuda.CUDAGraph()
    mask, positions = torch.ones(2, 1, 1, 9, dtype=torch.bool, device=device), torch.full((2, 1), 8, device=device)

    def step():
        logits = model(tokens[:, 8:], attention_mask=mask, position_ids=positions, cache=cache).logits
        cache.crop(-1)
        return logits

    with torch.no_grad(), attention_launches(path) as names:
        model(tokens[:, :8], cache=cache)
        unpadded = step()
        names.clear()
        with torch.cuda.graph(graph):
            captured = step()
        assert len(names) == 2
        mask[1, ..., :5] = False
        graph.replay()
        assert torch.equal(captured, step()) and not torch.equal(captured, unpadded)


@pytest.mark.gpu
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("padding", [(0,), (0, 1500, 77)])
def test_deepseeks_own_heads_on_a_long_cache(device, path, padding, static):
    heads = {"num_attention_heads": 128, "num_key_value_heads": 128, "qk_nope_head_dim": 128, "v_head_dim": 128}
    tokens, mask = prompts(device, padding, length=2003)
    model = build("deepseek_v3", device, **heads)

    def run(model):
        return decode(model, tokens, mask, (2000, 2, 1), static)[-3:]

    assert_served(model, run, path, 2)

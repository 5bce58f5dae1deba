"""`dropin.patch` on ordinary attention, against the same model unpatched."""

import copy
import os
import pickle
from unittest import mock

import pytest
import torch

import dropin
from dropin.adapters.changes import Changes
from dropin.paths import taking

from ..harness.processes import run_python
from ..lean_attention.tiny_models import assert_close, counting_launches, generated_logits, prompts, tiny_model

transformers = pytest.importorskip("transformers", minversion="5.27.1")


@pytest.fixture(autouse=True)
def adapter(load_kernel):
    load_kernel("lean-attention")
    from dropin.adapters.transformers import attention

    return attention


def patched(stock):
    return dropin.patch(copy.deepcopy(stock))


def changes_to(adapter, model):
    changes = Changes()
    adapter.apply(model, changes)
    return changes


def assert_same_logits(stock, model, inputs, decodes, **options):
    with counting_launches() as launches:
        logits = generated_logits(model, inputs, **options)
    assert launches["attend_lean"] == decodes
    assert_close(logits, generated_logits(stock, inputs, **options))


def test_a_model_patched_on_the_cpu_and_copied_decodes_on_the_kernel(device):
    stock = tiny_model("llama", "cpu")
    model = pickle.loads(pickle.dumps(copy.deepcopy(patched(stock))))
    assert_same_logits(stock.to(device), model.to(device), prompts(device), 1)
    assert dropin.unpatch(model).model.layers[0].self_attn.config is model.config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("llama", {"head_dim": 96}, {"num_beams": 2, "steps": 2}),
        ("mistral", {}, {"cache_implementation": "static", "disable_compile": True}),
        ("gemma2", {"head_dim": 256}, {}),
        ("gpt_oss", {}, {}),
        ("gpt2", {"head_dim": 16}, {}),
    ],
)
def test_logits_match(device, kind, changes, options):
    stock = tiny_model(kind, device, **changes)
    decodes = stock.config.num_hidden_layers * options.get("steps", 1)
    assert_same_logits(stock, patched(stock), prompts(device), decodes, **options)


@pytest.mark.slow
def test_prompt_lookup_checks_several_tokens_on_the_kernel(adapter, device):
    stock = tiny_model("llama", device)
    # Whatever token comes next is in the prompt, and so gives a guess.
    inputs = {"input_ids": torch.arange(1, 64, device=device).repeat(1, 2)}
    with mock.patch.object(adapter, "_decode", wraps=adapter._decode) as decode:
        logits = generated_logits(patched(stock), inputs, steps=4, prompt_lookup_num_tokens=2)
    assert max(call.args[0].shape[2] for call in decode.call_args_list) == 3
    assert_close(logits, generated_logits(stock, inputs, steps=4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_an_encoder_decoder_decodes_both_attentions(device, kind):
    sizes = {"vocab_size": 64, "d_model": 32, "num_hidden_layers": 1, "decoder_start_token_id": 1, "eos_token_id": None}
    if kind == "bart":
        sizes |= {"decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.3}
        sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "forced_eos_token_id": None}
    else:
        sizes |= {"num_decoder_layers": 1, "num_heads": 2, "d_ff": 32}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    stock = transformers.AutoModelForSeq2SeqLM.from_config(config).to(device).eval()
    assert_same_logits(stock, patched(stock), prompts(device), 4)


@pytest.mark.slow
def test_a_multimodal_model_keeps_its_vision_tower(device):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny_model("llama", "cpu").config, image_token_id=1
    )
    stock = transformers.LlavaForConditionalGeneration(config).to(device).eval()
    model, inputs = patched(stock), prompts(device, (20, 9))
    inputs["input_ids"][:, -5:-1] = 1
    assert_same_logits(stock, model, inputs | {"pixel_values": torch.randn(2, 3, 8, 8, device=device)}, 1)
    [(name, reason)] = model._dropin_changes[0].left
    assert "vision_tower" in name and "never decodes" in reason


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_step_compiles_to_one_graph(device, compile_whole, kind):
    stock, inputs = tiny_model(kind, device, num_hidden_layers=1), prompts(device)

    def step(model, wrap):
        cache = transformers.StaticCache(model.config, max_cache_len=24)
        model(**inputs, cache=cache)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        return wrap(model)(inputs["input_ids"][:, -1:], attention_mask=mask, cache=cache).logits

    with torch.no_grad(), counting_launches() as launches:
        assert_close(step(patched(stock), compile_whole), step(stock, lambda model: model))
    assert launches["attend_lean"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_bfloat16_is_as_exact_as_stock(device, path, kind, cache):
    """With a static cache, `generate` compiles the step and replays it from a CUDA graph."""
    torch.compiler.reset()
    stock, inputs = tiny_model(kind, device).bfloat16(), prompts(device, (700, 3, 129))
    # Rounding must not send the models down different continuations.
    options = {"steps": 4, "prefix_allowed_tokens_fn": lambda *_: [5]}
    exact = generated_logits(copy.deepcopy(stock).float(), inputs, **options)
    with taking(path) as taken:
        logits = generated_logits(patched(stock), inputs, cache_implementation=cache, **options)
    assert taken == {path}
    assert (logits - exact).norm() <= 2 * (generated_logits(stock, inputs, **options) - exact).norm()


@pytest.mark.parametrize("need", ["gradients", "dropout", "output_attentions", "config.output_attentions"])
def test_a_step_that_needs_more_is_stock_bit_for_bit(adapter, device, need):
    stock = tiny_model("gemma2", device, attention_dropout=0.5).train(need == "dropout")
    stock.config.output_attentions = need == "config.output_attentions"
    keywords = {"output_attentions": True} if need == "output_attentions" else {}

    def step(model):
        torch.manual_seed(0)
        with torch.set_grad_enabled(need == "gradients"):
            result = model(torch.tensor([[5]], device=device), **keywords)
        return result.logits, result.logits.requires_grad, result.attentions

    with mock.patch.object(adapter, "note_fallback") as note, counting_launches() as launches:
        torch.testing.assert_close(step(patched(stock)), step(stock), rtol=0, atol=0)
    assert not launches and need.removeprefix("config.") in note.call_args.args[1]


def test_a_model_that_shares_the_config_and_a_saved_one_are_stock(device, tmp_path):
    model = tiny_model("llama", device)
    sibling, before = type(model)(model.config).to(device).eval(), copy.deepcopy(vars(model.config))
    assert sibling.config is dropin.patch(model).config and vars(model.config) == before
    model.save_pretrained(tmp_path)
    with counting_launches() as launches:
        for each in (sibling, type(model).from_pretrained(tmp_path).to(device), dropin.unpatch(model)):
            generated_logits(each, prompts(device))
    assert not launches and "dropin" not in (tmp_path / "config.json").read_text()


def test_switching_the_implementation_takes_effect(adapter):
    model = patched(tiny_model("llama", "cpu"))
    config = model.model.layers[0].self_attn.config
    model.set_attn_implementation("eager")
    assert config._attn_implementation == "eager"
    model.set_attn_implementation("sdpa")
    assert transformers.AttentionInterface()[config._attn_implementation] is adapter.attend


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("llama", {"attn_implementation": "flex_attention"}, "its attn_implementation is 'flex_attention'"),
        ("gpt2", {"attn_implementation": "eager"}, "it changes its own steps with attn_implementation"),
        ("bloom", {}, "BloomAttention does not use Transformers' attention interface"),
        ("git", {"vision_config": {"num_hidden_layers": 0, "hidden_size": 12, "image_size": 16}}, "interface"),
    ],
)
def test_what_is_left_has_a_reason(adapter, kind, changes, reason):
    changes = changes_to(adapter, tiny_model(kind, "cpu", **changes))
    [(_, given)] = changes.left
    assert reason in given and not changes.replaced and not changes.undos


def test_latent_attention_is_left_to_its_own_adapter(adapter):
    model = tiny_model("deepseek_v3", "cpu", num_key_value_heads=2, q_lora_rank=8, kv_lora_rank=8)
    assert hasattr(model.model.layers[0].self_attn, "expand_kv") and changes_to(adapter, model) == Changes()


@pytest.mark.slow
def test_real_text(device):
    """The download has a process of its own, since this one is kept off the Hub."""
    script = """
from huggingface_hub import snapshot_download
print(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]))
"""
    download = run_python("-c", script, environment=os.environ | {"HF_HUB_OFFLINE": "0"})
    if "LocalEntryNotFoundError" in download.stderr:
        pytest.skip("the Hub cannot be reached, and the model is not cached")
    assert download.returncode == 0, download.stderr
    folder = download.stdout.splitlines()[-1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    inputs = tokenizer("The Eiffel Tower stands in the city", return_tensors="pt").to(device)
    steps = 8 if device == "cuda" else 1
    expected = generated_logits(model, inputs, steps)
    with counting_launches() as launches:
        logits = generated_logits(dropin.patch(model), inputs, steps)
    assert launches["attend_lean"] == 30 * steps
    assert_close(logits, expected)
    assert tokenizer.decode(logits.argmax(2)[:2, 0]) == " of Paris"

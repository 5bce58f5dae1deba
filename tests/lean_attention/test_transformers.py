"""`attn_implementation="<namespace>/lean-attention"` in the installed Transformers, against its own attention."""

import ast
import copy
import inspect
import re
from pathlib import Path

import pytest
import torch

from dropin.paths import taking

from .tiny_models import KINDS, assert_close, counting_launches, generated_logits, prompts, tiny_model

transformers = pytest.importorskip("transformers", minversion="5.27.1")

FOR_BATCHING = ":flash_attention_2"


@pytest.fixture
def name(lean, pytestconfig):
    return f"{pytestconfig.option.namespace or 'dropin-kernels'}/lean-attention"


def on_kernel(model, name):
    model = copy.deepcopy(model)
    model.set_attn_implementation(name, allow_all_kernels=True)
    return model


def test_from_pretrained_decodes_on_the_kernel(name, device, tmp_path):
    stock, inputs = tiny_model("llama", device), prompts(device)
    stock.save_pretrained(tmp_path)
    model = type(stock).from_pretrained(tmp_path, attn_implementation=name, allow_all_kernels=True).to(device)
    with counting_launches() as launches:
        logits = generated_logits(model, inputs)
    assert launches in ({"attend_lean": 1, merge: 1} for merge in ("merge_lean", "merge_few"))
    assert_close(logits, generated_logits(stock, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lengths", "cache"),
    [
        ("llama", (20,), "static"),
        ("mistral", (20, 3), None),
        ("gemma2", (20, 3), "static"),
        ("gpt_oss", (20,), None),
        *(
            pytest.param(kind, (300, 3, 129), cache, marks=pytest.mark.gpu)
            for kind in KINDS
            for cache in (None, "static")
        ),
    ],
)
def test_logits_match(name, device, kind, lengths, cache):
    stock, inputs = tiny_model(kind, device), prompts(device, lengths)
    options = {"cache_implementation": cache, "disable_compile": True}
    with counting_launches() as launches:
        logits = generated_logits(on_kernel(stock, name), inputs, **options)
    assert launches["attend_lean"] == stock.config.num_hidden_layers
    assert_close(logits, generated_logits(stock, inputs, **options))


@pytest.mark.slow
def test_a_static_cache_compiles_to_one_graph(name, device, compile_whole):
    stock, inputs = tiny_model("gpt_oss", device, num_hidden_layers=1), prompts(device)

    def step(model, wrap):
        cache = transformers.StaticCache(model.config, max_cache_len=24)
        model(**inputs, cache=cache)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        attention = model.model.layers[0].self_attn
        attention.forward = wrap(attention.forward)
        return model(inputs["input_ids"][:, -1:], attention_mask=mask, cache=cache).logits

    with torch.no_grad(), counting_launches() as launches:
        assert_close(step(on_kernel(stock, name), compile_whole), step(stock, lambda forward: forward))
    assert launches["attend_lean"] == 1


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_training_has_the_same_gradients(name, device, kind):
    stock, tokens = tiny_model(kind, device).train(), prompts(device, (6, 6))["input_ids"]
    models = on_kernel(stock, name), stock
    gradients = [torch.autograd.grad(each(tokens, labels=tokens).loss, list(each.parameters())) for each in models]
    assert_close(*gradients)


def test_output_attentions_gives_the_weights(name, device):
    stock, inputs = tiny_model("gpt_oss", device), prompts(device, (6, 6))
    assert_close(*(each(**inputs, output_attentions=True).attentions for each in (on_kernel(stock, name), stock)))


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "static"), [(1, True), (3, False), (3, True)])
def test_layers_that_keep_only_a_prefills_last_queries(name, device, kept, static):
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 64, "sliding_window": 32}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 0}
    stock, tokens = tiny_model("gemma4_text", device, **sizes), prompts(device, [20])["input_ids"]

    @torch.no_grad()
    def prefill(model):
        cache = transformers.StaticCache(model.config, max_cache_len=200) if static else None
        return model(tokens, cache=cache, logits_to_keep=kept).logits

    assert_close(prefill(on_kernel(stock, name)), prefill(stock))


def test_a_model_that_would_invert_a_bool_mask_is_refused(name, device):
    model = on_kernel(tiny_model("deepseek_v4", device, moe_intermediate_size=8, n_routed_experts=8), name)
    with pytest.raises(ValueError, match="got DeepseekV4Attention"):
        model(**prompts(device))


@pytest.mark.parametrize("kind", ["bigbird_pegasus", "pegasus_x"])
def test_a_model_that_needs_a_causal_mask_is_refused(name, device, kind):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "max_position_embeddings": 8}
    config = transformers.AutoConfig.for_model(kind, vocab_size=64, d_model=16, encoder_layers=0, **sizes)
    decoder = on_kernel(transformers.AutoModel.from_config(config), name).decoder.to(device)
    with pytest.raises(ValueError, match=r"must work with SDPA's masks, got \w*Pegasus"):
        decoder(**prompts(device, [4]))


@pytest.mark.slow
def test_every_installed_model_with_only_eager_attention_is_known(lean):
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    texts = ((source.parent.name, source.read_text()) for source in sources)
    supports = re.compile(r"_supports_(sdpa|flash_attn) = True")
    only_eager = {folder for folder, text in texts if "get_interface" in text and not supports.search(text)}
    assert only_eager == set(lean.interface.misuse.ONLY_EAGER)


def test_a_model_with_attention_of_its_own_is_refused_as_it_loads(lean, name, tmp_path, monkeypatch):
    """It would get no mask, and see the future."""
    monkeypatch.setattr(transformers.modeling_flash_attention_utils, "_loaded_implementation", None)
    tiny_model("bloom", "cpu").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="cannot be lean-attention for BloomForCausalLM"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=name, allow_all_kernels=True)
    assert not hasattr(lean, "flash_attn_func")


@pytest.mark.slow
def test_an_encoder_of_its_own_does_not_bar_a_language_model(name, monkeypatch):
    monkeypatch.setattr(transformers.modeling_flash_attention_utils, "_loaded_implementation", None)
    config = transformers.GotOcr2Config(attn_implementation=name)
    with torch.device("meta"), transformers.integrations.hub_kernels.allow_all_hub_kernels():
        assert transformers.GotOcr2Model(config).language_model.config._attn_implementation == name


def generate_batch(model, requests, **options):
    config = transformers.ContinuousBatchingConfig(num_blocks=64, page_size=8, max_batch_tokens=16, **options)
    settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)
    results = model.generate_batch(requests, settings, continuous_batching_config=config, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "has_table"), [("llama", True), ("llama", False), ("gemma2", False)])
def test_generate_batch_gives_the_tokens_of_generate(name, device, monkeypatch, kind, has_table):
    if device == "cpu" and has_table:
        # Transformers allows block tables only where there is a GPU.
        initialization = "transformers.generation.continuous_batching.initialization"
        monkeypatch.setattr(f"{initialization}.ensure_block_table_is_available", lambda *_, **__: None)
    stock = tiny_model(kind, device)
    requests = [prompts(device, (length,))["input_ids"] for length in (7, 19)]
    expected = [stock.generate(tokens, max_new_tokens=3, do_sample=False)[0, -3:].tolist() for tokens in requests]
    with counting_launches() as launches:
        model, lists = on_kernel(stock, name + FOR_BATCHING), [tokens[0].tolist() for tokens in requests]
        assert generate_batch(model, lists, max_blocks_per_request=4 * has_table) == expected
    assert launches["attend_lean"] and bool(launches["append_tokens"]) == has_table


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_bfloat16_is_as_exact_as_stock(name, device, path, kind, cache):
    """With a static cache, `generate` compiles the step and replays it from a CUDA graph."""
    torch.compiler.reset()
    stock, inputs = tiny_model(kind, device).bfloat16(), prompts(device, (700, 3, 129))
    # Rounding must not send the models down different continuations.
    options = {"steps": 4, "prefix_allowed_tokens_fn": lambda *_: [5]}
    exact = generated_logits(copy.deepcopy(stock).float(), inputs, **options)
    with taking(path) as taken:
        logits = generated_logits(on_kernel(stock, name), inputs, cache_implementation=cache, **options)
    assert taken == {path}
    assert (logits - exact).norm() <= 2 * (generated_logits(stock, inputs, **options) - exact).norm()


@pytest.mark.slow
def test_every_keyword_that_a_model_passes_is_known(lean):
    passed = set()
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for rest in file.read_text().split("= attention_interface(\n")[1:]:
            lines = rest.splitlines()
            depth = len(lines[0]) - len(lines[0].lstrip()) - 4
            call = ast.parse(
                "f(" + "\n".join(lines[: next(n for n, x in enumerate(lines) if x[depth : depth + 1] == ")")]) + "\n)"
            )
            passed |= {keyword.arg for keyword in call.body[0].value.keywords}
    unnamed = passed - inspect.signature(lean.flash_attn_forward).parameters.keys()
    # A length is in the offsets, and the kernels always repeat their bits.
    assert "s_aux" in passed and unnamed == {None, "max_length_k", "deterministic"}

"""What a patched MLA or DSA model leaves to Transformers, and that patching leaves no other trace."""

import copy
import io
import logging
from functools import partial

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import dropin
from dropin.adapters import fallback

from .latent_models import assert_served, attention_launches, build, decode, prompts

slow = pytest.mark.slow


@pytest.fixture
def model(device):
    return build("deepseek_v3", device)


@pytest.fixture
def log(monkeypatch):
    text = io.StringIO()
    monkeypatch.setattr(logging.getLogger("dropin"), "handlers", [logging.StreamHandler(text)])
    return text


@pytest.fixture
def assert_falls_back(path, log):
    def check(model, run, reason, change=lambda layer: None):
        """`change` comes after patching. The results have the stock model's bits."""
        fallback._warn_once.cache_clear()
        change(dropin.patch(model).model.layers[0].self_attn)
        with attention_launches(path) as names:
            torch.manual_seed(0)
            result = run(model)
        assert not names and log.getvalue().count(reason) == 1
        torch.manual_seed(0)
        assert torch.equal(result, run(dropin.unpatch(model)))

    return check


def last_step(model, mask=None, **options):
    tokens, _ = prompts(model.device)
    with torch.no_grad():
        return model(tokens[:, 8:], attention_mask=mask, cache=model(tokens[:, :8]).cache, **options)


def logits_of(model, **options):
    return last_step(model, **options).logits


def wrap(layer):
    layer.kv_b_proj = torch.nn.Sequential(layer.kv_b_proj, torch.nn.Tanh())


def add_bias(layer):
    layer.kv_b_proj.bias = torch.nn.Parameter(torch.ones_like(layer.kv_b_proj.weight[:, 0]))


def add_hook(layer):
    layer.kv_b_proj.register_forward_hook(lambda module, inputs, output: 2 * output)


def replace_forward(layer):
    layer.kv_b_proj.forward = lambda x: (x @ layer.kv_b_proj.weight.T).tanh()


def add_dropout(layer):
    layer.train().attention_dropout = 0.5


PROJECTIONS = [(wrap, "is a Sequential"), (add_bias, "has a bias"), (add_hook, "hooks"), (replace_forward, "hooks")]


@pytest.mark.parametrize(("change", "reason"), [*PROJECTIONS, (add_dropout, "it has dropout")])
def test_a_layer_changed_after_patching(model, assert_falls_back, change, reason):
    assert_falls_back(model, logits_of, reason, change)


@pytest.mark.parametrize(("change", "reason"), PROJECTIONS)
def test_a_projection_that_cannot_be_absorbed_is_left(model, change, reason):
    change(model.model.layers[0].self_attn)
    with pytest.raises(ValueError, match=f"self_attn: kv_b_proj .*{reason}"):
        dropin.patch(model)


def test_a_projection_that_rounds_its_input_is_left(load_kernel, model):
    model.model.layers[0].self_attn.kv_b_proj = load_kernel("nvfp4").NVFP4Linear(512, 96, False, quantize_input=True)
    with pytest.raises(ValueError, match="rounds its input"):
        dropin.patch(model)


@slow
def test_an_fp8_layer_with_wide_weights_is_a_plain_one(model, device, path):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    layer, (tokens, mask) = model.model.layers[0].self_attn, prompts(device)
    weight, layer.kv_b_proj = layer.kv_b_proj.weight, FP8Linear(512, 96, (128, 128)).to(device)
    layer.kv_b_proj.weight = weight
    assert_served(model, partial(decode, tokens=tokens, mask=mask, steps=(6, 1)), path, 1)


def test_a_cache_that_is_too_wide_is_left(device):
    with pytest.raises(ValueError, match=r"1024 \+ 64 channels"):
        dropin.patch(build("deepseek_v3", device, kv_lora_rank=1024))


def test_a_subclass_with_its_own_expansion_is_left(model):
    layer = model.model.layers[0].self_attn
    layer.__class__ = type("Own", (type(layer),), {"expand_kv": lambda self, latent, rope: (latent, rope)})
    with pytest.raises(ValueError, match="Own has a forward or an expand_kv"):
        dropin.patch(model)


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32"])
def test_a_layer_built_from_a_patched_layers_config_is_stock(device, kind):
    model = build(kind, device)
    expected, old = logits_of(model), dropin.patch(model).model.layers[0].self_attn
    model.model.layers[0].self_attn = new = type(old)(old.config, 0).to(device, model.dtype).eval()
    new.load_state_dict(old.state_dict())
    assert torch.equal(logits_of(model), expected)


def test_float32(model, assert_falls_back):
    assert_falls_back(model.float(), logits_of, "not torch.float32")


@pytest.mark.gpu
def test_a_model_on_the_cpu(model, assert_falls_back):
    assert_falls_back(model.cpu(), logits_of, "its input is on cpu")


def test_a_mask_of_biases(model, device, assert_falls_back):
    biases = torch.randn(2, 1, 1, 9, dtype=torch.bfloat16, device=device)
    assert_falls_back(model, partial(logits_of, mask=biases), "its mask is torch.bfloat16")


def test_a_mask_for_each_head(model, device, assert_falls_back):
    mask = torch.arange(36, device=device).view(2, 2, 1, 9) % 4 > 0
    assert_falls_back(model, partial(logits_of, mask=mask), "not one row of keys")


def test_a_position_bias(model, device, assert_falls_back):
    bias = torch.randn(2, 2, 1, 9, dtype=torch.bfloat16, device=device)
    assert_falls_back(model, partial(logits_of, position_bias=bias), "it is given position_bias")


@pytest.mark.parametrize("name", ["eager", "halved"])
def test_another_attention_implementation(model, assert_falls_back, monkeypatch, name):
    def halved(module, query, *arguments, **options):
        return sdpa_attention_forward(module, query / 2, *arguments, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "halved", halved)
    assert_falls_back(model, logits_of, name, lambda _: model.set_attn_implementation(name))
    with pytest.raises(ValueError, match=f"{name}.*'sdpa'"):
        dropin.patch(model)


def test_gradients(device, assert_falls_back):
    def gradient(model):
        loss = model(prompts(device)[0]).logits.float().square().sum()
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.kv_b_proj.weight)[0]

    # Eager attention's gradients repeat bitwise on a GPU too.
    model = build("deepseek_v32", device, attn_implementation="eager")
    assert_falls_back(model, gradient, "gradients are needed")


def test_output_attentions(device, assert_falls_back):
    @torch.no_grad()
    def weights(model):
        return model(prompts(device)[0], output_attentions=True).attentions[0]

    model = build("deepseek_v32", device, attn_implementation="eager")
    assert_falls_back(model, weights, "output_attentions")


@slow
def test_a_layer_that_is_left_among_others(device, path, log):
    tokens, mask = prompts(device, padding=[1])
    model = build("dots3_note", device, swa_kv_lora_rank=1024)
    assert_served(model, partial(decode, tokens=tokens, mask=mask, steps=(3, 1)), path, 2)
    assert "1024 + 64 channels" in log.getvalue()


def test_unpatching_restores_every_attribute_and_a_shared_config_is_untouched(model, device, path):
    layer, twin = model.model.layers[0].self_attn, type(model)(model.config).to(device, torch.bfloat16)
    attributes, settings = dict(vars(layer)), copy.deepcopy(vars(model.config))
    dropin.patch(dropin.patch(model))
    with pytest.raises(ValueError, match="patched as part of another model"):
        dropin.patch(model.model)
    with attention_launches(path) as names:
        logits_of(twin)
    assert not names and vars(model.config) == settings
    layer.config.rope_interleave = False
    assert model.config.rope_interleave is False
    dropin.unpatch(model)
    assert vars(layer).keys() == attributes.keys() and all(vars(layer)[key] is attributes[key] for key in attributes)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@slow
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_on_its_own(model, path, duplicate):
    twin = duplicate(dropin.patch(model))
    with attention_launches(path) as names:
        expected = logits_of(model)
        dropin.unpatch(model).model.layers[0].self_attn.kv_b_proj.weight.data.zero_()
        assert torch.equal(logits_of(twin), expected) and len(names) == 2
    assert dropin.unpatch(twin).model.layers[0].self_attn.config is twin.config is not model.config


@slow
def test_saving_gives_a_stock_model(model, device, path, tmp_path):
    model.save_pretrained(tmp_path / "stock")
    dropin.patch(model).save_pretrained(tmp_path / "patched")
    stock, patched = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("stock", "patched"))
    assert stock == patched
    with attention_launches(path) as names:
        logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "patched").to(device))
    assert not names


def test_flash_mla_is_refused_as_an_attn_implementation(load_kernel, model):
    with pytest.raises(ValueError, match=r"attn_implementation cannot be flash-mla.*dropin\.patch"):
        model.set_attn_implementation("dropin-kernels/flash-mla", allow_all_kernels=True)
    assert model.config._attn_implementation == "sdpa"
    assert not hasattr(load_kernel("flash-mla"), "flash_attn_func")

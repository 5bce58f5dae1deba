"""`dropin.patch` on tiny random models of Transformers that have short convolutions."""

import copy
import dataclasses
import importlib
import pickle
from pathlib import Path

import pytest
import torch
from kernels import LayerRepository, Mode, kernelize, use_kernel_mapping

import dropin
from dropin.project import NAMESPACE

from .observing import launched, logged

transformers = pytest.importorskip("transformers", minversion="5.27.1")

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
WIDTH = 16
# Each configuration takes those that it has.
SMALL = {
    "vocab_size": 64, "hidden_size": WIDTH, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2,
    "head_dim": 8, "num_heads": 4, "n_groups": 1, "state_size": 4, "ssm_state_size": 4, "chunk_size": 4,
    "mamba_n_heads": 4, "n_mamba_heads": 2, "mamba_num_heads": 4, "mamba_head_dim": 8, "mamba_d_state": 4,
    "mamba_d_ssm": 32, "mamba_chunk_size": 4, "linear_head_dim": 8, "linear_num_heads": 2, "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
}  # fmt: skip
# A model's folder -> its layer, and its configuration.
LAYERS = {
    "bailing_hybrid": ("BailingHybridDeltaAttention", "BailingHybridConfig"),
    "bamba": ("BambaMixer", "BambaConfig"),
    "falcon_h1": ("FalconH1Mixer", "FalconH1Config"),
    "falcon_mamba": ("FalconMambaMixer", "FalconMambaConfig"),
    "glm5_next": ("Glm5NextTextLinearAttention", "Glm5NextTextConfig"),
    "granitemoehybrid": ("GraniteMoeHybridMambaLayer", "GraniteMoeHybridConfig"),
    "inkling": ("InklingShortConvolution", None),
    "inkling2": ("Inkling2ShortConvolution", None),
    "inkling2_loop": ("Inkling2LoopShortConvolution", None),
    "jamba": ("JambaMambaMixer", "JambaConfig"),
    "kimi_linear": ("KimiLinearDeltaAttention", "KimiLinearConfig"),
    "lara_mini": ("LaraMiniGatedDeltaNet", "LaraMiniConfig"),
    "lfm2": ("Lfm2ShortConv", "Lfm2Config"),
    "lfm2_moe": ("Lfm2MoeShortConv", "Lfm2MoeConfig"),
    "lfm3": ("Lfm3ShortConv", "Lfm3Config"),
    "liquid_codec": ("LiquidCodecShortConv", "LiquidCodecDecoderConfig"),
    "mamba": ("MambaMixer", "MambaConfig"),
    "mamba2": ("Mamba2Mixer", "Mamba2Config"),
    "nemotron_h": ("NemotronHMamba2Mixer", "NemotronHConfig"),
    "olmo_hybrid": ("OlmoHybridGatedDeltaNet", "OlmoHybridConfig"),
    "qwen3_5": ("Qwen3_5GatedDeltaNet", "Qwen3_5TextConfig"),
    "qwen3_5_moe": ("Qwen3_5MoeGatedDeltaNet", "Qwen3_5MoeTextConfig"),
    "qwen3_next": ("Qwen3NextGatedDeltaNet", "Qwen3NextConfig"),
    "qwen4": ("Qwen4TextGatedDeltaNet", "Qwen4TextConfig"),
    "qwen4_exp": ("Qwen4ExpTextGatedDeltaNet", "Qwen4ExpTextConfig"),
    "qwen4_moe": ("Qwen4MoeTextGatedDeltaNet", "Qwen4MoeTextConfig"),
    "zamba": ("ZambaMambaMixer", "ZambaConfig"),
    "zamba2": ("Zamba2MambaMixer", "Zamba2Config"),
}


def modeling(folder):
    return importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")


def small_config(folder, **options):
    config = getattr(transformers, LAYERS[folder][1])
    fields = {field.name for field in dataclasses.fields(config)}
    return config(**{name: value for name, value in SMALL.items() if name in fields} | options)


def small_layer(folder, device, **options):
    name, has_config = LAYERS[folder]
    torch.manual_seed(0)
    if folder == "lfm2_moe":
        options |= {"num_hidden_layers": 1, "layer_types": ["conv"]}
    arguments = (small_config(folder, **options), 0) if has_config else (WIDTH, 4, 0, 0)
    keywords = {"initialize_mixer_weights": False} if folder == "falcon_mamba" else {}
    layer = getattr(modeling(folder), name)(*arguments, **keywords)
    if folder == "falcon_h1":
        layer.mup_vector = 1.0  # which the model gives its layers
    for parameter in layer.parameters():  # some are left empty for the model to fill
        torch.nn.init.normal_(parameter, std=0.3)
    return layer.to(device).eval()


def new_cache():
    return transformers.Cache(layers=[transformers.cache_utils.LinearAttentionLayer()])


def tokens(device, length=6, batch=2):
    return torch.randn(batch, length, WIDTH, generator=torch.Generator().manual_seed(1)).to(device)


@torch.no_grad()
def prefill_and_decode(layer, x):
    """A prompt that is padded on the left, a token, two at once, and a token."""
    cache, mask = new_cache(), torch.tensor([[1, 1], [0, 1]], device=x.device)
    prompt, *rest = x.split([2, 1, 2, 1], 1)
    mask_name = "conv_mask" if "Inkling" in type(layer).__name__ else "attention_mask"
    outputs = [layer(prompt, cache=cache, **{mask_name: mask}), *(layer(piece, cache=cache) for piece in rest)]
    return torch.cat(outputs, 1), cache.layers[0].conv_states[0]


@pytest.fixture(autouse=True)
def _the_tests_build(load_kernel):
    load_kernel("sconv")


@pytest.fixture
def stock(device):
    return small_layer("lfm2", device)


@pytest.fixture
def patched(stock):
    return dropin.patch(copy.deepcopy(stock))


@pytest.mark.parametrize(
    "folder", [name if name == "lfm2" else pytest.param(name, marks=pytest.mark.slow) for name in LAYERS]
)
def test_every_models_layer_prefills_and_decodes_as_before(folder, device):
    layer, x = small_layer(folder, device), tokens(device)
    expected = prefill_and_decode(layer, x)
    dropin.patch(layer)
    with launched() as names:
        torch.testing.assert_close(prefill_and_decode(layer, x), expected, **CLOSE)
    assert names == ["convolve_dense", "step"] * 2


@pytest.mark.slow
@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="later versions have more models")
def test_no_model_is_missing_from_the_table():
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    assert {file.parent.name for file in files if b"def causal_conv1d_fn" in file.read_bytes()} == set(LAYERS)


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        pytest.param("mamba", {}, marks=pytest.mark.gpu),
        ("mamba2", {}),
        ("qwen3_5", {"layer_types": ["linear_attention", "full_attention"]}),
    ],
)
@pytest.mark.slow
def test_a_model_generates_the_same_and_saves(folder, options, device, tmp_path):
    def generate(model):
        prompts = torch.tensor([[5, 9, 33, 7, 21], [0, 0, 0, 11, 3]], device=device)
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(prompts, attention_mask=prompts != 0, **options).logits

    torch.manual_seed(0)
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = small_config(folder, num_hidden_layers=2, initializer_range=0.3, **special, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    expected = generate(copy.deepcopy(model).to(device))
    dropin.patch(model).to(device)
    with launched() as names:
        torch.testing.assert_close(generate(model), expected, **CLOSE)
    layers = 1 if options else 2
    assert (names.count("convolve_dense"), names.count("step")) == (layers, 2 * layers)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(generate(type(model).from_pretrained(tmp_path).to(device)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_16_bits_are_as_exact_as_before(stock, patched, device, dtype):
    x = tokens(device).to(dtype)
    rough, _ = prefill_and_decode(stock.to(dtype), x)
    exact, _ = prefill_and_decode(stock.double(), x.double())
    with launched() as names:
        out, _ = prefill_and_decode(patched.to(dtype), x)
    assert out.dtype == dtype and names == ["convolve_dense", "step"] * 2
    assert (out - exact).abs().max() <= 2 * (rough - exact).abs().max()


@pytest.mark.slow
def test_a_dilated_convolution(device):
    options = {"ngram_vocab_size_base": 50, "split_ngram_parts": 1, "hc_lowrank": 4, "eos_token_id": 1}
    config = small_config("qwen4_moe", **options)
    layer = modeling("qwen4_moe").Qwen4MoeTextPLELayer(config, 0, 0).to(device)
    torch.nn.init.normal_(layer.conv1d.weight)
    channels = layer.conv1d.in_channels
    x, ids = torch.randn(1, 12, channels, device=device), torch.arange(12, device=device)[None]
    expected = layer(x, ids, None)
    dropin.patch(layer)
    with launched() as names:
        torch.testing.assert_close(layer(x, ids, None), expected, **CLOSE)
    assert layer.conv1d.dilation[0] > 1 and names == ["convolve_dense"]


@pytest.mark.parametrize("folder", ["lfm2", "mamba2"])
@pytest.mark.slow
def test_training_has_the_same_gradients(folder, device):
    layer, x = small_layer(folder, device).train(), tokens(device).requires_grad_()
    expected = torch.autograd.grad(layer(x), [x, *layer.parameters()], x)
    dropin.patch(layer)
    with launched() as names:
        torch.testing.assert_close(torch.autograd.grad(layer(x), [x, *layer.parameters()], x), expected, **CLOSE)
    assert "differentiate_parameters" in names


def test_only_the_patched_model_changes_and_only_until_it_is_unpatched(stock, patched, device):
    x, twin = tokens(device), copy.deepcopy(patched)
    dropin.unpatch(patched)
    with launched() as names:
        assert torch.equal(patched(x), stock(x)) and torch.equal(small_layer("lfm2", device)(x), stock(x))
        assert names == []
        pickle.loads(pickle.dumps(twin))(x)
        assert names == ["convolve_dense"]
        dropin.unpatch(twin)(x)
        assert names == ["convolve_dense"]


def test_seq_idx_keeps_packed_sequences_apart(stock, patched, device):
    x, seq_idx = tokens(device, batch=1), torch.tensor([[0, 0, 0, 0, 1, 1]], dtype=torch.int32, device=device)
    expected = torch.cat([stock(piece) for piece in x.split([4, 2], 1)], 1)
    torch.testing.assert_close(patched(x, seq_idx=seq_idx), expected, **CLOSE)


def test_attentions_packing_keywords_mean_what_they_did(stock, patched, device):
    x, starts = tokens(device, batch=1), torch.tensor([0, 4, 6], dtype=torch.int32, device=device)
    keywords = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    with launched() as names:
        torch.testing.assert_close(patched(x, **keywords), stock(x, **keywords), **CLOSE)
    assert names == ["convolve_dense"]
    if not transformers.utils.is_causal_conv1d_available():
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            patched(x, cu_seqlens=starts)


def test_decoding_with_gradients_stays_differentiable(stock, patched, device):
    def gradient(layer):
        cache, x = new_cache(), tokens(device, 1).requires_grad_()
        with torch.no_grad():
            layer(tokens(device), cache=cache)
        return torch.autograd.grad(layer(x, cache=cache).sum(), x)

    with logged() as lines:
        torch.testing.assert_close(gradient(patched), gradient(stock), **CLOSE)
    assert len(lines) == 1 and "has no gradient" in lines[0]


@pytest.mark.parametrize(("target", "reason"), [(torch.float64, "not take torch.float64"), ("meta", "is on meta")])
def test_a_model_that_is_moved_later_falls_back_and_says_so_once(patched, device, target, reason):
    x = tokens(device).to(target)
    with logged() as lines, launched() as names:
        assert prefill_and_decode(patched.to(target), x)[0].shape == x.shape
    assert names == [] and len(lines) == 1 and reason in lines[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.slow
def test_it_compiles_whole_on_sconv_and_off_it(stock, patched, device, compile_whole, dtype):
    def prefill_and_step(layer):
        cache, x = new_cache(), tokens(device).to(dtype)
        stock(x, cache=cache)
        return layer(x), layer(x[:, :1], cache=cache), cache.layers[0].conv_states[0]

    with torch.no_grad(), launched() as names:
        expected = prefill_and_step(stock.to(dtype))
        torch.testing.assert_close(prefill_and_step(compile_whole(patched.to(dtype))), expected, **CLOSE)
    assert names == (["convolve_dense", "step"] if dtype == torch.float32 else [])


@pytest.mark.parametrize(
    ("folder", "options", "reason"),
    [
        ("lfm2", {"conv_L_cache": 9}, "widths from 2 to 8, not 9"),
        pytest.param("mamba", {"hidden_act": "gelu"}, "not 'gelu'", marks=pytest.mark.slow),
    ],
)
def test_a_form_that_sconv_lacks_is_left(folder, options, reason, device):
    with pytest.raises(ValueError, match=f"nothing in model.*{reason}"):
        dropin.patch(small_layer(folder, device, **options))


@pytest.mark.filterwarnings("ignore:(?s).*No kernel mapping")
def test_a_layer_that_kernelize_has_served_is_left(stock, device, pytestconfig):
    namespace = pytestconfig.option.namespace
    layer = LayerRepository(
        f"{namespace or NAMESPACE}/sconv", layer_name="causal_conv1d_fn", version=1, trust_remote_code=bool(namespace)
    )
    kind = "rocm" if torch.version.hip else device
    with use_kernel_mapping({"causal_conv1d_fn": {kind: layer}}, inherit_mapping=False):
        kernelize(stock, mode=Mode.INFERENCE, device=torch.device(device))
    with pytest.raises(ValueError, match="kernelize has already"):
        dropin.patch(stock)

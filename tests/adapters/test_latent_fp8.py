"""An MLA model whose `kv_b_proj` is Transformers' FP8 layer, as in DeepSeek's own checkpoints."""

import copy
from functools import partial

import pytest
import torch
from accelerate import cpu_offload
from transformers.integrations import finegrained_fp8
from transformers.integrations.finegrained_fp8 import FP8Linear, _dequantize_fp8_weight

import dropin
from dropin.adapters.transformers.latent_weights import up_projection

from .latent_models import assert_as_exact, attention_launches, build, decode, prompts

slow = pytest.mark.slow


def fp8_layer(rows, device, block=(128, 128), **options):
    """Its blocks' scales differ by up to four times, so that a misplaced one shows."""
    torch.manual_seed(0)
    layer = FP8Linear(512, rows, block, **options)
    layer.weight.data = (torch.randn(rows, 512) * 64).to(torch.float8_e4m3fn)
    scales = layer.weight_scale_inv
    scales.data = (2 ** (2 * torch.rand(scales.shape) - 10.5)).to(scales.dtype)
    return layer.to(device)


def exact_weight(layer):
    return _dequantize_fp8_weight(layer.weight.data, layer.weight_scale_inv.data, layer.block_size, torch.float32)


@pytest.fixture(autouse=True)
def _matmul_in_torch(monkeypatch):
    """The layer's own comes from the Hub. This one leaves its input unrounded, which makes it the stricter judge."""

    def linear(input, weight, scales, block, *_):
        return input @ _dequantize_fp8_weight(weight, scales, block, torch.float32).to(input.dtype).T

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", linear)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options", [{}, {"scale_fmt": "ue8m0"}, {"block": (1, 32)}, {"block": None, "activation_scheme": "static"}], ids=str
)
def test_each_weight_is_rounded_once(device, options, dtype):
    layer = fp8_layer(200, device, **options)
    with torch.no_grad():
        weight = up_projection(layer, torch.empty(1, 512, dtype=dtype, device=device))
    assert torch.equal(weight, exact_weight(layer).to(dtype))


@pytest.mark.parametrize(
    ("kind", "how", "launches"),
    [
        ("deepseek_v3", "plain", 1),
        pytest.param("deepseek_v32", "plain", 2, marks=slow),
        pytest.param("deepseek_v3", "offloaded", 1, marks=slow),
        pytest.param("deepseek_v3", "compiled", 1, marks=slow),
    ],
)
def test_it_attends_on_the_latents(device, path, request, kind, how, launches):
    model, (tokens, mask) = build(kind, device, qk_nope_head_dim=64), prompts(device, padding=[1])
    run, layer = partial(decode, tokens=tokens, mask=mask, steps=(3, 1)), model.model.layers[0].self_attn
    wide, layer.kv_b_proj = copy.deepcopy(model).float(), fp8_layer(160, device)
    wide.model.layers[0].self_attn.kv_b_proj.weight.data = exact_weight(layer.kv_b_proj)
    if how == "offloaded":
        cpu_offload(model, torch.device(device))
    stock = run(model)
    dropin.patch(model)
    if how == "compiled":
        layer.forward = request.getfixturevalue("compile_whole")(layer.forward)
    with attention_launches(path) as names:
        result = run(model)
    assert len(names) == launches
    assert_as_exact(result, stock, run(wide))
    weight = layer.kv_b_proj.weight
    assert weight.dtype == torch.float8_e4m3fn and weight.is_meta == (how == "offloaded")


@pytest.mark.parametrize(("name", "reason"), [("weight", "torch.int8 weights"), ("weight_scale_inv", "each block")])
def test_another_format_is_left(device, name, reason):
    model, layer = build("deepseek_v3", device), fp8_layer(96, device)
    other = layer.weight.view(torch.int8) if name == "weight" else torch.ones(96, 1, device=device)
    setattr(layer, name, torch.nn.Parameter(other, requires_grad=False))
    model.model.layers[0].self_attn.kv_b_proj = layer
    with pytest.raises(ValueError, match=reason):
        dropin.patch(model)

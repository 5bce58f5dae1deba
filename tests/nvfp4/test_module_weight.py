"""NVFP4Linear's `weight`, and the layer inside models that were written for nn.Linear."""

import copy
import pickle

import pytest
import torch
from torch import nn

from .checkpoint_tools import decoded, distance, quantized


@pytest.fixture
def layer(nvfp4, device):
    return nvfp4.NVFP4Linear.from_checkpoint(quantized(nvfp4, 20, 48)[0], "q").to(device)


def test_describing_the_weight_decodes_nothing(nvfp4, layer, device, monkeypatch):
    monkeypatch.delattr(nvfp4.reference, "e2m1_and_ufp8sf_scale_to_float")
    weight = layer.weight
    assert isinstance(weight, torch.Tensor) and not weight.requires_grad
    assert (weight.shape, weight.dtype, weight.device) == ((20, 48), torch.bfloat16, layer.codes.device)
    assert not weight.is_meta and weight.is_cuda == (device == "cuda")
    assert weight.data.T.size(0) == 48 and torch.ones(1).to(weight).dtype == torch.bfloat16
    assert layer.half().weight.dtype == torch.float16 and layer.to(torch.float32).weight.dtype == torch.float32
    assert layer.to("meta").weight.is_meta and layer.to_empty(device=device).weight.device.type == device


def test_the_weight_has_the_dtype_that_it_was_made_with(nvfp4, device):
    assert nvfp4.NVFP4Linear.from_linear(nn.Linear(16, 2, False, device, torch.float16)).weight.dtype == torch.float16
    made = nvfp4.NVFP4Linear(16, 2, dtype=torch.bfloat16)
    assert made.weight.dtype == made.bias.dtype == torch.bfloat16
    assert nvfp4.NVFP4Linear(16, 2).weight.dtype == torch.float32


READS = [
    lambda weight: weight.clone(),
    lambda weight: weight.data.T[3:9, ::2] * 2,
    lambda weight: weight.detach().chunk(2)[1].flatten()[5:].half(),
    lambda weight: weight.T.reshape(-1).mul(1),
    lambda weight: weight.T.contiguous().add_(1),
    lambda weight: weight.to(torch.float64).add_(1),
    lambda weight: torch.cat([weight, weight]),
    lambda weight: nn.functional.linear(weight.new_ones(2, 48), weight),
    lambda weight: torch.zeros_like(weight).copy_(weight),
    lambda weight: torch.tensor(weight.tolist()),
    lambda weight: torch.tensor(weight[2, 3].item()),
    lambda weight: torch.from_numpy(weight.cpu().numpy()),
    lambda weight: pickle.loads(pickle.dumps(weight)),
    copy.deepcopy,
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_gives_the_true_values(nvfp4, layer, mode):
    expected = decoded(nvfp4, layer.float())
    with mode():
        for read in READS:
            assert torch.equal(read(layer.weight), read(expected))


def test_gradients_pass_a_product_with_the_weight(nvfp4, layer, device):
    x = torch.ones(1, 48, device=device, requires_grad=True)
    nn.functional.linear(x, layer.float().weight).sum().backward()
    torch.testing.assert_close(x.grad[0], decoded(nvfp4, layer).sum(0))


WRITES = [
    lambda weight: weight.zero_(),
    lambda weight: weight.data.add_(1),
    lambda weight: weight.T[0].mul_(2),
    lambda weight: weight.chunk(2)[0].zero_(),
    lambda weight: weight.__setitem__(0, 1),
    lambda weight: setattr(weight, "data", weight.clone()),
    lambda weight: torch.add(weight, 1, out=weight),
    lambda weight: torch._foreach_zero_([weight]),
    lambda weight: weight.data_ptr(),
    lambda weight: weight.requires_grad_(),
    nn.init.normal_,
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_writing_is_refused(layer, mode):
    with mode():
        for write in WRITES:
            with pytest.raises(RuntimeError, match=r"NVFP4Linear\.weight is decoded"):
                write(layer.weight)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        nn.Parameter(layer.weight.clone()).data = layer.weight
    layer.weight.requires_grad = False
    with pytest.raises(AttributeError, match=r"NVFP4Linear\.weight"):
        layer.weight = nn.Parameter(torch.zeros(20, 48))


def test_reading_the_weight_compiles(layer, device, compile_whole):
    def block(x):
        return layer(x.to(layer.weight.device, layer.weight.dtype)), layer.weight[1] * 2

    x = torch.randn(3, 48, device=device)
    with torch.no_grad():
        torch.testing.assert_close(compile_whole(block)(x), block(x))


def quantize_within(nvfp4, model, is_wanted=lambda name: True):
    """Replaces the model's layers, and returns a copy in which nn.Linear holds the same rounded weights."""
    twin = copy.deepcopy(model)
    for name, linear in list(model.named_modules()):
        if isinstance(linear, nn.Linear) and is_wanted(name):
            model.set_submodule(name, nvfp4.NVFP4Linear.from_linear(linear))
            twin.get_submodule(name).weight.data = decoded(nvfp4, model.get_submodule(name)).to(linear.weight.dtype)
    return twin


def test_torchs_encoder_layer(nvfp4, device):
    """It reads `out_proj.weight` and never calls that layer."""
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True, device=device).eval()
    twin, x = quantize_within(nvfp4, model), torch.randn(1, 5, 32, device=device)
    with torch.no_grad():
        assert distance(model(x), twin(x)) < 0.005


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_t5(nvfp4, device, dtype):
    """It casts to `wo.weight.dtype`, and keeps that layer in float32."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=16, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2)
    model = transformers.T5EncoderModel(config).to(device, dtype).eval()
    model.encoder.block[0].layer[1].DenseReluDense.wo.float()
    twin, tokens = quantize_within(nvfp4, model, lambda name: "Dense" in name), torch.arange(5, device=device)[None]
    with torch.no_grad():
        out, expected = model(tokens).last_hidden_state, twin(tokens).last_hidden_state
    assert out.dtype == expected.dtype and distance(out, expected) < 0.01


def test_llama(nvfp4, device):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).to(device).eval()
    twin, tokens = quantize_within(nvfp4, model), torch.arange(3, 8, device=device)[None]
    options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out, expected = (each.half().generate(tokens, **options).logits[0] for each in (model, twin))
    assert distance(out, expected) < 0.005 and model.get_output_embeddings().weight.shape == (16, 32)

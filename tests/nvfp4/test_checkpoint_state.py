"""What an NVFP4Linear is saved as, and what it refuses to be made from."""

import copy
import math
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from .checkpoint_files.write import probe
from .checkpoint_tools import FILES, decoded, distance, quantized


@pytest.fixture
def layer(nvfp4):
    return nvfp4.NVFP4Linear.from_checkpoint(quantized(nvfp4, 20, 48)[0] | {"q.bias": torch.ones(20)}, "q")


def first_set_to(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor([0]), value).view(tensor.shape)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("codes", torch.Tensor.bfloat16, "must be torch.uint8, got torch.bfloat16"),
        ("scales", lambda scales: scales.view(torch.float8_e4m3fn), "must be torch.uint8"),
        ("alpha_bits", torch.Tensor.bfloat16, "must be torch.int32, got torch.bfloat16"),
        ("input_global_scale_bits", torch.Tensor.float, "must be torch.int32"),
        ("scales", first_set_to(0x7F), "0x7F.*NaN"),
        ("alpha_bits", first_set_to(0x7FC00000), "got nan"),
        ("input_global_scale_bits", first_set_to(0), "got 0.0"),
        ("bias", first_set_to(math.nan), "got nan"),
    ],
)
def test_a_spoilt_state_is_refused_with_nothing_written(nvfp4, layer, key, change, message, assign):
    state, model = nn.Sequential(layer).state_dict(), nn.Sequential(nvfp4.NVFP4Linear(48, 20, quantize_input=True))
    with pytest.raises(RuntimeError, match=rf"0\.{key} .*{message}"):
        model.load_state_dict(state | {f"0.{key}": change(state[f"0.{key}"])}, strict=False, assign=assign)
    assert not model[0].codes.any() and not model[0].bias.any()


def test_an_input_scale_is_not_dropped(nvfp4, layer):
    with pytest.raises(RuntimeError, match="input_global_scale_bits needs a layer made with quantize_input=True"):
        nvfp4.NVFP4Linear(48, 20).load_state_dict(layer.state_dict(), strict=False)


def test_padding_may_hold_nan_and_a_layer_may_start_on_meta(nvfp4, layer):
    state = layer.state_dict()
    empty = nvfp4.NVFP4Linear(48, 20, quantize_input=True, device="meta")
    empty.load_state_dict(state | {"scales": state["scales"].where(state["scales"] > 0, 0x7F)}, assign=True)
    assert torch.equal(empty.weight, layer.weight)


def test_no_cast_reaches_the_bits(nvfp4, layer):
    before = decoded(nvfp4, layer)
    assert layer.type(torch.bfloat16).bias.dtype == layer.weight.dtype == torch.bfloat16
    assert torch.equal(decoded(nvfp4, layer), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies(layer, duplicate):
    twin = duplicate(layer.half())
    assert twin.weight.dtype == torch.float16 and torch.equal(twin.weight, layer.weight)
    assert list(twin.state_dict()) == ["bias", "codes", "scales", "alpha_bits", "input_global_scale_bits"]


def test_what_the_first_release_saved_still_loads(nvfp4, device):
    saved = torch.load(FILES / "released_layer.pt", weights_only=False)
    expected = load_file(FILES / "products.safetensors")["modelopt_llama/model.layers.0.mlp.up_proj"]
    pickled, loaded = saved["layer"].to(device), nvfp4.NVFP4Linear(32, 48, False, True, device)
    loaded.load_state_dict(saved["state"])
    x = probe(32).to(device, torch.float16)
    assert distance(probe(32) @ decoded(nvfp4, pickled).cpu().T, expected) < 1e-6
    assert torch.equal(pickled(x), loaded(x)) and pickled.weight.shape == (48, 32)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_weights_that_are_not_finite_are_not_quantised(nvfp4, device, value):
    linear = nn.Linear(32, 4, device=device)
    linear.weight.data[3, 5] = value
    with pytest.raises(ValueError, match=r"linear.weight must be finite, but holds (inf|nan)"):
        nvfp4.NVFP4Linear.from_linear(linear)


@pytest.mark.parametrize("value", [0.0, -1.0, math.inf, math.nan, 1e38])
def test_an_unusable_input_scale_is_refused(nvfp4, device, value):
    with pytest.raises(ValueError, match=r"input_global_scale.* must be positive and finite"):
        nvfp4.NVFP4Linear.from_linear(nn.Linear(32, 4, device=device), torch.tensor(value))


def test_tiny_weights_do_not_overflow_their_global_scale(nvfp4, device):
    linear = nn.Linear(32, 4, device=device)
    linear.weight.data.fill_(1e-37)
    layer = nvfp4.NVFP4Linear.from_linear(linear)
    nvfp4.NVFP4Linear(32, 4).load_state_dict(layer.state_dict())
    torch.testing.assert_close(layer.weight.clone(), linear.weight.data, rtol=0.07, atol=0)
